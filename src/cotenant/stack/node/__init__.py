"""A one-node Kubernetes that runs in Linux namespaces of its own, without Docker or root.

The rest of cotenant uses `LocalNode` and `inspect_host`. `init` is the node's first process, which
sets up `namespaces`, `cgroups` and `isolation`, and starts the daemons that `settings` configures.
The `gpu_` modules hand this machine's GPUs to pods.
"""

from cotenant.stack.node.host import HostSupport, inspect_host
from cotenant.stack.node.local_node import LocalNode

__all__ = ["HostSupport", "LocalNode", "inspect_host"]
