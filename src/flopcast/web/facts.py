"""Two forecasts side by side: what each is, its figures with their ranges, and whether a difference is real."""

import re
from typing import Any, Literal

from msgspec import Struct

from flopcast.job.schema import Job
from flopcast.report.field_names import name_of
from flopcast.report.figures import MEASURES, Measure
from flopcast.report.kinds import page_of
from flopcast.report.plain_words import plain
from flopcast.report.text import duration, short, software_name
from flopcast.report.visual.page import capitalized, likely
from flopcast.results.likely import is_too_close, likely_range

_MEASURES = MEASURES | {
    "ttft_p99_s": Measure("time to the first token, p99", duration),
    "tpot_p99_s": Measure("time for each later token, p99", duration),
    "output_tokens_per_s": MEASURES["tokens_per_s"],
}
_COMPARED = (
    *("step_time_s", "tokens_per_s", "mfu", "days", "cost_usd", "energy_kwh"),
    *("ttft_s", "ttft_p99_s", "tpot_s", "tpot_p99_s", "output_tokens_per_s", "tokens_per_s_per_gpu"),
    *("usd_per_hour", "usd_per_million_tokens", "energy_j_per_token"),
)
_SHOWN_ANYWAY = re.compile(r"software|system\.(gpus?|usd_per_gpu_hour)|plan\..*")


class Row(Struct, frozen=True):
    label: str
    texts: list[str]  # of each side
    ranges: list[str] = []
    change: str = ""
    verdict: Literal["better", "worse", "too close to call", ""] = ""


def side_by_side(results: list[Any], inputs: list[dict[str, str]]) -> list[Row]:
    """`inputs` are the fields as typed for each, or none if one form gave both."""
    left, right = map(_words, results)
    rows = [Row(label, [left[label], right[label]]) for label in left]
    at = list(left).index("Plan")
    rows[at:at] = _differences(*inputs) if len(inputs) == 2 else []
    rows += [_row(results, key) for key in _COMPARED]
    return [row for row in rows if any(row.texts)]


def _likely_text(result: Any, key: str) -> str:
    ends = likely_range(result, key)
    return likely(*ends, _MEASURES[key].text_of) if ends else ""


def _differences(left: dict[str, str], right: dict[str, str]) -> list[Row]:
    fields = (field for field in left | right if left.get(field) != right.get(field))
    return [
        Row(capitalized(name_of(field)), [side.get(field, "not set") for side in (left, right)])
        for field in fields
        if not _SHOWN_ANYWAY.fullmatch(field)
    ]


def _row(results: list[Any], key: str) -> Row:
    name, text_of, is_more_better = _MEASURES[key]
    label = capitalized(name)
    left, right = (result.fits and getattr(result, key, None) for result in results)  # a misfit has no speed
    texts = [text_of(value) if value else "" for value in (left, right)]
    ranges = [_likely_text(result, key) for result in results]
    if not left or not right or texts[0] == texts[1]:
        return Row(label, texts, ranges)
    ratio = right / left
    change = f"{ratio:.1f}×" if ratio >= 2 else f"{ratio - 1:+.{1 if abs(ratio - 1) < 0.1 else 0}%}"
    if is_too_close(results[0], results[1], key):
        return Row(label, texts, ranges, change, "too close to call")
    if key == "step_time_s":  # shorter is no better if the batch is smaller
        return Row(label, texts, ranges, change)
    return Row(label, texts, ranges, change, "better" if (ratio > 1) == is_more_better else "worse")


def _words(result: Any) -> dict[str, str]:
    job, price = result.job, result.job.system.usd_per_gpu_hour
    memory_gib = max(result.memory_gib.values()) if job.rl else result.needed_gib if job.train else None
    return {
        "Model": result.model_name,
        "Hardware": f"{getattr(result, 'gpus', job.system.gpus):,} × {result.gpu_name}",
        "Price": "" if price is None else f"${price:,.2f} a GPU-hour",
        "Load": _load(job),
        "Software": f"{software_name(job.software)}, {job.serve.weights if job.serve else job.train.precision}",
        "Plan": plain(page_of(result).plan),
        "Outcome": _trouble(result),
        "Memory a GPU": "" if memory_gib is None else f"{memory_gib:,.1f} GiB",
    }


def _trouble(result: Any) -> str:
    if not result.fits:
        return "does not fit in memory"
    if result.job.serve:
        return "overloaded" if result.overloaded else ""
    return "memory is tight" if result.memory_is_tight else ""


def _load(job: Job) -> str:
    if rl := job.rl:
        return f"{rl.rollouts:,} rollouts a step, of {rl.prompt_len:,} + {rl.response_len:,} tokens"
    if train := job.train:
        budget = f", {short(train.tokens)} in all" if train.tokens else ""
        return f"{train.global_batch:,} × {train.seq_len:,} tokens a step{budget}"
    serve = job.serve
    assert serve
    if serve.trace:
        return serve.trace
    pace = f"{serve.rate:g} a second" if serve.rate else f"{serve.concurrency} in flight"
    out = f", {serve.output_len:,} out" if serve.output_len else ""
    return f"{serve.input_len:,} tokens in{out}, {pace}"
