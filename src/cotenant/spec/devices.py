"""A device: a set of CPU cores, or a GPU."""

from functools import cache
from typing import Any, Self

from pydantic import Field, NonNegativeInt, PositiveInt, field_validator, model_validator

from cotenant.errors import InputError
from cotenant.paths import bundled_dir
from cotenant.spec.templates import DeviceKind
from cotenant.spec.validation import Model, match_keys, match_name
from cotenant.spec.yaml_input import parse_mapping

# The device under which a GPU run's CPU and memory samples are stored.
HOST_DEVICE = "host"
# Three shares of 1/3 must neither exceed 1 nor round down to less than a third.
ROUNDING = 1e-9


class MigProfile(Model):
    name: str = Field(pattern=r"^\d+g\.\d+gb$")
    sms: PositiveInt
    memory_mib: PositiveInt
    per_gpu: PositiveInt

    @property
    def slices(self) -> int:
        return int(self.name.partition("g")[0])


class Device(Model):
    name: str = Field(pattern=r"^[\w.-]+$", max_length=63)
    kind: DeviceKind
    memory_mib: int = Field(gt=0)
    cores: list[NonNegativeInt] = Field(default_factory=list, max_length=4096)

    uuid: str | None = Field(default=None, pattern=r"^GPU-[0-9a-f]{8}(-[0-9a-f]{4}){4}[0-9a-f]{8}$")
    # A name from `cards.yaml`, which fills in whatever is left out of the rest.
    card: str | None = None
    sms: PositiveInt | None = None
    sms_per_chunk: PositiveInt | None = None
    mig_profiles: list[MigProfile] = Field(default_factory=list)

    @model_validator(mode="before")
    @classmethod
    def _from_its_card(cls, data: object) -> object:
        if not isinstance(data, dict):
            return data
        try:
            given = match_keys("key", data, cls.model_fields)
            if not given.get("card"):
                return given
            card = match_name("card", given["card"], known_cards())
        except InputError as error:
            raise ValueError(str(error)) from None
        facts = {key: fact for key, fact in known_cards()[card].items() if key in cls.model_fields}
        return {"kind": "gpu"} | facts | given | {"card": card}

    @field_validator("uuid", mode="before")
    @classmethod
    def _as_nvml_writes_it(cls, uuid: object) -> object:
        return (
            uuid.strip()[:4].upper() + uuid.strip()[4:].lower() if isinstance(uuid, str) else uuid
        )

    @field_validator("cores")
    @classmethod
    def _each_core_once(cls, cores: list[int]) -> list[int]:
        return sorted(set(cores))

    @model_validator(mode="after")
    def _is_described(self) -> Self:
        if self.kind == "cpu" and not self.cores:
            raise ValueError("a CPU device needs `cores`")
        if self.kind == "gpu" and not (self.uuid and self.sms):
            raise ValueError("a GPU needs its `uuid`, and a `card` or else `memory_mib` and `sms`")
        if self.kind == "gpu" and self.name == HOST_DEVICE:
            raise ValueError(f"the name {HOST_DEVICE} is kept for the node's CPUs")
        return self

    def mig_profile_for(self, share: float) -> MigProfile | None:
        """The largest that takes no more than `share` of either the slices or the memory."""
        slices = max((profile.slices for profile in self.mig_profiles), default=0)
        fitting = [
            profile
            for profile in self.mig_profiles
            if max(profile.slices / slices, profile.memory_mib / self.memory_mib)
            <= share + ROUNDING
        ]
        return max(fitting, key=lambda profile: (profile.sms, profile.memory_mib), default=None)


@cache
def known_cards() -> dict[str, Any]:
    path = bundled_dir() / "include" / "templates" / "cards.yaml"
    return parse_mapping(path.read_bytes(), str(path), is_bundled=True)


def card_of(product: str | None) -> str | None:
    """Return the name in `cards.yaml` of the card that NVML calls `product`, if it is listed."""
    return next((name for name, card in known_cards().items() if product in card["products"]), None)
