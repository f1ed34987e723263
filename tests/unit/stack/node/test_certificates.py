from pathlib import Path

from cryptography import x509

from cotenant.stack.node.certificates import ensure_certificates
from cotenant.stack.node.layout import StateFolder


def test_a_whole_set_is_kept_and_a_broken_one_replaced(tmp_path: Path) -> None:
    state = StateFolder(tmp_path)
    ensure_certificates(state)
    first = state.authority.read_bytes()
    ensure_certificates(state)
    assert state.authority.read_bytes() == first

    state.admin.key.unlink()
    ensure_certificates(state)

    assert state.authority.read_bytes() != first
    authority = x509.load_pem_x509_certificate(state.authority.read_bytes())
    for pair in (state.server, state.admin):
        issued = x509.load_pem_x509_certificate(pair.certificate.read_bytes())
        issued.verify_directly_issued_by(authority)
