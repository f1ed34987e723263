"""A Volcano tenant asks for what the node advertises, under every gpuMemoryFactor."""

from dataclasses import replace

import pytest

from cotenant.benchmark.deploy.deployment import in_volcano_units
from cotenant.common.errors import CotenantError
from tests.gpu.gpu_operator import PLUGINS
from tests.gpu.profiles import EVERY_STACK
from tests.support.simulated_node import SimulatedNode

MEMORY = "volcano.sh/vgpu-memory"


def volcano_node(factor):
    node = SimulatedNode(replace(EVERY_STACK, volcano_memory_factor=factor), plugins=PLUGINS)
    node.settle(PLUGINS["volcano"])
    return node


@pytest.mark.parametrize(("factor", "units"), [(2, 10240), (3, 6826), (10, 2048), (1024, 20)])
def test_half_a_gpu_is_half_of_its_units(factor, units):
    node = volcano_node(factor)
    tenant = in_volcano_units(node, node.site, node.plan("volcano").tenants[0])
    limits = tenant.container["resources"]["limits"]
    assert limits == {"volcano.sh/vgpu-number": 1, MEMORY: units}
    assert limits.keys() <= node.object["status"]["allocatable"].keys()


def test_a_node_that_offers_no_memory_is_an_error():
    node = volcano_node(1)
    with pytest.raises(CotenantError, match="offers 0 units"):
        in_volcano_units(node, node.site, node.plan("volcano").tenants[0])


def test_another_modes_tenant_and_one_that_asks_in_units_already_are_left_alone():
    node = volcano_node(10)
    converted = in_volcano_units(node, node.site, node.plan("volcano").tenants[0])
    for tenant in (converted, node.plan("hami").tenants[0]):
        assert in_volcano_units(node, node.site, tenant) == tenant
