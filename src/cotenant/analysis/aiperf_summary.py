"""The parts of AIPerf's summary and of its list of phases that cotenant reads."""

import json
from datetime import datetime
from pathlib import Path
from typing import Annotated, TypeVar

import msgspec

from cotenant.analysis.aiperf_records import Timestamp
from cotenant.errors import InputError
from cotenant.spec.yaml_input import decode_text, read_limited

SUMMARY_FILE = "profile_export_aiperf.json"
MANIFEST_FILE = "phase_manifest.json"
MAX_JSON_BYTES = 64 * 2**20

T = TypeVar("T")
_Name = Annotated[str, msgspec.Meta(max_length=500, pattern="^[^\0\ud800-\udfff]*$")]
_Amount = Annotated[float, msgspec.Meta(ge=0, le=1e12)]


class ManifestPhase(msgspec.Struct):
    phase_name: _Name
    start_ns: Timestamp
    end_ns: Timestamp
    total_request_count: int
    was_cancelled: bool = False


class Manifest(msgspec.Struct):
    phases: list[ManifestPhase] = []

    def phase(self, name: str) -> ManifestPhase | None:
        return next((phase for phase in self.phases if phase.phase_name == name), None)


class ConfiguredPhase(msgspec.Struct):
    name: _Name
    duration: Annotated[float, msgspec.Meta(gt=0, le=1e7)] | None = None
    kind: _Name | None = None
    type: _Name | None = None
    concurrency: Annotated[int, msgspec.Meta(ge=1, le=10**6)] | None = None
    rate: Annotated[float, msgspec.Meta(gt=0, le=1e6)] | None = None
    smoothness: float | None = None
    exclude_from_results: bool = False

    @property
    def is_measured(self) -> bool:
        return not self.exclude_from_results and (self.kind or self.name) != "warmup"


class Length(msgspec.Struct):
    mean: Annotated[float, msgspec.Meta(ge=0, le=1e9)] | None = None
    stddev: float = 0


class _Prompts(msgspec.Struct):
    isl: Length | None = None
    osl: Length | None = None


class _Dataset(msgspec.Struct):
    prompts: _Prompts | None = None


class _Model(msgspec.Struct):
    name: _Name


class _Models(msgspec.Struct):
    items: list[_Model] = []


class _Config(msgspec.Struct):
    phases: list[ConfiguredPhase] = []
    datasets: list[_Dataset] = []
    models: _Models = msgspec.field(default_factory=_Models)

    @property
    def prompts(self) -> _Prompts:
        return (self.datasets[0].prompts if len(self.datasets) == 1 else None) or _Prompts()


class Scalar(msgspec.Struct):
    avg: _Amount


class Latency(msgspec.Struct):
    unit: _Name = "ms"
    p50: _Amount | None = None
    p99: _Amount | None = None


class Summary(msgspec.Struct):
    input_config: _Config = msgspec.field(default_factory=_Config)
    aiperf_version: _Name | None = None
    start_time: datetime | None = None
    end_time: datetime | None = None
    is_complete: bool = True
    was_cancelled: bool = False
    completed_request_count: Scalar | None = None
    request_count: Scalar | None = None
    error_request_count: Scalar | None = None
    output_token_throughput: Scalar | None = None
    total_isl: Scalar | None = None
    total_osl: Scalar | None = None
    total_usage_prompt_cache_read_tokens: Scalar | None = None
    time_to_first_token: Latency | None = None
    inter_token_latency: Latency | None = None
    request_latency: Latency | None = None

    @property
    def asked_length(self) -> int | None:
        """None unless one fixed length was asked of every reply."""
        length = self.input_config.prompts.osl
        return round(length.mean) if length and length.mean and not length.stddev else None


def read_json(path: Path, shape: type[T]) -> T | None:
    if not path.exists():
        return None
    text = decode_text(read_limited(path, MAX_JSON_BYTES))
    try:
        # The standard parser names the line of a fault; msgspec then checks the shape.
        return msgspec.convert(json.loads(text), shape)
    except json.JSONDecodeError as error:
        raise InputError(f"{path}, line {error.lineno}: not whole JSON: {error.msg}") from None
    except (msgspec.ValidationError, ValueError, RecursionError) as error:
        raise InputError(f"{path}: not as AIPerf writes it: {error}") from None
