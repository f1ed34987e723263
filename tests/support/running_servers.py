"""The stub server with what servers in the field add: a list of models, a key, a prefix and TLS."""

import datetime
import io
import ipaddress
import json
import ssl
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from cotenant.benchmark.deploy.readiness import PATHS
from tests.support.stub_server import stub_server


class _Gateway(BaseHTTPRequestHandler):
    """Checks a request, and passes it on to the stub server's own handler."""

    def setup(self):
        if self.server.tls:
            self.request = self.server.tls.wrap_socket(self.request, server_side=True)
        super().setup()

    def finish(self):
        super().finish()
        if self.server.tls:
            self.request.close()

    def refuse(self, status, message):
        self.answer(status, "application/json", json.dumps({"error": {"message": message}}))

    def is_refused(self, path):
        server = self.server
        server.keys.append(given := self.headers["Authorization"])
        if server.moved_to:
            self.send_response(308)
            self.send_header("Location", server.moved_to)
            self.end_headers()
        elif server.key and (given != f"Bearer {server.key}" or server.expired()):
            self.refuse(401, f"Incorrect API key: {given}")
        elif self.path != server.prefix + path:
            self.refuse(404, "Not Found")
        else:
            return False
        return True

    def do_GET(self):
        if not self.is_refused("/v1/models" if self.server.listed else "/none"):
            self.answer(200, "application/json", json.dumps({"data": self.server.listed}))

    def do_POST(self):
        server, content = self.server, self.rfile.read(int(self.headers["Content-Length"]))
        if self.is_refused(PATHS[server.kind]):
            return
        body = {} if server.kind == "transcription" else json.loads(content)
        if body and server.listed and body["model"] not in [each["id"] for each in server.listed]:
            self.refuse(404, f"The model `{body['model']}` does not exist.")
        elif unknown := [name for name in server.rejects if name in body]:
            self.refuse(400, f"Unrecognized request argument supplied: {unknown[0]}")
        else:
            stream, self.rfile = self.rfile, io.BytesIO(content)
            super().do_POST()
            self.rfile = stream


@contextmanager
def running_server(
    kind="chat", models=("tiny",), key=None, prefix="", rejects=(), certificate=None, **behaviour
):
    """Yield a server of one kind, whose address is `server.url`. Its errors are worded as vLLM's.

    A model is a name, or an entry of `/v1/models`. With no models, it takes any name, and has no
    such list. `server.keys` holds each request's `Authorization`. While `server.expired()` is true,
    it refuses its own key. Like some gateways, it repeats a key that it refuses.
    """
    listed = [{"id": each} if isinstance(each, str) else each for each in models]
    with stub_server(**behaviour) as server:
        server.tls = None
        if certificate:
            server.tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            server.tls.load_cert_chain(certificate)
        server.RequestHandlerClass = type("Handler", (_Gateway, server.RequestHandlerClass), {})
        server.kind, server.listed, server.prefix, server.rejects = kind, listed, prefix, rejects
        server.key, server.keys = key, []
        server.moved_to, server.expired = None, lambda: False
        server.url = f"http{'s' * bool(certificate)}://127.0.0.1:{server.server_port}{prefix}"
        yield server


def write_certificate(path):
    """Write a self-signed certificate for 127.0.0.1 with its key, and return the path."""
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
    name, day = x509.Name.from_rfc4514_string("CN=test"), datetime.timedelta(days=1)
    address = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    certificate = builder.add_extension(address, critical=False).sign(key, hashes.SHA256())
    pem, plain = serialization.Encoding.PEM, serialization.NoEncryption()
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, plain)
    path.write_bytes(certificate.public_bytes(pem) + private)
    return path
