"""One job on several GPUs, each with its own best layout: time, dollars and energy."""

import time
from collections.abc import Iterable, Mapping
from typing import Any

from msgspec import structs

from flopcast.base.errors import InputError
from flopcast.base.notes import Notes
from flopcast.hardware.catalogue import load_chip
from flopcast.job.edit import edited, field_of, plain, with_fields
from flopcast.job.schema import Job, Offer, Plan
from flopcast.job.validate import checked
from flopcast.results.circumstances import has_run_length
from flopcast.results.likely import Range, is_too_close, likely_range
from flopcast.results.result import Result
from flopcast.studies.best import Best, Forecast, best_of_each, measure_of, rank_of, speedup_of, studied_job
from flopcast.workloads.serving.result import ServingPrediction
from flopcast.workloads.serving.search.sizes import order_of
from flopcast.workloads.training.search.variants import Outcome
from flopcast.workloads.training.written_plan import gpus_to_fill

MAX_GPUS_COMPARED = 64
USUAL_TOKENS = 10**12
_USUALLY_THE_GPUS_OWN = ("gpus_per_node", "nvlink_domain", "scale_out_gbps_per_gpu", "tiers")
_FIGURES = (
    *("step_time_s", "days", "cost_usd", "energy_kwh", "tokens_per_s_per_mw"),
    *("latency_s", "tokens_per_s_per_gpu", "usd_per_million_tokens", "energy_j_per_token"),
)


class GpuRow(Result, frozen=True, kw_only=True):
    gpu: str
    outcome: Outcome
    reason: str | None = None
    usd_per_gpu_hour: float | None = None
    gpus: int | None = None
    speedup: float | None = None  # over the first GPU named on which the job fits

    step_time_s: float | None = None
    days: float | None = None
    cost_usd: float | None = None
    energy_kwh: float | None = None
    tokens_per_s_per_mw: float | None = None

    latency_s: float | None = None
    tokens_per_s_per_gpu: float | None = None
    usd_per_million_tokens: float | None = None
    energy_j_per_token: float | None = None

    ranges: dict[str, Range] | None = None  # the likely range of each figure above, by its key
    plan: Plan | None = None
    result: Forecast | None = None


class GpuComparison(Result, frozen=True, kw_only=True):
    gpus: list[GpuRow]  # fastest first
    measure: str  # the key that `speedup` compares
    fastest: str | None = None
    cheapest: str | None = None  # of those with a price
    least_energy: str | None = None
    too_close_to_call: dict[str, list[str]] | None = None  # by those three keys: the GPUs that may as well win
    seconds: float
    assumed: list[str]
    warnings: list[str]


def compare_gpus(
    job: Job | Mapping[str, Any], gpus: Iterable[str | Mapping[str, Any]] | str, *, workers: int | None = 1
) -> GpuComparison:
    """The job on each of `gpus`: a name or a file, alone or with its price ("h200=3.5"), or {gpu, usd_per_gpu_hour}.

    The job's own price holds only for its own GPU. `workers` processes share the searches; None uses every core.
    """
    started_s, notes, offers = time.perf_counter(), Notes(), _offers(gpus)
    own_gpu = any(field_of(with_fields(job, {}), field) for field in ("system.gpu", "system.instance"))
    names = [load_chip(offer.gpu, Notes())[0].name for offer in offers]
    job = job if own_gpu else with_fields(plain(job), {"system.gpu": offers[0].gpu})
    job = studied_job(job, notes, takes_rl=True)
    own_name, own_price = load_chip(job.system.gpu, Notes())[0].name, job.system.usd_per_gpu_hour
    prices = [
        own_price if offer.usd_per_gpu_hour is None and name == own_name else offer.usd_per_gpu_hour
        for name, offer in zip(names, offers, strict=True)
    ]
    job = _comparable(job, notes)
    elsewhere = structs.replace(job, system=structs.replace(job.system, instance=None))
    jobs = [
        edited(job if name == own_name else elsewhere, {"system.gpu": offer.gpu, "system.usd_per_gpu_hour": price})
        for name, offer, price in zip(names, offers, prices, strict=True)
    ]
    found = best_of_each(jobs, workers)
    if not any(best.result for best in found):
        raise InputError(found[0].reason)
    measure, first = measure_of(job, found), next((best.answer for best in found if best.answer), None)
    rows = [_row(*each, first, measure) for each in zip(_distinct(names), prices, found, strict=True)]
    rows.sort(key=lambda each: rank_of(each.speedup, each.result if each.plan else None, measure))
    if unpriced := [row.gpu for row in rows if row.plan and row.usd_per_gpu_hour is None]:
        notes.warn(f"No price is given for {', '.join(unpriced)}, so no dollars; name each with its own, as h200=3.5.")
    safe = [row for row in rows if row.outcome == "fits"]
    if tight := ", ".join(row.gpu for row in rows if row.outcome == "tight"):
        notes.warn(f"No plan keeps its margin on {tight}." + (" The winners are among the others." if safe else ""))
    leading = safe or [row for row in rows if row.plan]
    results = [best.result for best in found if best.result]
    comparison = GpuComparison(
        gpus=rows,
        measure=measure,
        fastest=leading[0].gpu if leading else None,
        cheapest=_cheapest_fleet(leading) if job.serve else _least(leading, "cost_usd"),
        least_energy=_least(leading, "energy_j_per_token" if job.serve else "energy_kwh"),
        seconds=time.perf_counter() - started_s,
        assumed=notes.assumed + [note for note in results[0].assumed if all(note in each.assumed for each in results)],
        warnings=notes.warnings,
    )
    return structs.replace(comparison, too_close_to_call=_rivals(comparison) or None)


