"""Builds demands and mixes by hand, for the tests of the files that deploy a plan."""

import yaml

from cotenant.config.catalogue import Catalogue
from cotenant.config.templates import Mode
from cotenant.planning.deploy.files import deployment_files
from cotenant.planning.sizing.demand import Demand
from cotenant.planning.sizing.layout import CardType, Instance, Mix, Replica

MODES = {mode.name: mode for mode in Catalogue().readable(Mode)}
GPU_MODES = [name for name, mode in MODES.items() if mode.device_kind == "gpu"]


def demand(name, model="qwen3-4b", **more):
    lengths = {} if "kind" in more else {"input_tokens": 16, "output_tokens": 8}
    return Demand(name=name, model=model, **{"rate": 2, "slo_latency_ms": 9000, **lengths, **more})


def mix(mode, demands, shares, cards=1, **params):
    """Return a mix with one instance for each share. `shares` may be by the index of a demand."""
    kind = Catalogue().get(Mode, mode).device_kind
    usual = {"site": "example-gpu" if kind == "gpu" else "example", "concurrency": [1]}
    card = CardType(
        name=mode,
        mode=mode,
        device="a100-40gb" if kind == "gpu" else "cpu",
        device_kind=kind,
        shares="any",
        caps_compute=False,
        params=usual | params,
    )
    instances = [
        Instance(
            replica=Replica(
                service=index,
                card=mode,
                share=share,
                safe_load=demands[index].load,
                settings=demands[index].service_settings,
            ),
            share=share,
            load=demands[index].load,
        )
        for index, share in (shares.items() if isinstance(shares, dict) else enumerate(shares))
    ]
    return Mix(card=card, instances=instances, cards=cards)


def usual_plan(mode, cards=1, **params):
    """Return the demands and the mix of two services, with unequal shares if the mode has those."""
    template = MODES[mode]
    model = "qwen3-4b" if template.device_kind == "gpu" else "smollm2-135m"
    is_equal = template.shares == "equal_parts" or params.get("sharing") == "mps"
    shares = [1] if template.single_tenant else [0.5, 0.5] if is_equal else [0.5, 0.3]
    demands = [demand(name, model) for name in ("chat", "draft")[: len(shares)]]
    return demands, [mix(mode, demands, shares, cards, **params)]


def files_of(demands, mixes, label="predicted", **more):
    return deployment_files(Catalogue(), demands, mixes, label, **more)


def objects_of(deployment, kind=None):
    """Return the objects that a deployment's own kustomization lists, by name if of one kind."""
    names = yaml.safe_load(deployment.files["kustomization.yaml"])["resources"]
    found = [each for name in names for each in yaml.safe_load_all(deployment.files[name])]
    return {x["metadata"]["name"]: x for x in found if x["kind"] == kind} if kind else found
