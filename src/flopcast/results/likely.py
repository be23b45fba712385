"""The likely range of any figure of a forecast, and whether two forecasts can be told apart by it."""

import math
from collections.abc import Sequence
from typing import Any

from flopcast.results.evidence import general_error

Range = tuple[float, float]

_RATES = ("tokens_per_s", "mfu", "tokens_per_s_per_gpu", "tokens_per_s_per_mw")  # they fall as times rise


def likely_range(result: Any, key: str) -> Range | None:
    """Costs and energy follow the speed. Under an open load, so does the fleet that one would rent."""
    value, serve = getattr(result, key, None), result.job.serve
    if not value or not result.fits or (key == "usd_per_hour" and serve.concurrency):
        return None
    if key == "output_tokens_per_s":
        ends: Range | None = result.output_tokens_per_s_range
        return ends
    time = "step_time"
    if serve:
        time = "ttft" if key.startswith("ttft") or not result.tpot_s else "tpot"
    low, high = (end_s / getattr(result, f"{time}_s") for end_s in getattr(result, f"{time}_range_s"))
    return (value / high, value / low) if key in _RATES else (value * low, value * high)


def is_too_close(one: Any, other: Any, key: str) -> bool:
    """Forecasts of one model, GPU, stack and format share most of their error, so only that of a layout counts."""
    if key == "tokens_per_s_per_gpu" and getattr(one, key) and one.gpus == other.gpus and not one.job.serve.concurrency:
        key = "latency_s"  # equal fleets under one open load differ in nothing else
    ranges = [ends for result in (one, other) if (ends := likely_range(result, key))]
    if len(ranges) < 2:
        return False
    is_alike = _setting(one) == _setting(other)
    if is_alike and all(getattr(one, time, 0) == getattr(other, time, 0) for time in ("step_time_s", "latency_s")):
        return False
    return is_within_error(getattr(one, key) / getattr(other, key), () if is_alike else ranges)


def is_within_error(ratio: float, ranges: Sequence[Range] = ()) -> bool:
    """Whether two figures in this ratio may be equal. Without their `ranges`, they share all but a layout's error."""
    errors = [math.log(high / low) / 2 for low, high in ranges] or [math.log1p(general_error("layout_error"))]
    return abs(math.log(ratio)) <= max(errors)


def _setting(result: Any) -> tuple[Any, ...]:
    job = result.job
    return result.model_name, result.gpu_name, job.software, job.serve.weights if job.serve else job.train.precision
