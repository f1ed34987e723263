"""Says in which ways the deployed plan is not what was measured."""

from collections.abc import Iterator, Mapping, Sequence

from cotenant.benchmark.deploy.manifests import named_gpus
from cotenant.benchmark.plan.run_plan import RunPlan, needs_instance
from cotenant.common.text import listed
from cotenant.kube.agents import PROGRAMS_DIR
from cotenant.planning.deploy.gpu_operator import NodeSettings
from cotenant.planning.deploy.nodes import NODE_LABEL, Card, Node, PlannedMix
from cotenant.planning.deploy.objects import Objects, Pod
from cotenant.planning.deploy.pods import uuid_to_fill
from cotenant.planning.deploy.private_values import LEFT_OUT

# By run id, the SHA-256 of each template that the run was planned from.
Fingerprints = Mapping[str, Mapping[str, str]]
_VOLCANO_MEMORY = "volcano.sh/vgpu-memory"
_MOST_NAMED = 5


def find_differences(
    nodes: Sequence[Node], objects: Objects, settings: NodeSettings, fingerprints: Fingerprints
) -> dict[str, str]:
    """Return a sentence for each difference, by a code that starts with its kind.

    Whatever holds for several cards or services is said once.
    """
    found = list(_of_fleet(nodes, objects, settings))
    for card in (card for node in nodes for card in node.cards):
        kind = card.planned.mix.card.name
        own = [
            *_of_mix(card.planned, fingerprints),
            *(_of_card(card, card.plan) if card.plan else ()),
        ]
        found += [(f"{code}:{kind}", f"{kind}: {text}") for code, text in own]
    concerned: dict[tuple[str, str], dict[str, None]] = {}
    for service in objects.services:
        for pod in service.pods:
            for difference in _of_pod(pod, len(service.pods)):
                concerned.setdefault(difference, {})[service.named.name] = None
    found += [(code, f"{_some(list(names))}: {text}") for (code, text), names in concerned.items()]
    return dict(found)


def _some(names: Sequence[str]) -> str:
    more = [f"{len(names) - _MOST_NAMED} more"] if len(names) > _MOST_NAMED else []
    return listed([*names[:_MOST_NAMED], *more])


def _of_fleet(
    nodes: Sequence[Node], objects: Objects, settings: NodeSettings
) -> Iterator[tuple[str, str]]:
    plans = {node: plan for node in nodes if (plan := node.cards[0].plan)}
    if unknown := [node for node in plans if not node.hostname]:
        yield (
            "other_nodes",
            (
                f"{len(unknown)} of the plan's {len(nodes)} nodes are not a node that was measured. Each "
                "must be like its site's, with the same devices, folders and drivers. Their pods stay "
                f"Pending until you give such nodes the label {NODE_LABEL}."
            ),
        )
    places = [(plan.site.kubernetes_conn_id, plan.site.namespace) for plan in plans.values()]
    if len(set(places)) > 1:
        yield (
            "several_sites",
            (
                "The cards were measured in different clusters or namespaces, but all is applied to "
                f"the namespace {places[0][1]} of one. It needs the claims and Secrets of every site."
            ),
        )
    if names := sorted(set(settings.unknown_configs)):
        yield (
            "unknown_config",
            (
                f"The device plugin's config {_some(names)} is not written, since its mode only names it."
            ),
        )
    if LEFT_OUT in str([objects.shared, *(service.objects for service in objects.services)]):
        yield (
            "left_out",
            (
                "A private value also stands where Kubernetes cannot take it from a Secret. Replace "
                f"{LEFT_OUT} in the files."
            ),
        )


def _of_mix(planned: PlannedMix, fingerprints: Fingerprints) -> Iterator[tuple[str, str]]:
    mix, plan = planned.mix, planned.plan
    replicas = [each.replica for each in mix.instances]
    if any(each.batch or each.processes for each in replicas):
        yield (
            "batch_size",
            (
                "the table's batch sizes and numbers of MPS processes are not deployed, since they are "
                "settings of the server that the table was measured with."
            ),
        )
    if not plan:
        yield (
            "no_servers",
            (
                "no Deployment or Service is written for some or all of these cards, since their "
                f"servers' commands are not known ({planned.why_no_plan.rstrip('.')})."
            ),
        )
        return
    if not planned.has_site:
        yield (
            "flags_not_measured",
            (
                "the figures come from a table or an import, so these flags were not measured here. "
                "They are those that a run would use on a node with one such card."
            ),
        )
    elif not all(each.is_measured for each in replicas) and not mix.run_ids:
        yield (
            "share_not_measured",
            "some shares, and their flags, were predicted from other shares.",
        )
    runs = {*mix.run_ids, *(run for each in replicas for run in each.run_ids)}
    changed = {
        path
        for run in runs
        for path, digest in fingerprints.get(run, {}).items()
        if plan.fingerprints.get(path, digest) != digest
    }
    for path in sorted(changed):
        yield (
            f"changed_template:{path}",
            (
                f"{path} has changed since the runs that the plan rests on, and the files follow it as "
                "it is now."
            ),
        )
    stated = [each.mig_profile.name for each in replicas if each.mig_profile]
    if stated and stated != plan.node.mig_profiles[: len(stated)]:
        yield (
            "other_profiles",
            (
                f"the plan has the MIG instances {', '.join(stated)}, but the mode gives their shares "
                f"{', '.join(plan.node.mig_profiles)}, which are written."
            ),
        )


