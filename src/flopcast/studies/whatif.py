"""Which hardware change pays most, when each gets the layout that suits it. A change is some fields of the job."""

import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Annotated, Any, NamedTuple

import msgspec
from msgspec import Meta, structs

from flopcast.base.errors import InputError, unknown
from flopcast.base.notes import Notes
from flopcast.base.num import GIB
from flopcast.hardware.catalogue import is_design, load_chip
from flopcast.hardware.chip import RATES, Chip
from flopcast.hardware.cluster import load_cluster
from flopcast.job.edit import edited, with_fields
from flopcast.job.schema import Job, Plan, System, TierSpec
from flopcast.job.validate import checked_value, plain_key
from flopcast.results.result import Result, amended
from flopcast.studies.best import (
    Best,
    Forecast,
    best_of_each,
    is_by_fleet_size,
    judged,
    measure_of,
    rank_of,
    speedup_of,
    studied_job,
)
from flopcast.workloads.serving.forecast import predict_serving
from flopcast.workloads.serving.result import ServingPrediction
from flopcast.workloads.serving.search.cheapest import keeps_margin
from flopcast.workloads.training.forecast import predict_training
from flopcast.workloads.training.result import Prediction
from flopcast.workloads.training.search.variants import Outcome

USUAL_FACTOR = 2.0
FINE_REPLICAS = 20  # from here on, one replica more or fewer changes a speed-up by at most 5 %
_Factor = Annotated[float, Meta(ge=0.01, le=100)]


class Upgrade(NamedTuple):
    fields: dict[str, Any]
    detail: str


class Hardware(NamedTuple):
    chip: Chip
    system: System  # with its defaults filled in


def _compute(now: Hardware, factor: float) -> Upgrade:
    chip = now.chip
    rates = {RATES[unit]: rate for unit, rate in chip.peak_flops_s.items()} | {"vector_fp32_flops": chip.vector_flops_s}
    fields, detail = _figures(rates, factor), _step(chip.peak_flops_s[chip.half_unit] / 1e12, factor, "TFLOP/s")
    # A catalogue part keeps its clock when its rates are changed. Any other needs the power that they draw.
    faster = load_chip(with_fields({"system": {"gpu": now.system.gpu}}, fields)["system"]["gpu"], Notes())[0]
    if chip.power_w and faster.limit_w_per_tflops != chip.limit_w_per_tflops:
        return Upgrade(fields | _figures({"power_w": chip.power_w}, factor), f"{detail}, with power")
    return Upgrade(fields, detail)


def _memory_bandwidth(now: Hardware, factor: float) -> Upgrade:
    gb_s = now.chip.memory_bytes_s / 1e9
    return Upgrade(_figures({"memory_gb_s": gb_s}, factor), _step(gb_s, factor, "GB/s"))


def _memory_size(now: Hardware, factor: float) -> Upgrade:
    gib = now.chip.memory_bytes / GIB
    return Upgrade(_figures({"usable_gib": gib}, factor), _step(gib, factor, "GiB"))


def _caches(now: Hardware, factor: float) -> Upgrade:
    chip = now.chip
    sizes = {"l2_mb": chip.l2_bytes / 2**20, "l1_plus_shared_kib_per_sm": chip.shared_bytes / 1024}
    rates = {"l2_gb_s": chip.l2_bytes_s / 1e9, "shared_gb_s": chip.shared_bytes_s / 1e9}
    return Upgrade(_figures(sizes | rates, factor), f"L1 and L2, {factor:g}x size and rate")


def _link_bandwidth(now: Hardware, factor: float) -> Upgrade:
    if tiers := now.system.tiers:
        return Upgrade(_tiers([_faster(tiers[0], factor), *tiers[1:]]), _step(tiers[0].gb_s_per_gpu, factor, "GB/s"))
    gb_s = now.chip.scale_up_bytes_s / 1e9
    # A link of its own would also change the chip's efficiencies from PCIe's to its architecture's.
    key = "host_link_gb_s" if now.chip.lacks_links else "scale_up_gb_s_per_direction"
    return Upgrade(_figures({key: gb_s}, factor), _step(gb_s, factor, "GB/s"))


def _latency(now: Hardware, factor: float) -> Upgrade:
    ratio = (now.system.latency_ratio or 1.0) / factor
    return Upgrade({"system.latency_ratio": ratio}, f"{1 / factor:.3g}x all network delays")


