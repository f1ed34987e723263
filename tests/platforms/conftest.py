"""Fixtures for the tests of Kubernetes platforms, such as GKE or OpenShift.

The tests run against one real node with stand-in GPUs, which imitates each platform in turn from a
profile. No real cloud cluster is involved.
"""

from functools import partial

import pytest

from cotenant.stack.node import LocalNode
from tests.support.platform_site import PlatformSite


@pytest.fixture(scope="package")
def node(tmp_path_factory):
    node = LocalNode(tmp_path_factory.mktemp("platforms") / "node", allows_privileged=True)
    try:
        node.start()
        yield node
    finally:
        node.stop()


@pytest.fixture
def platform(node, tmp_path, cotenant, own_templates):
    """Return a context manager that makes the node imitate a profile and yields a `PlatformSite`.

    On exit it checks that the test left the node as it found it.
    """
    return partial(
        PlatformSite.of, node=node, folder=tmp_path, command=cotenant, write_template=own_templates
    )
