"""Add-ons, which give chosen probes and containers a volume, timing, commands or another image."""

import re
from collections.abc import Sequence
from functools import partial
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import BeforeValidator, Field, model_validator

from cotenant.common.errors import InputError
from cotenant.common.validation import Model, match_name
from cotenant.config.params import LISTED, Name, ProbeNames
from cotenant.config.site import Site, refuse

AddonKind = Literal[
    "volume_empty",
    "volume_claim",
    "volume_host_path",
    "volume_config_map",
    "volume_secret",
    "timing",
    "commands",
    "image",
]
_MAX_COMMAND_CHARS = 4096
# Volumes are mounted only under /mnt. Anywhere else, one could replace a program.
_MOUNT_PATH = r"/mnt/[A-Za-z0-9_][A-Za-z0-9_.-]{0,62}"
_DISK_KEYS = {"path", "source", "writable", "measure"}
_KEYS: dict[AddonKind, set[str]] = {
    "volume_empty": {"path", "measure"},
    "volume_claim": _DISK_KEYS,
    "volume_host_path": _DISK_KEYS,
    "volume_config_map": {"path", "source"},
    "volume_secret": {"path", "source"},
    "timing": set(),
    "commands": {"before", "after"},
    "image": {"source"},
}
_SITE_LISTS: dict[AddonKind, str] = {
    "volume_claim": "claims",
    "volume_host_path": "host_paths",
    "volume_config_map": "config_maps",
    "volume_secret": "secrets",
    "image": "images",
}


def one_of(kind: str, valid: Sequence[str], value: object) -> str:
    """Return the valid name that a value spells, or raise ValueError for pydantic to report."""
    try:
        return match_name(kind, value, valid)
    except InputError as error:
        raise ValueError(str(error)) from None


_Command = Annotated[str, Field(max_length=_MAX_COMMAND_CHARS, pattern=r"^[^\x00]*$")]


class Addon(Model):
    """One item of the param `addons`. Which keys it takes depends on its kind, `addon`."""

    addon: Annotated[AddonKind, BeforeValidator(partial(one_of, "add-on", get_args(AddonKind)))]
    # Left empty, each of these means all. A container is a role, or one pod such as `worker-2`.
    probes: ProbeNames = Field(default_factory=list)
    containers: Annotated[list[Name], Field(max_length=64), *LISTED] = Field(default_factory=list)
    path: str = Field(default="", max_length=100)
    source: str = Field(default="", max_length=1024)
    writable: bool = False
    # A storage probe tests this volume, in place of the site's.
    measure: bool = False
    before: _Command = ""
    after: _Command = ""

    @model_validator(mode="after")
    def _check_keys(self) -> Self:
        allowed = _KEYS[self.addon]
        given = set(self.settings) - {"addon", "probes", "containers"}
        if others := sorted(given - allowed):
            raise ValueError(f"{self.addon} takes no `{others[0]}`")
        if missing := sorted(allowed & {"path", "source"} - given):
            raise ValueError(f"{self.addon} needs a `{missing[0]}`")
        if self.addon == "commands" and not given:
            raise ValueError("commands needs `before`, `after` or both")
        if self.is_volume and not re.fullmatch(_MOUNT_PATH, self.path):
            raise ValueError(f"path: expected one such as /mnt/data, got {self.path!r}")
        if self.measure and "writable" in allowed and not self.writable:
            raise ValueError("a volume that is measured must be `writable`")
        return self

    @property
    def is_volume(self) -> bool:
        return self.addon.startswith("volume_")

    @property
    def settings(self) -> dict[str, Any]:
        """The keys that have a value, as a job's settings store them."""
        return {key: value for key, value in self.model_dump().items() if value}

    def aims_at(self, role: str, pod: str) -> bool:
        """Tell whether the add-on applies to the pod with this role and name."""
        return not self.containers or role in self.containers or pod in self.containers

    def require_allowed(self, site: Site) -> None:
        """Raise InputError unless the site allows this add-on and its source."""
        if self.addon == "commands" and not site.probes.commands:
            refuse(site.name, "commands before or after a probe", "commands: true")
        if not (key := _SITE_LISTS.get(self.addon)):
            return
        allowed = getattr(site.probes, key)
        if key == "host_paths":
            allowed = [*site.probes.writable_host_paths, *([] if self.writable else allowed)]
            key = "writable_host_paths" if self.writable else key
        if self.source not in allowed:
            shown = repr(self.source[:200])
            refuse(site.name, f"{self.addon} with {shown}", f"{key}: [{shown}]")