def _nic_bandwidth(now: Hardware, factor: float) -> Upgrade:
    if tiers := now.system.tiers:
        if len(tiers) == 1:
            raise InputError("system.tiers has only one tier")
        outer = [_faster(tier, factor) for tier in tiers[1:]]
        return Upgrade(_tiers([tiers[0], *outer]), _step(tiers[1].gb_s_per_gpu, factor, "GB/s"))
    gbps = now.system.scale_out_gbps_per_gpu or 0.0
    return Upgrade({"system.scale_out_gbps_per_gpu": gbps * factor}, _step(gbps, factor, "Gb/s"))


def _domain_size(now: Hardware, factor: float) -> Upgrade:
    tiers = now.system.tiers
    if tiers and len(tiers) == 1:
        raise InputError("system.tiers has only one tier")
    size = (tiers[0].gpus if tiers else now.system.nvlink_domain) or 1
    new = max(1, round(size * factor))
    fields = _tiers([structs.replace(tiers[0], gpus=new), *tiers[1:]]) if tiers else {"system.nvlink_domain": new}
    return Upgrade(fields, _step(size, new / size, "GPUs"))


def _power_limit(now: Hardware, factor: float) -> Upgrade:
    if (watts := now.chip.power_w) is None:
        raise InputError(f"none is known for {now.chip.name}; give system.gpu.power_w")
    gpu, fields = now.system.gpu, _figures({"power_w": watts}, factor)
    if isinstance(gpu, dict) and is_design(gpu) and "power_w" not in gpu:  # its clocks follow from its budget
        fields = {"system.gpu.power": f"{watts * factor:.12g} W"}
    return Upgrade(fields, _step(watts, factor, "W"))


def _figures(figures: dict[str, float], factor: float) -> dict[str, Any]:
    return {f"system.gpu.{key}": float(f"{value * factor:.12g}") for key, value in figures.items()}


def _faster(tier: TierSpec, factor: float) -> TierSpec:
    return structs.replace(tier, gb_s_per_gpu=tier.gb_s_per_gpu * factor)


def _tiers(tiers: list[TierSpec]) -> dict[str, Any]:
    return {"system.tiers": msgspec.to_builtins(tiers)}


def _step(old: float, factor: float, unit: str) -> str:
    before, after = (f"{number:,.0f}" if number >= 50 else f"{number:.3g}" for number in (old, old * factor))
    return f"{before} to {after} {unit}"


# Each gives its change, or an InputError that says why it cannot be made.
UPGRADES: dict[str, Callable[[Hardware, float], Upgrade]] = {
    "compute": _compute,
    "memory bandwidth": _memory_bandwidth,
    "memory size": _memory_size,
    "caches": _caches,
    "link bandwidth": _link_bandwidth,
    "latency": _latency,
    "NIC bandwidth": _nic_bandwidth,
    "power limit": _power_limit,
    "domain size": _domain_size,  # last, since all the others search the same layouts, which are cached
}


class HardwareChange(Result, frozen=True, kw_only=True):
    change: str
    detail: str
    speedup: float | None  # None unless the job fits both before and after
    same_plan_speedup: float | None = None  # in training, with the baseline's plan left as it is
    plan: Plan | None
    outcome: Outcome
    reason: str | None = None
    fields: dict[str, Any]  # of the job, which make the change
    result: Forecast | None = None


class WhatIf(Result, frozen=True, kw_only=True):
    changes: list[HardwareChange]  # best first
    measure: str  # the key of the results that `speedup` compares
    factor: float
    skipped: dict[str, str]  # why, for each change that cannot be made
    outcome: Outcome  # of the baseline
    reason: str | None = None
    baseline: Forecast
    seconds: float
    assumed: list[str]
    warnings: list[str]


def whatif(
    job: Job | Mapping[str, Any],
    *,
    factor: float | str | None = None,
    changes: Iterable[str] | None = None,
    workers: int | None = 1,
) -> WhatIf:
    """Improve each resource by `factor` in turn, search again what the plan leaves open, and rank the speed-ups.

    `changes` names some of the nine kinds. `workers` processes share the searches; None uses every core.
    """
    started_s, notes = time.perf_counter(), Notes()
    job = studied_job(job, notes)
    factor = notes.default("factor", checked_value(factor, _Factor | None, "factor"), USUAL_FACTOR)
    tried, skipped = _changed_jobs(job, _names(changes), factor)
    base, *found = best_of_each([job, *(changed for _, changed in tried.values())], workers)
    if base.result is None:
        raise InputError(base.reason)
    measure, ranked = measure_of(job, [base, *found]), []
    for (name, (upgrade, _)), best in zip(tried.items(), found, strict=True):
        if best.result is None:
            skipped[name] = str(best.reason)
        else:
            ranked.append(_change(name, upgrade, best, base, measure, is_larger=factor > 1))
    ranked.sort(key=lambda each: rank_of(each.speedup, each.result if each.plan else None, measure))
    _warn_if_coarse(base.answer, measure, notes)
    return WhatIf(
        changes=ranked,
        measure=measure,
        factor=factor,
        skipped=skipped,
        outcome=base.outcome,
        reason=base.reason,
        baseline=base.result,
        seconds=time.perf_counter() - started_s,
        assumed=notes.assumed + base.result.assumed,
        warnings=notes.warnings + base.result.warnings,
    )