def deciding_keys(found: GpuComparison) -> dict[str, str]:
    """For each kind of winner, the figure that decides it."""
    is_training = found.measure == "step_time_s"
    cost, energy = ("cost_usd", "energy_kwh") if is_training else ("usd_per_million_tokens", "energy_j_per_token")
    return {"fastest": found.measure, "cheapest": cost, "least_energy": energy}


def _rivals(found: GpuComparison) -> dict[str, list[str]]:
    rows, rivals = {row.gpu: row for row in found.gpus}, {}
    for title, key in deciding_keys(found).items():
        if best := rows.get(getattr(found, title)):
            others = (row for row in found.gpus if row is not best and row.outcome == best.outcome)
            if near := [row.gpu for row in others if is_too_close(row.result, best.result, key)]:
                rivals[title] = near
    return rivals


def _offers(gpus: object) -> list[Offer]:
    given = [name for name in gpus.split(",") if name.strip()] if isinstance(gpus, str) else gpus
    listed = list(given) if isinstance(given, Iterable) and not isinstance(given, Mapping) else [given]
    if not 1 <= len(listed) <= MAX_GPUS_COMPARED:
        raise InputError(f"gpus: {len(listed)} are named; name 1 to {MAX_GPUS_COMPARED}, as h100=2.5,h200=3.5.")
    offers = []
    for index, gpu in enumerate(listed):
        if isinstance(gpu, str):
            name, _, price = gpu.partition("=")
            gpu = {"gpu": name, "usd_per_gpu_hour": price.strip().removeprefix("$") or None}
        offers.append(checked(gpu, Offer, f"gpus[{index}]"))
    return offers


def _distinct(names: list[str]) -> list[str]:
    """One GPU may come at two prices, or with two sets of figures."""
    return [
        f"{name} #{names[: at + 1].count(name)}" if names.count(name) > 1 else name for at, name in enumerate(names)
    ]


def _comparable(job: Job, notes: Notes) -> Job:
    if fixed := [f"system.{name}" for name in _USUALLY_THE_GPUS_OWN if getattr(job.system, name) is not None]:
        notes.warn(f"Every GPU gets the job's {', '.join(fixed)}; leave that out for each to get its usual network.")
    if job.system.instance:
        notes.warn(f"Only its own GPU is on {job.system.instance}; to compare instances, sweep system.instance.")
        job = edited(job, {"system.gpus": gpus_to_fill(job)}) if job.train else job
    if job.train and not job.rl and not has_run_length(job.train):
        notes.assume("train.tokens", "1T", "for days, dollars and energy")
        return edited(job, {"train.tokens": USUAL_TOKENS})
    return job


def _row(name: str, price: float | None, best: Best, first: Forecast | None, measure: str) -> GpuRow:
    answer = best.answer
    return GpuRow(
        gpu=name,
        outcome=best.outcome,
        reason=best.reason,
        usd_per_gpu_hour=price,
        gpus=answer.job.system.gpus if answer else None,
        speedup=speedup_of(answer, first, measure),
        **{key: getattr(answer, key, None) for key in _FIGURES},
        ranges={key: ends for key in _FIGURES if (ends := likely_range(answer, key))} if answer else None,
        plan=answer.job.plan if answer else None,
        result=best.result,
    )


def _cheapest_fleet(rows: list[GpuRow]) -> str | None:
    """The GPU that a single search over all the priced ones would rank first."""
    priced = {row.gpu: row.result for row in rows if row.usd_per_gpu_hour is not None}
    orders = {gpu: order_of(value) for gpu, value in priced.items() if isinstance(value, ServingPrediction)}
    return min(orders, key=orders.__getitem__, default=None)


def _least(rows: list[GpuRow], key: str) -> str | None:
    known = [row for row in rows if getattr(row, key) is not None]
    return min(known, key=lambda row: getattr(row, key)).gpu if known else None
