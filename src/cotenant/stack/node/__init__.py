"""Internal. A one-node Kubernetes that runs in Linux namespaces of its own."""

from cotenant.stack.node.host import HostSupport, inspect_host
from cotenant.stack.node.local_node import LocalNode

__all__ = ["HostSupport", "LocalNode", "inspect_host"]