def _warn_if_coarse(baseline: Forecast | None, measure: str, notes: Notes) -> None:
    if baseline and is_by_fleet_size(baseline.job, measure) and (replicas := baseline.job.plan.dp or 1) < FINE_REPLICAS:
        fleet = "1 replica" if replicas == 1 else f"{replicas} replicas"
        notes.warn(
            f"This load takes {fleet} and fleets change by whole ones, so speed-ups "
            "are coarse. For finer ones, raise the load, or leave it out to compare the most that a GPU can serve."
        )


def _names(changes: Iterable[str] | None) -> list[str]:
    if changes is None:
        return list(UPGRADES)
    spellings = {plain_key(name).replace(" ", "_"): name for name in UPGRADES}
    names = []
    for given in checked_value(changes if isinstance(changes, str) else list(changes), list[str], "changes"):
        if (name := spellings.get(plain_key(given).replace(" ", "_"))) is None:
            raise unknown("changes", "change", given, (spelling.replace("_", "-") for spelling in spellings))
        names.append(name)
    return list(dict.fromkeys(names))


def _changed_jobs(job: Job, names: list[str], factor: float) -> tuple[dict[str, tuple[Upgrade, Job]], dict[str, str]]:
    cluster, system = load_cluster(job.system, job.system.gpus or 1, Notes())
    now, tried, skipped = Hardware(cluster.chip, system), {}, {}
    for name in names:
        try:
            upgrade = UPGRADES[name](now, factor)
            tried[name] = upgrade, edited(job, upgrade.fields)
        except InputError as refusal:
            skipped[name] = str(refusal)
    return tried, skipped


def _change(name: str, upgrade: Upgrade, best: Best, base: Best, measure: str, *, is_larger: bool) -> HardwareChange:
    kept = _with_same_plan(base.answer, upgrade)
    # A search may stop before it reaches that plan, or prefer a simpler one that is a little slower.
    if kept and (speedup_of(best.answer, kept, measure) or 0) < 1 and (kept.is_safe or best.outcome != "fits"):
        best = judged(kept)
    if isinstance(base.answer, ServingPrediction) and (speedup_of(best.answer, base.answer, measure) or 0) < 1:
        best = _same_fleet_if_better(base.answer, upgrade, best, measure)
    if name == "domain size" and is_larger and base.answer and (speedup_of(best.answer, base.answer, measure) or 0) < 1:
        best = base._replace(reason="The larger domain would be slower, so the job keeps to a part of it.")
    if result := best.result:  # the user did not give the fields that make the change
        warnings = [text for text in result.warnings if not text.startswith(tuple(upgrade.fields))]
        best = best._replace(result=amended(result, warnings=warnings))
    return HardwareChange(
        change=name,
        detail=upgrade.detail,
        speedup=speedup_of(best.answer, base.answer, measure),
        same_plan_speedup=speedup_of(kept, base.answer, measure),
        plan=best.answer.job.plan if best.answer else None,
        outcome=best.outcome,
        reason=best.reason,
        fields=upgrade.fields,
        result=best.result,
    )


def _same_fleet_if_better(baseline: ServingPrediction, upgrade: Upgrade, best: Best, measure: str) -> Best:
    """A fleet search simulates only some settings, and may miss the baseline's."""
    with suppress(InputError):
        if keeps_margin(job := edited(baseline.job, upgrade.fields)):
            kept = judged(amended(predict_serving(job), assumed=baseline.assumed))
            return kept if kept.answer and (speedup_of(best.answer, kept.answer, measure) or 0) < 1 else best
    return best


def _with_same_plan(baseline: Forecast | None, upgrade: Upgrade) -> Prediction | None:
    if isinstance(baseline, Prediction):
        with suppress(InputError):  # its placement may not suit another domain
            result = predict_training(edited(baseline.job, upgrade.fields))
            return amended(result, assumed=baseline.assumed) if result.fits else None
    return None
