"""The figures that forecasts are compared by: their names, how each is written, and the marks of a close call."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from flopcast.base.num import DAY_S
from flopcast.report.text import duration, figure, long_duration, short
from flopcast.report.training import scaled
from flopcast.report.visual.page import dollars, ranged
from flopcast.results.likely import is_too_close, likely_range


class Measure(NamedTuple):
    name: str
    text_of: Callable[[float], str]
    is_more_better: bool = False


# By a result's key.
MEASURES = {
    "step_time_s": Measure("step time", duration),
    "time_s": Measure("time", duration),
    "tokens_per_s": Measure("tokens a second", short, True),
    "mfu": Measure("MFU", "{:.1%}".format, True),
    "cost_usd": Measure("cost of the run", dollars),
    "days": Measure("time for the run", lambda days: long_duration(days * DAY_S)),
    "energy_kwh": Measure("energy of the run", lambda kwh: scaled(kwh, "kWh", "MWh")),
    "ttft_s": Measure("time to the first token", duration),
    "tpot_s": Measure("time for each later token", duration),
    "tokens_per_s_per_gpu": Measure("tokens a second a GPU", figure, True),
    "usd_per_hour": Measure("cost an hour", dollars),
    "usd_per_million_tokens": Measure("cost of a million tokens", dollars),
    "latency_s": Measure("latency", duration),
    "energy_j_per_token": Measure("energy a token", lambda joules: f"{figure(joules)} J"),
}
RANGES_KEY = "Likely ranges are in brackets."


def ranged_figure(result: Any, key: str) -> str:
    """7.85 s (7.01 to 9.75 s), or nothing if the result lacks it."""
    value = getattr(result, key)
    return "" if value is None else ranged(value, likely_range(result, key), MEASURES[key].text_of)


def is_rival(result: Any, best: Any, key: str) -> bool:
    """Whether the forecast cannot tell this result from the best."""
    return result is not best and (is_too_close(result, best, key) or getattr(result, key) == getattr(best, key))


def ranks(results: Sequence[Any], key: str) -> tuple[list[str], str]:
    """Each one's rank, marked where it cannot be told from the first, and the key to the table that shows them."""
    marks = [f"~{rank}" if is_rival(each, results[0], key) else str(rank) for rank, each in enumerate(results, 1)]
    is_close = any(mark.startswith("~") for mark in marks)
    return marks, RANGES_KEY + (" ~ means too close to the winner to tell apart." if is_close else "")
