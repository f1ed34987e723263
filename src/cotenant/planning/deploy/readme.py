"""Writes the README of a deployment's folder: what it holds, and how to apply and check it."""

import json
import re
import shlex
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from cotenant.common.text import printable
from cotenant.config.templates import WHOLE_GPUS
from cotenant.planning.deploy.gpu_operator import MIG_CONFIG_MAP, PLUGIN_CONFIG_MAP, NodeSettings
from cotenant.planning.deploy.nodes import Card, Node
from cotenant.planning.deploy.objects import (
    PART_OF,
    SERVICE_PORT,
    START_ORDER_LABEL,
    Objects,
    Service,
)
from cotenant.planning.deploy.private_values import SECRET_NAME
from cotenant.planning.sizing.layout import Label, Mix

LOAD_FILE = "check/services.json"
OPERATOR_FOLDER = "gpu-operator"
_LABELS: dict[Label, str] = {
    "verified": "each of its mixes has run at the planned load, and met its SLOs",
    "predicted": "not all of its mixes have run at the planned load, so check it before you rely "
    "on it",
}
# For each ConfigMap, the part of the GPU Operator's ClusterPolicy that names it.
_POLICIES = {
    MIG_CONFIG_MAP: {"migManager": {"config": {"name": MIG_CONFIG_MAP}}},
    PLUGIN_CONFIG_MAP: {
        "devicePlugin": {"config": {"name": PLUGIN_CONFIG_MAP, "default": "default"}}
    },
}


class Contents(NamedTuple):
    """All that a README describes."""

    label: Label
    namespace: str | None
    nodes: Sequence[Node]
    spares: Sequence[Mix]
    objects: Objects
    settings: NodeSettings
    # The services that LOAD_FILE lists, in its order.
    checked: Sequence[Service]
    differences: Sequence[str]


def readme(contents: Contents) -> str:
    """Return the README as Markdown."""
    cards = [card for node in contents.nodes for card in node.cards]
    blocks = [
        "# A planned fleet of models",
        f"`cotenant plan size` wrote this Kustomize folder. The plan is **{contents.label}**: "
        f"{_LABELS[contents.label]}.",
        "## Cards",
        "\n".join(["| Card | Node | Device | Mode | Holds |", "|---" * 5 + "|", *map(_row, cards)]),
        *(
            f"Spare cards of {_text(mix.card.device)}: {mix.cards}. They hold nothing, and no pod "
            "moves to them by itself."
            for mix in contents.spares
        ),
        *_context_limits(contents.objects.services),
        "## Apply it",
        "Run these commands in this folder, in this order.",
        *_node_steps(contents),
        *(_service_steps(contents) if contents.objects.services else ()),
        *(_check_steps(contents) if contents.checked else ()),
        "## What differs from the measurement",
        "\n".join(f"- {_text(each)}" for each in contents.differences)
        or "Only the pods' labels and probes. Their commands and limits are those of a run.",
    ]
    return "\n\n".join(blocks) + "\n"


def _row(card: Card) -> str:
    mix, node = card.planned.mix, card.node
    profiles = card.plan.node.mig_profiles if card.plan else []
    holds = []
    for index, (service, instance) in enumerate(zip(card.services, mix.instances, strict=True)):
        replica = instance.replica
        profile = profiles[index] if profiles else replica.mig_profile and replica.mig_profile.name
        sizes = [profile or f"{instance.share:.3g}"]
        sizes += [f"batch {replica.batch}"] if replica.batch else []
        sizes += [f"{replica.processes} processes"] if (replica.processes or 1) > 1 else []
        holds.append(f"{service.name} ({', '.join(sizes)})")
    where = _node_name(node) + (f", GPU {card.slot}" if node.size > 1 else "")
    cells = (str(card.number), where, mix.card.device, mix.card.name, ", ".join(holds))
    return f"| {' | '.join(map(_text, cells))} |"


def _context_limits(services: Sequence[Service]) -> Iterator[str]:
    """Yield a paragraph with the longest request that each service's servers are sized for."""
    limits = [
        f"{service.named.name} {min(tokens)}"
        for service in services
        if service.pods[0].plan.workload.kind not in ("batch", "transcription")
        and (tokens := [x.tenant.serving.context_tokens for x in service.pods if x.tenant.serving])
    ]
    if limits:
        yield (
            "The servers are sized for the planned requests, and may refuse one with more tokens "
            f"than these: {', '.join(limits)}."
        )


def _node_name(node: Node) -> str:
    return node.hostname or f"NODE_{node.number}"


