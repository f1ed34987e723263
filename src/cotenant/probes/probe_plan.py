"""One probe as it will run: its options, its pods and their add-ons, checked against the site.

From the params `probes` and `probe_options` to probes, in a job or beside a benchmark.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import Field

from cotenant.common.errors import InputError
from cotenant.common.validation import Model, match_keys
from cotenant.config.catalogue import Catalogue
from cotenant.config.params import RunParams
from cotenant.config.probe_templates import Probe, Shape
from cotenant.config.site import RuntimeOverride, Site, refuse
from cotenant.config.templates import Volume
from cotenant.probes.addons import Addon
from cotenant.probes.runner import Role, Setting, expected_s, runner_config

SCRATCH_DIR = "/scratch"


class ProbePod(Model):
    name: str
    role: Role
    addons: list[Addon] = Field(default_factory=list)

    def of_kind(self, kind: str) -> list[Addon]:
        return [each for each in self.addons if each.addon == kind]

    @property
    def measured(self) -> Addon | None:
        return next((each for each in self.addons if each.measure), None)


class PlannedProbe(Model):
    probe: Probe
    options: dict[str, Any]
    shape: Shape
    # A launcher comes first.
    pods: list[ProbePod]
    image: str | None
    program: str | None
    # Whether its tools are fetched into the cache folder, for an image that has none.
    fetched: bool
    # What it tests, unless an add-on says otherwise; None is an empty folder of the pod's.
    scratch: Volume | None

    @property
    def name(self) -> str:
        return self.probe.name

    @property
    def addons(self) -> list[Addon]:
        every = [each for pod in self.pods for each in pod.addons]
        return [each for index, each in enumerate(every) if each not in every[:index]]

    @property
    def storage(self) -> str | None:
        if "scratch" not in self.probe.needs:
            return None
        return "; ".join(dict.fromkeys(self._storage_of(pod) for pod in self.pods))

    @property
    def expected_s(self) -> int:
        return expected_s(self.probe, self.options, sum(pod.role == "worker" for pod in self.pods))

    def image_of(self, pod: ProbePod) -> str | None:
        return next((each.source for each in pod.of_kind("image")), self.image)

    def takes_commands(self, pod: ProbePod) -> bool:
        return self.probe.runs_any_command or bool(pod.of_kind("commands"))

    def setting(self, pod: ProbePod, /, **more: Any) -> Setting:
        commands = pod.of_kind("commands")
        return Setting(
            shape=self.shape,
            role=pod.role,
            before=[["sh", "-c", each.before] for each in commands if each.before],
            after=[["sh", "-c", each.after] for each in commands if each.after],
            timing=bool(pod.of_kind("timing")),
            scratch_dir=pod.measured.path if pod.measured else SCRATCH_DIR,
            **{"program": self.program, **more},
        )

    def _storage_of(self, pod: ProbePod) -> str:
        claim, folder = (self.scratch.claim, self.scratch.host_path) if self.scratch else ("", "")
        if chosen := pod.measured:
            claim, folder = (
                chosen.source if chosen.addon == kind else ""
                for kind in ("volume_claim", "volume_host_path")
            )
        if claim or folder:
            return f"the claim {claim}" if claim else f"the node's folder {folder}"
        return "an empty folder of the pod's, on the kubelet's disk"


def chosen_options(probe: Probe, given: Mapping[str, object]) -> dict[str, Any]:
    try:
        return probe.chosen(given)
    except InputError as error:
        raise InputError(f"probe_options: {probe.name}: {error}") from None


def plan_probe(
    site: Site,
    probe: Probe,
    given: Mapping[str, object],
    shape: Shape,
    pods: int = 0,
    addons: Sequence[Addon] = (),
) -> PlannedProbe:
    options = chosen_options(probe, given)
    own = site.runtimes.get(probe.name, RuntimeOverride())
    fetched = site.probes.fetch_tools and not own.image
    bare = site.runtimes.get("collector", RuntimeOverride())
    planned = PlannedProbe(
        probe=probe,
        options=options,
        shape=shape,
        pods=[
            ProbePod(name=name, role=role, addons=[a for a in addons if a.aims_at(role, name)])
            for role, name in _pods(probe, shape, pods)
        ],
        image=own.image or (bare.image if fetched else probe.image),
        program=own.program,
        fetched=fetched,
        scratch=_scratch(site) if "scratch" in probe.needs else None,
    )
    _require_allowed(site, planned)
    _guard_the_models(site, planned)
    for pod in planned.pods:
        _require_no_clash(planned, pod)
    # Finds what only filling in the steps can show, such as too many of them.
    workers = {pod.name: "" for pod in planned.pods if pod.role == "worker"}
    for pod in (planned.pods[0], planned.pods[-1]):
        runner_config(probe, options, planned.setting(pod, workers=workers))
    return planned


def _pods(probe: Probe, shape: Shape, count: int) -> list[tuple[Role, str]]:
    if shape != "launcher":
        return [("main", f"main-{number}") for number in range(1, (count or 1) + 1)]
    if count == 1:
        raise InputError(f"pods: {probe.name} needs at least 2, a launcher and a worker")
    workers: list[tuple[Role, str]] = [("worker", f"worker-{n}") for n in range(1, count or 2)]
    return [("launcher", "launcher-1"), *workers]


def _scratch(site: Site) -> Volume | None:
    cache = site.hub.cache
    chosen = site.probes.storage or (cache if cache and not cache.read_only else None)
    return chosen and chosen.model_copy(update={"path": SCRATCH_DIR, "read_only": False})


def _require_allowed(site: Site, planned: PlannedProbe) -> None:
    probe, takes_commands = planned.probe, any(map(planned.takes_commands, planned.pods))
    if "gpu" in probe.needs and site.device.kind != "gpu":
        raise InputError(f"{probe.name} needs a GPU, and the site {site.name} has none")
    if "gpu" in probe.needs and len(planned.pods) > len(site.devices):
        raise InputError(f"pods: {probe.name} takes a GPU each, and there are {len(site.devices)}")
    if probe.runs_any_command and not site.probes.commands:
        refuse(site.name, f"{probe.name}, which runs any command", "commands: true")
    for addon in planned.addons:
        addon.require_allowed(site)
    if "host_pid" in probe.needs and not site.telemetry.host_pid:
        raise InputError(
            f"{probe.name} has to see the node's processes, which the site {site.name} does not "
            "allow. To allow it, its owner sets in the site: telemetry: {host_pid: true}"
        )
    if "host_pid" in probe.needs and takes_commands and not site.probes.commands_with_host_pid:
        what = f"commands in {probe.name}, which sees the node's processes"
        refuse(site.name, what, "commands_with_host_pid: true")
    if not all(map(planned.image_of, planned.pods)):
        raise InputError(
            f"{probe.name} has no image of its makers'. Name one that holds sh and {probe.program} "
            f"in the site {site.name}: runtimes: {{{probe.name}: {{image: IMAGE}}}}"
        )


def _guard_the_models(site: Site, planned: PlannedProbe) -> None:
    """Commands beside a storage probe could replace the weights that later runs load."""
    cache = None if site.probes.storage else planned.scratch
    if not cache or not any(planned.takes_commands(p) and not p.measured for p in planned.pods):
        return
    what = f"commands in {planned.name}, which can write to the model cache"
    if cache.claim and cache.claim not in site.probes.claims:
        refuse(site.name, what, f"claims: [{cache.claim}]")
    if cache.host_path and cache.host_path not in site.probes.writable_host_paths:
        refuse(site.name, what, f"writable_host_paths: [{cache.host_path!r}]")


def _require_no_clash(planned: PlannedProbe, pod: ProbePod) -> None:
    where = f"addons: {pod.name} of {planned.name}"
    paths = [each.path for each in pod.addons if each.is_volume]
    if twice := next((path for path in paths if paths.count(path) > 1), None):
        raise InputError(f"{where} gets two volumes at {twice}")
    if len(pod.of_kind("image")) > 1:
        raise InputError(f"{where} gets two images")
    if sum(each.measure for each in pod.addons) > 1:
        raise InputError(f"{where} gets two volumes to measure")


def chosen_probes(
    catalogue: Catalogue, names: Sequence[str], options: Mapping[str, Mapping[str, Any]]
) -> list[tuple[Probe, Mapping[str, Any]]]:
    """Each with the options that were given for it."""
    probes = [catalogue.get(Probe, name) for name in names]
    if twice := next((each.name for each in probes if probes.count(each) > 1), None):
        raise InputError(f"probes: {twice} is listed twice")
    try:
        given = match_keys("probe", options, catalogue.names(Probe) if options else [])
    except InputError as error:
        raise InputError(f"probe_options: {error}") from None
    if others := sorted(given.keys() - {each.name for each in probes}):
        raise InputError(f"probe_options: {others[0]} is not among `probes`")
    return [(each, given.get(each.name, {})) for each in probes]


def with_plain_probes(catalogue: Catalogue, params: RunParams) -> RunParams:
    """So that runs with the same watchers have the same settings, however they were spelled."""
    chosen = sorted(
        chosen_probes(catalogue, params.probes, params.probe_options), key=lambda e: e[0].name
    )
    for probe, _ in chosen:
        if "beside" not in probe.shapes:
            light = (each.name for each in catalogue.readable(Probe) if "beside" in each.shapes)
            raise InputError(
                f"probes: {probe.name} would disturb the measurement, so run it with node_probe. "
                f"These may run beside a benchmark: {', '.join(light)}"
            )
    options = {probe.name: chosen_options(probe, given) for probe, given in chosen}
    return params.model_copy(update={"probes": list(options), "probe_options": options})


def plan_watchers(catalogue: Catalogue, site: Site, params: RunParams) -> list[PlannedProbe]:
    chosen = chosen_probes(catalogue, params.probes, params.probe_options)
    return [plan_probe(site, probe, options, "beside") for probe, options in chosen]
