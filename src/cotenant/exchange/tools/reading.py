"""Reads the results that paths name, whichever load tool wrote them."""

import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path

from cotenant.benchmark.metrics.records import TenantLoad
from cotenant.common.errors import InputError
from cotenant.common.validation import match_name
from cotenant.exchange.tools.aiperf_export import export_at, exports_in, read_exports, result_of
from cotenant.exchange.tools.aiperf_summary import Summary, read_json
from cotenant.exchange.tools.guidellm import read_guidellm_results
from cotenant.exchange.tools.results import ToolResult, file_kind
from cotenant.exchange.tools.vllm_bench import read_vllm_results

# The tools that write a whole result into one file, by the kind of that file.
FILE_READERS: dict[str, Callable[[Path, str], list[ToolResult]]] = {
    "vllm_bench": read_vllm_results,
    "guidellm": read_guidellm_results,
}
# What `vllm bench sweep` writes beside its results.
_NO_RESULT = re.compile(r"warmup\.json|.*[.-]failure\.json")


def result_files_in(folder: Path) -> dict[Path, str]:
    """Return a folder's result files of `vllm bench serve` or GuideLLM, each with its tool."""
    paths = [path for path in sorted(folder.glob("*.json*")) if not _NO_RESULT.fullmatch(path.name)]
    return {path: kind for path in paths if (kind := file_kind(path) or "") in FILE_READERS}


def read_tenants(paths: Sequence[Path], phase: str | None) -> list[ToolResult]:
    """Read one result per tenant of a load level, for `analyze`.

    The paths are AIPerf's exports, or else a single file of another tool.
    """
    files = {path: kind for each in paths for path, kind in _result_files_at(each).items()}
    if not files:
        return list(map(_exported_result, paths, read_exports(paths, phase)))
    if len(files) > 1 or len(paths) > 1:
        raise InputError(
            "analyze takes one file of vllm bench serve or GuideLLM at a time; "
            "`import` takes several as a sweep"
        )
    [(path, kind)] = files.items()
    results = {each.phase: each for each in FILE_READERS[kind](path, path.name)}
    if phase is None and len(results) > 1:
        raise InputError(
            f"{path} holds {len(results)} results; choose one with --phase 1 to "
            f"{len(results)}, or `import` them all"
        )
    return [results[match_name("phase", phase or "1", results)]]


def _exported_result(path: Path, load: TenantLoad) -> ToolResult:
    phase = load.requests[0].phase if load.requests else ""
    return result_of(load.tenant, phase, read_json(export_at(path).summary, Summary), load)


def _result_files_at(path: Path) -> dict[Path, str]:
    if os.path.isdir(path):  # noqa: PTH112 - unlike pathlib, it never raises.
        return {} if exports_in(path) else result_files_in(path)
    kind = file_kind(path) or ""
    return {path: kind} if kind in FILE_READERS else {}
