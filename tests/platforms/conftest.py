"""One bare node, which takes on each platform's profile in turn."""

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
    """Opens a profile. Whatever a test does there must leave the node as it found it."""
    return partial(
        PlatformSite.of, node=node, folder=tmp_path, command=cotenant, write_template=own_templates
    )
