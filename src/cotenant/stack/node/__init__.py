"""A one-node Kubernetes that runs in Linux namespaces of its own, without Docker or root.

`local_node` starts and stops it, and `host` checks whether this machine can run it. `layout` names
its paths and addresses, `programs` installs its software, `certificates` issues its keys, and `api`
calls its API server.

`init` is the node's first process, which sets up `namespaces`, `cgroups` and `isolation`, and
starts the daemons that `settings` configures. `rootless_runc` lets containers start without root.
`gpu_offer` lists the GPUs and driver files for pods, `gpu_runc` adds them to a container, and
`gpu_processes` tells pods which processes use a GPU.
"""

from cotenant.stack.node.host import HostSupport, inspect_host
from cotenant.stack.node.local_node import LocalNode

__all__ = ["HostSupport", "LocalNode", "inspect_host"]
