"""Reads how busy a GPU's units are from NVML's performance monitor, on Hopper and later GPUs."""

from collections.abc import Iterator

import pynvml
from nvml_library import find_gpu, number, or_none, try_call
from sources import Missing, Reading, Value, at_most

_METRICS = {
    "sm_active_pct": pynvml.NVML_GPM_METRIC_SM_UTIL,
    "tensor_active_pct": pynvml.NVML_GPM_METRIC_ANY_TENSOR_UTIL,
    "fp32_active_pct": pynvml.NVML_GPM_METRIC_FP32_UTIL,
    "dram_active_pct": pynvml.NVML_GPM_METRIC_DRAM_BW_UTIL,
}


class GpuActivity:
    """The telemetry source for the activity of a GPU's SMs, tensor cores and memory.

    Each reading covers the time since the previous sample. An older GPU gives no readings.
    """

    def __init__(self, device: str, uuid: str) -> None:
        self._device, self._gpu = device, or_none(find_gpu(uuid))
        support = (
            or_none(try_call(pynvml.nvmlGpmQueryDeviceSupport, self._gpu)) if self._gpu else None
        )
        is_offered = bool(support and support.isSupportedDevice)
        self._samples = [pynvml.nvmlGpmSampleAlloc() for _ in range(2 * is_offered)]
        self._has_earlier = False

    def describe(self) -> dict[str, str]:
        if not self._gpu:
            return {}
        limit_w = number(try_call(pynvml.nvmlDeviceGetEnforcedPowerLimit, self._gpu), 1000)
        return {} if isinstance(limit_w, Missing) else {"power_limit_w": f"{limit_w:g}"}

    def sample(self) -> Iterator[Reading]:
        if not self._samples:
            return
        self._samples.reverse()
        failure = try_call(pynvml.nvmlGpmSampleGet, self._gpu, self._samples[1])
        had_earlier, self._has_earlier = self._has_earlier, not isinstance(failure, Missing)
        if isinstance(failure, Missing):
            yield Reading(self._device, None, dict.fromkeys(_METRICS, failure))
        elif had_earlier:
            yield Reading(self._device, None, self._between_samples())

    def _between_samples(self) -> dict[str, Value]:
        request = pynvml.c_nvmlGpmMetricsGet_t()
        request.version, request.numMetrics = pynvml.NVML_GPM_METRICS_GET_VERSION, len(_METRICS)
        request.sample1, request.sample2 = self._samples
        for index, metric in enumerate(_METRICS.values()):
            request.metrics[index].metricId = metric
        if isinstance(failure := try_call(pynvml.nvmlGpmMetricsGet, request), Missing):
            return dict.fromkeys(_METRICS, failure)
        return {
            name: Missing(f"NVML: error {metric.nvmlReturn}")
            if metric.nvmlReturn
            else at_most(100, metric.value)
            for name, metric in zip(_METRICS, request.metrics, strict=False)
        }