def _of_card(card: Card, plan: RunPlan) -> Iterator[tuple[str, str]]:
    """Yield the ways in which a card's tenants get their device otherwise than in a run."""
    tenant, node = plan.tenants[0], card.node
    is_attached = bool(named_gpus(plan, tenant))
    if card.planned.named_instances:
        yield (
            "instances_by_plugin",
            (
                "a run names each MIG instance by its UUID, which exists only once the layout does. "
                "These pods ask NVIDIA's device plugin for an instance of the same profile."
            ),
        )
    if needs_instance(tenant):
        yield (
            "instances_to_fill",
            (
                "the mode names MIG instances by UUID. Once the layout is in place, put each one's "
                "UUID from `nvidia-smi -L` where the files have MIG-of-this-tenant."
            ),
        )
    elif is_attached:
        by = "UUID" if node.hostname else "index"
        yield (
            f"not_reserved:{by}",
            (
                f"pods name their GPU by its {by}, unseen by the scheduler. Nothing keeps other pods "
                "off that GPU, no pod moves if it fails, and `plan stranded` counts it as unknown."
            ),
        )
    elif tenant.grant.pinned and node.hostname:
        yield (
            "pinned",
            (
                "as in a run, each pod is tied to its GPU's UUID, which keeps the mix together. It "
                "stays Pending if that GPU fails or is replaced."
            ),
        )
    # The pods of a claim are on one GPU, whichever that is.
    is_together = is_attached or tenant.objects or (tenant.grant.pinned and node.hostname)
    if plan.on_gpu and node.size > 1 and len(card.services) > 1 and not is_together:
        if not plan.node.mig_profiles:
            yield (
                "other_neighbours",
                (
                    "each node gets the planned pods, but its scheduler or device plugin chooses among "
                    "its GPUs. A pod may get other neighbours than the plan gives it, and then miss its "
                    "SLO, find no room or run out of memory. Nodes with one GPU avoid that."
                ),
            )
        elif len(node.cards) > 1:
            yield (
                "other_instance",
                ("a pod may get an instance of its profile on another GPU of its node."),
            )
    if _VOLCANO_MEMORY in tenant.container.get("resources", {}).get("limits", {}):
        yield (
            "volcano_units",
            (
                f"{_VOLCANO_MEMORY} is in MiB. A run converts it to the node's units, so divide it by "
                "the plugin's gpuMemoryFactor, rounding down, if that is not 1."
            ),
        )
    if plan.mode.mps_daemon:
        yield (
            "mps_daemon",
            (
                "each card's MPS daemon is a Deployment that runs a shell script, with hostPID, hostIPC "
                "and a folder of the node. If it restarts, restart that card's servers."
            ),
        )


def _of_pod(pod: Pod, replicas: int) -> Iterator[tuple[str, str]]:
    plan, text = pod.plan, str(pod.template)
    if pod.start_order:
        yield (
            "start_order",
            (
                "a run starts a card's servers one by one, since servers that start together misjudge "
                "the free memory. Kubernetes keeps no such order, so one may fail and be restarted."
            ),
        )
    if plan.workload.kind == "batch":
        yield (
            "batch_job",
            (
                "a batch job runs without the program that counts its steps, and is started again "
                "whenever it ends."
            ),
        )
        if f"{PROGRAMS_DIR}/" in text:
            yield (
                "programs",
                f"the command names a file in {PROGRAMS_DIR}, which only a run mounts.",
            )
    elif replicas > 1:
        yield (
            "connections",
            (
                "the plan spreads requests over the replicas, but a Service spreads connections, and "
                "evenly. A client that keeps few connections open needs a proxy that balances requests."
            ),
        )
    if plan.engine.operator:
        yield (
            f"operator:{plan.engine.name}",
            (
                f"the operator of {plan.engine.name} makes and updates the pods, from a "
                f"{plan.engine.operator.object['kind']} in place of a Deployment."
            ),
        )
    if uuid_to_fill(pod.card) in text:
        yield (
            "uuids_to_fill",
            (
                "the mode needs the UUIDs of GPUs that no site lists. Put them where the files have "
                "UUID-of-card-N."
            ),
        )