def _node_steps(contents: Contents) -> Iterator[str]:
    if needs := list(dict.fromkeys(_needs(contents.nodes))):
        yield "**The cluster** must have what the measured one had:"
        yield "\n".join(f"- {_text(each)}." for each in needs)
    if maps := contents.settings.config_maps:
        yield (
            "**Give the GPU Operator its settings,** in its own namespace. It reads one ConfigMap "
            "of each kind for all nodes. If other nodes need the one that it reads now, skip these "
            f"commands, and add the entries in `{OPERATOR_FOLDER}/` to that one."
        )
        patch = "kubectl patch clusterpolicy cluster-policy --type merge -p"
        yield _commands(
            f"kubectl apply -n gpu-operator -k {OPERATOR_FOLDER}",
            *(f"{patch} {shlex.quote(json.dumps({'spec': _POLICIES[name]}))}" for name in maps),
        )
    labelled = {node: labels for node, labels in contents.settings.labels.items() if labels}
    if labelled:
        own = " Put a node's name in place of each `NODE_N`." * any(
            not x.hostname for x in labelled
        )
        mig = " A new MIG layout ends the node's GPU pods, and may need a reboot."
        yield f"**Label the nodes.**{own}{mig * bool(contents.settings.mig_layouts)}"
        yield _commands(
            *(
                f"kubectl label --overwrite node {_node_name(node)} "
                + shlex.join(printable(f"{k}={v}").replace("\n", " ") for k, v in labels.items())
                for node, labels in labelled.items()
            )
        )


def _needs(nodes: Sequence[Node]) -> Iterator[str]:
    """Yield what the modes and engines need of the cluster, which the files do not install."""
    for plan in (card.plan for node in nodes for card in node.cards if card.plan):
        if plan.node.plugin:
            yield f"for {plan.mode.name}, the device plugin or driver {plan.node.plugin}"
        if plan.node.plugin_config == WHOLE_GPUS:
            yield f"for {plan.mode.name}, no device plugin that shares the node's GPUs itself"
        for each in plan.installed:
            yield f"{each.object or each.label or each.condition}; if it lacks that, {each.fix}"


def _service_steps(contents: Contents) -> Iterator[str]:
    objects, kubectl = contents.objects, f"kubectl -n {contents.namespace}"
    if sources := objects.secret.sources:
        yield (
            "**Create the Secret** with the private values, which no file here holds. Put each "
            "value, with no line break after it, in a file of its own in a folder outside this one:"
        )
        rows = (f"| `{key}` | {_text(source)} |" for key, source in sources.items())
        yield "\n".join(["| File | Holds |", "|---|---|", *rows])
        yield _commands(f"{kubectl} create secret generic {SECRET_NAME} --from-file=FOLDER")
    [ours] = (f"{key}={value}" for key, value in PART_OF.items())
    wait = f"{kubectl} wait deployment --for=condition=Available --timeout=1h -l"
    every = [*objects.shared, *(each for service in objects.services for each in service.objects)]
    kinds = sorted({each["kind"].lower() for each in every})
    labels = (each["metadata"]["labels"] for each in every)
    orders = sorted({int(each[START_ORDER_LABEL]) for each in labels if START_ORDER_LABEL in each})
    yield (
        f"**Start the servers.** The namespace {contents.namespace} must exist, with the claims "
        "and Secrets that the site names. An earlier plan's pods would hold the cards, so remove "
        f"those first: `{kubectl} delete {','.join(kinds)} -l {ours}`."
    )
    if orders:
        yield _commands(
            f"kubectl apply -k . -l '!{START_ORDER_LABEL}'",
            f"for n in {' '.join(map(str, orders))}; do    # one server of each card at a time",
            f"  kubectl apply -k . -l {START_ORDER_LABEL}=$n",
            f"  {wait} {START_ORDER_LABEL}=$n",
            "done",
        )
    else:
        yield _commands("kubectl apply -k .", f"{wait} {ours}")
    yield (
        "An update stops a pod before it starts the next, since a full card has no room for both. "
        "`kubectl delete -k .` removes it all, and leaves the nodes' labels."
    )


def _check_steps(contents: Contents) -> Iterator[str]:
    checked, namespace = contents.checked, contents.namespace
    served = sum(service.takes_requests for service in contents.objects.services)
    some = f"the first {len(checked)} of the {served} services" * (served > len(checked))
    measure = f"--set services={LOAD_FILE} --set duration_s=60"
    yield "## Check it"
    yield f"`{LOAD_FILE}` has the planned load and the SLO of {some or 'each service'}."
    if any(len(service.pods) > 1 for service in checked):
        yield "A port-forward would reach only one replica, so run this inside the cluster:"
        urls = (f"http://{x.named.name}.{namespace}.svc:{SERVICE_PORT}" for x in checked)
        yield _commands(f"cotenant measure {' '.join(urls)} {measure}")
        return
    forward = f"kubectl -n {namespace} port-forward"
    ports = dict(enumerate((each.named.name for each in checked), start=SERVICE_PORT + 1))
    yield _commands(
        *(
            f"{forward} service/{name} {port}:{SERVICE_PORT} > /dev/null &"
            for port, name in ports.items()
        ),
        "sleep 5",
        f"cotenant measure {' '.join(f'localhost:{port}' for port in ports)} {measure}",
    )


def _commands(*lines: str) -> str:
    return "\n".join(f"    {line}" for line in lines)


def _text(text: str) -> str:
    """Return text on one line, in which nothing can start a link, a tag or a table's cell."""
    return re.sub(r"([\\<>\[\]|*])", r"\\\1", printable(" ".join(text.split())))
