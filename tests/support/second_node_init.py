"""The processes of second_node.py: `python second_node_init.py certificates|boot|relay SETTINGS`.

The node's modules copy its name and addresses from `layout` when they are imported, so the
functions here import them only after `layout` has been changed.
"""

import json
import os
import signal
import socket
import sys
from pathlib import Path

from cotenant.stack.node import layout

# runc, after it has added the image's folders to the mounts of a new container.
_RUNC = """#!{python} -IS
import json, os, sys
if "create" in sys.argv:
    path = os.path.join(sys.argv[sys.argv.index("--bundle") + 1], "config.json")
    config = json.load(open(path))
    config["mounts"] += [
        dict(destination=folder, source=folder, type="bind", options=["rbind", "ro"])
        for folder in {folders!r}
        if all(each["destination"] != folder for each in config["mounts"])
    ]
    with open(path, "w") as file:
        json.dump(config, file)
os.execv({runc!r}, sys.argv)
"""


def certificates(state, _):
    from cotenant.stack.node.certificates import ensure_certificates

    ensure_certificates(state)


def relay(_, settings):
    """Offer the API server, which listens on its node's loopback, at that node's address."""
    from cotenant.stack.node.isolation import start_relay

    listener = socket.create_server((settings["api_address"], layout.API_PORT))
    start_relay(listener, layout.API_PORT)
    signal.pause()


def boot(state, settings):
    from cotenant.stack.node import init, isolation
    from cotenant.stack.node import settings as node_settings
    from cotenant.stack.node.init import NodeDaemons
    from cotenant.stack.node.layout import BootPlan
    from cotenant.stack.node.namespaces import mount
    from cotenant.stack.node.programs import image_archive
    from cotenant.stack.processes import run_checked

    plan, scratch = BootPlan.load(state.plan), layout.INNER_STATE.scratch
    os.umask(0o022)
    init._isolate(state, plan)
    for folder in settings["absent_folders"]:
        mount("tmpfs", folder, kind="tmpfs", options="mode=755")
    init._install_programs(plan)
    _add_to_image(settings["image_folders"], plan.programs["runc"])
    init._write_settings(plan)
    kubeconfig = node_settings.KUBECONFIG
    kubeconfig.write_text(kubeconfig.read_text().replace("127.0.0.1", settings["api_address"]))
    isolation.create_network(init._ENV)
    (scratch / "has-network").touch()

    daemons = NodeDaemons(state.logs, init._ENV)
    daemons.wait_until((scratch / "is-connected").exists)
    daemons.start(node_settings.CONTAINERD)
    (scratch / "image.tar").write_bytes(image_archive())
    daemons.wait_until(layout.CONTAINERD_SOCKET.exists)
    run_checked(node_settings.import_command(plan, scratch / "image.tar"), init._ENV)
    daemons.start(node_settings.KUBELET)
    daemons.watch()


def _add_to_image(folders, runc):
    if folders:
        wrapper = layout.BIN_DIR / "runc"
        wrapper.unlink()
        python = Path(sys.executable).resolve()
        wrapper.write_text(_RUNC.format(python=python, folders=folders, runc=runc))
        wrapper.chmod(0o755)


if __name__ == "__main__":
    given = json.loads(sys.argv[2])
    vars(layout).update(given["layout"])
    job = {"certificates": certificates, "relay": relay, "boot": boot}[sys.argv[1]]
    job(layout.StateFolder(Path(given["state"])), given)
