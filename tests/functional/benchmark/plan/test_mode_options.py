"""A site's own defaults for the options of its modes."""

import pytest
import yaml

from cotenant.benchmark.plan.build import plan_run
from cotenant.benchmark.plan.settings import chosen_by_user
from cotenant.common.errors import InputError
from cotenant.common.paths import bundled_dir
from cotenant.config.catalogue import Catalogue
from cotenant.config.templates import Mode
from cotenant.orchestration.form import bench_form
from cotenant.study.plan.build import plan_study


@pytest.fixture
def add_site(own_templates):
    example = yaml.safe_load(
        (bundled_dir() / "include/templates/sites/example-gpu.yaml").read_text()
    )

    def add(name, **mode_options):
        content = yaml.safe_dump(example | {"mode_options": mode_options})
        own_templates(f"sites/{name}.yaml", content)

    return add


def test_a_given_value_beats_the_sites_which_beats_the_modes(add_site):
    add_site("lab", exclusive={"Attach": "UUID"})

    def stored(**given):
        return plan_run(Catalogue(), "exclusive", given).settings["attach"]

    assert stored(site="example-gpu") == "plugin"
    assert stored(site="lab") == "uuid"
    assert stored(site="lab", attach="plugin") == "plugin"


def test_each_run_of_a_study_is_given_the_value_of_its_own_site(add_site):
    add_site("a", mps={"limits": False})
    add_site("b")
    arms = [{"mode": "mps", "site": site, "name": site} for site in "ab"]
    slots = plan_study(Catalogue(), {"arms": arms}).slots
    limits = {slot.arm: slot.conf["limits"] for slot in slots if slot.mode == "mps"}
    assert limits == {"a": False, "b": True}


@pytest.mark.parametrize(
    ("changed", "used"),
    [
        ({}, False),
        ({"limits": True}, True),
        ({"site": "b"}, True),
        ({"site": "b", "limits": "false"}, False),
    ],
)
def test_an_option_that_is_left_empty_in_the_form_follows_the_chosen_site(add_site, changed, used):
    add_site("a", mps={"limits": False})
    add_site("b")
    catalogue = Catalogue()
    shown = bench_form(catalogue, catalogue.get(Mode, "mps")).dump()
    assert (shown["site"], shown["limits"]) == ("a", None)
    plan = plan_run(catalogue, "mps", chosen_by_user(shown | changed, shown))
    assert plan.settings["limits"] is used


@pytest.mark.parametrize(
    ("mode_options", "message"),
    [
        ({"mpz": {"limits": False}}, "unknown mode 'mpz'; the nearest is 'mps'"),
        ({"mps": {"limit": False}}, "unknown option of mps 'limit'"),
        ({"mps": {"limits": "some"}}, "valid: false, true"),
    ],
)
def test_a_mistake_stops_the_run_but_leaves_the_form(add_site, mode_options, message):
    add_site("lab", **mode_options)
    catalogue = Catalogue()
    with pytest.raises(InputError, match=f"the site lab: mode_options: .*{message}"):
        plan_run(catalogue, "mps", {"site": "lab"})
    assert bench_form(catalogue, catalogue.get(Mode, "mps")).dump()["limits"] is None
