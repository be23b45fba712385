"""The fewest GPUs for a job, its largest batch, its longest sequence, and strong scaling (one batch on more GPUs)."""

import math
import time
from bisect import bisect_left
from collections.abc import Iterable, Mapping
from typing import Annotated, Any

from msgspec import Meta, structs

from flopcast.base.errors import InputError
from flopcast.base.notes import Notes
from flopcast.base.num import divisors
from flopcast.hardware.catalogue import load_chip
from flopcast.job.edit import edited
from flopcast.job.schema import Degree, Job, Train
from flopcast.job.validate import checked_value
from flopcast.precision.recipe import load_recipe
from flopcast.results.circumstances import has_run_length
from flopcast.results.result import Result
from flopcast.workloads.training.result import Prediction
from flopcast.workloads.training.search.best import fastest_plan, gpus_of
from flopcast.workloads.training.search.changes import fields_of, more_gpus
from flopcast.workloads.training.search.fixes import Fix, fix_of
from flopcast.workloads.training.search.nearby import MUCH_BETTER, advice, nearby_batch
from flopcast.workloads.training.search.variants import (
    RUNGS_PER_DOUBLING,
    Attempt,
    Outcome,
    Variants,
    fixed_gpus,
    gpu_counts,
    rungs,
    training_job,
)

USUAL_MAX_GPUS = 65_536
NEARBY_COUNTS = 4
_FIELD = "system.gpus"
_Days = Annotated[float, Meta(ge=1e-6, le=1e6)]
LEAST_SEQ_LEN, MOST_SEQ_LEN = 128, 2**26
_BATCH, _LENGTH = "train.global_batch", "train.seq_len"
_DATASET = ("lengths", "examples", "epochs", "packing", "padding", "pad_to_multiple_of", "group_by_length")
MAX_COUNTS = 100


class SizeTrial(Result, frozen=True, kw_only=True):
    """One value that was searched."""

    value: int
    outcome: Outcome
    step_time_s: float | None = None  # of its best plan, if one fits
    days: float | None = None
    reason: str | None = None  # why there is no layout


class Sizing(Result, frozen=True, kw_only=True):
    field: str  # of the job
    value: int | None  # None when no value tried will do
    best: Prediction | None = None  # the fastest plan at that value
    closest: Prediction | None = None  # without one: the fastest plan that keeps its margin, or else the leanest
    nearby: list[Fix] | None = None  # a nearby batch that needs far fewer GPUs, or much less GPU time
    deadline_days: float | None = None
    tried: list[SizeTrial]
    seconds: float
    assumed: list[str]
    warnings: list[str]


def sizing_of(
    field: str,
    value: int | None,
    attempts: dict[int, Attempt],
    notes: Notes,
    started_s: float,
    deadline_days: float | None = None,
) -> Sizing:
    best = None if value is None else attempts[value].best
    closest = None if best else _closest(attempts.values())
    shown = best or closest
    return Sizing(
        field=field,
        value=value,
        best=best,
        closest=closest,
        deadline_days=deadline_days,
        tried=[_trial(attempt, attempts[attempt], deadline_days) for attempt in sorted(attempts)],
        seconds=time.perf_counter() - started_s,
        assumed=notes.assumed,
        warnings=notes.warnings + (shown.warnings if shown else []),
    )


def is_late(result: Prediction, deadline_days: float | None) -> bool:
    return deadline_days is not None and (result.days is None or result.days > deadline_days)


def _trial(value: int, attempt: Attempt, deadline_days: float | None) -> SizeTrial:
    if (best := attempt.best) is None:
        return SizeTrial(value=value, outcome=attempt.outcome, reason=attempt.refusal)
    outcome: Outcome = "too slow" if is_late(best, deadline_days) else "fits"
    return SizeTrial(value=value, outcome=outcome, step_time_s=best.step_time_s, days=best.days)


def _closest(attempts: Iterable[Attempt]) -> Prediction | None:
    results = (result for attempt in attempts if (result := attempt.best or attempt.closest))
    return min(results, key=lambda r: (0, r.step_time_s) if r.is_safe else (1, not r.fits, -r.free_gib), default=None)


def fewest_gpus(
    job: Job | Mapping[str, Any], *, deadline_days: float | str | None = None, max_gpus: int | str | None = None
) -> Sizing:
    """The fewest GPUs on which a plan keeps its memory margin and, given a deadline, finishes the run in time.

    Counts are tried in rising order: 1, 2, 4, then whole nodes, at most an eighth apart beyond 16 of them.
    If none will do, `value` is None and `closest` has the best that was reached.
    """
    started_s, notes, job = time.perf_counter(), Notes(), training_job(job)
    deadline = checked_value(deadline_days, _Days | None, "deadline_days")
    most = notes.default("max_gpus", checked_value(max_gpus, Degree | None, "max_gpus"), USUAL_MAX_GPUS)
    if deadline is not None and job.train and not has_run_length(job.train):
        raise InputError("train.tokens: missing; a deadline needs the tokens of the whole run (--tokens 15T).")
    if job.system.gpus is not None:
        notes.warn(f"{_FIELD} is ignored, since it is what is asked for; max_gpus (--max-gpus) sets a limit.")
    variants = Variants(job, fastest_plan)
    counts, least_gpu_days = _counts(variants, most, notes), _least_gpu_days(variants.unsplit)
    in_time = [gpus for gpus in counts if deadline is None or least_gpu_days / gpus <= deadline]
    if len(in_time) < len(counts):
        needed = f"{math.ceil(least_gpu_days / deadline):,}"
        notes.assume("too few for the deadline", f"under {needed} GPUs", "even at their peak rate")

    attempts: dict[int, Attempt] = {}
    for gpus in in_time:
        attempts[gpus] = variants.attempt({_FIELD: gpus})
        if (best := attempts[gpus].best) and not is_late(best, deadline):
            nearby = _with_nearby_batch(variants, best, list(attempts), deadline)
            notes.warnings += [advice(fix, best) for fix in nearby]
            sizing = sizing_of(_FIELD, gpus, attempts, notes, started_s, deadline)
            return structs.replace(sizing, nearby=nearby or None)
    # A count that cannot meet the deadline may still come nearest to it.
    for gpus in sorted(set(counts) - set(in_time), reverse=True):
        if any(attempt.best and not is_late(attempt.best, least_gpu_days / gpus) for attempt in attempts.values()):
            break
        attempts[gpus] = variants.attempt({_FIELD: gpus})
    variants.require_a_layout(f"None of {counts[0]:,} to {counts[-1]:,} GPUs will do. On {next(iter(attempts)):,}: ")
    return sizing_of(_FIELD, None, attempts, notes, started_s, deadline)


def _with_nearby_batch(variants: Variants, best: Prediction, tried: list[int], deadline: float | None) -> list[Fix]:
    """The least of the last counts tried that, with the batch that suits it, saves many GPUs or much GPU time."""
    found = []
    for gpus in tried[-NEARBY_COUNTS:] if variants.job.plan.dp is None else ():
        if batch := nearby_batch(variants.job, gpus):
            changes = [batch, more_gpus(variants.job.plan, gpus)]
            if (result := variants.attempt(fields_of(changes)).best) and not is_late(result, deadline):
                found.append(fix_of(changes, result, best))
    most_gpus = (1 - MUCH_BETTER) * tried[-1]
    better = [fix for fix in found if fix.relative_cost < 1 - MUCH_BETTER or (fix.job.system.gpus or 1) <= most_gpus]
    return sorted(better, key=lambda fix: fix.job.system.gpus or 1)[:1]


def _counts(variants: Variants, most: int, notes: Notes) -> list[int]:
    plan, per_node = variants.job.plan, variants.unsplit.job.system.gpus_per_node or 1
    if not (counts := gpu_counts(plan, per_node, most)):
        problem = f"{most} is under the {fixed_gpus(plan)} GPUs that the plan's degrees need"
        raise InputError(f"max_gpus: {problem}; raise it, or fix fewer degrees.")
    spacing = f"{RUNGS_PER_DOUBLING} counts to each doubling"
    notes.assume("counts tried", f"doublings inside a node, then whole nodes of {per_node}", f"at most {spacing}")
    if (least := variants.least_gpus({})) > counts[0]:
        notes.assume("too few to hold the model's state", f"under {least:,} GPUs")
    # If all are too few, searching some still shows by how much. An odd count may have no layout at all.
    return [gpus for gpus in counts if gpus >= least] or sorted({*gpu_counts(plan, per_node, most, 1), counts[-1]})


def _least_gpu_days(unsplit: Prediction) -> float:
    """The whole run at the peak rate of its number format."""
    train, peaks_flops_s = unsplit.job.train, load_chip(unsplit.job.system.gpu, Notes())[0].peak_flops_s
    assert train and train.precision
    peak_flops_s = max(unsplit.mfu_peak_flops, peaks_flops_s.get(load_recipe(train.precision).unit, 0))
    return (unsplit.run_breakdown_days or {}).get("training", 0) * unsplit.mfu * unsplit.mfu_peak_flops / peak_flops_s


def largest_batch(job: Job | Mapping[str, Any]) -> Sizing:
    """The most sequences that a step can take without gradient accumulation: dp x micro_batch.

    With accumulation, memory sets no limit. A batch or micro-batch that the job gives is replaced.
    """
    started_s, notes = time.perf_counter(), Notes()
    job = training_job(job, {_BATCH: 1, "plan.micro_batch": None})
    gpus, variants = gpus_of(job, notes), Variants(job, fastest_plan)
    notes.assume(_BATCH, "dp x micro_batch, without gradient accumulation", "in place of any batch that is given")
    attempts: dict[int, Attempt] = {}

    def fits(dp: int, micro_batch: int) -> bool:
        batch = dp * micro_batch
        new = variants.attempt({"system.gpus": gpus, _BATCH: batch, "plan.dp": dp, "plan.micro_batch": micro_batch})
        attempts[batch] = min(attempts.get(batch, new), new, key=_rank)
        return new.best is not None

    largest = 0
    for dp in [job.plan.dp] if job.plan.dp else reversed(divisors(gpus)):
        low = max(1, -(-largest // dp))  # a tie may be faster
        if fits(dp, low):
            # At one dp, memory only grows with the micro-batch: double it, then bisect.
            step = 1
            while fits(dp, low + step):
                low, step = low + step, 2 * step
            largest = dp * (low + bisect_left(range(low + 1, low + step), True, key=lambda size: not fits(dp, size)))
    variants.require_a_layout()
    # A smaller batch that failed did so at one dp only, which is no verdict on it.
    attempts = {batch: attempt for batch, attempt in attempts.items() if attempt.best or batch > largest}
    return sizing_of(_BATCH, largest or None, attempts, notes, started_s)


def _rank(attempt: Attempt) -> tuple[int, float]:
    if attempt.best:
        return 0, attempt.best.step_time_s
    return (1, attempt.closest.peak_reserved_gib) if attempt.closest else (2, 0)


def longest_sequence(job: Job | Mapping[str, Any]) -> Sizing:
    """The longest sequence that fits, to within an eighth. A `seq_len` that the job gives is replaced.

    The batch stays as the job gives it, so with `batch_tokens` only lengths that divide it are tried.
    """
    started_s, notes = time.perf_counter(), Notes()
    job = training_job(job, {_LENGTH: 1})
    gpus, train = gpus_of(job, notes), job.train
    assert train
    if train.lengths:  # the longest example would decide the memory, whatever seq_len is
        notes.assume("the dataset", "left out", "every sequence has the whole length")
        job = edited(job, {f"train.{name}": None for name in _DATASET})
    if train.global_batch is None and train.batch_tokens is None:
        notes.assume(_BATCH, gpus, "a sequence for each GPU, which allows every dp")
        job = edited(job, {_BATCH: gpus})
    lengths = _lengths(train, notes)
    variants = Variants(edited(job, {_LENGTH: lengths[-1]}), fastest_plan)
    attempts: dict[int, Attempt] = {}

    def attempt(seq_len: int) -> Attempt:
        attempts[seq_len] = variants.attempt({_LENGTH: seq_len})
        return attempts[seq_len]

    edge = bisect_left(lengths, True, key=lambda seq_len: attempt(seq_len).closest is not None)
    longest = next((length for length in reversed(lengths[:edge]) if attempt(length).best), None)
    # A longer one may divide by a larger cp, so the search ends only after a whole doubling without a fit.
    for seq_len in lengths[edge:]:
        if longest and seq_len <= 2 * longest and attempt(seq_len).best:
            longest = seq_len
    variants.require_a_layout()
    if longest == lengths[-1]:
        notes.warn(f"Memory is not the limit: {longest:,} is the longest sequence that this batch lets flopcast try.")
    return sizing_of(_LENGTH, longest, attempts, notes, started_s)


def _lengths(train: Train, notes: Notes) -> list[int]:
    replaced = "in place of any that is given"
    if (tokens := train.batch_tokens) is None:
        notes.assume(_LENGTH, f"multiples of {LEAST_SEQ_LEN}, at most {RUNGS_PER_DOUBLING} to each doubling", replaced)
        return rungs(LEAST_SEQ_LEN, MOST_SEQ_LEN)
    notes.assume(_LENGTH, "the divisors of batch_tokens", f"{replaced}; a global_batch allows finer steps")
    return [length for length in divisors(tokens) if min(LEAST_SEQ_LEN, tokens) <= length <= MOST_SEQ_LEN] or [1]


class ScalingPoint(Result, frozen=True, kw_only=True):
    gpus: int
    outcome: Outcome
    speedup: float | None = None  # over the fewest GPUs that fit
    efficiency: float | None = None  # the speed-up over the growth in GPUs
    reason: str | None = None  # why there is no layout
    best: Prediction | None = None


class Scaling(Result, frozen=True, kw_only=True):
    points: list[ScalingPoint]
    seconds: float
    assumed: list[str]
    warnings: list[str]


def strong_scaling(job: Job | Mapping[str, Any], counts: Iterable[int] | None = None) -> Scaling:
    """The best plan for the same batch on each count of GPUs, with its efficiency against the fewest that fit.

    By default the counts double, from the fewest that keep the memory margin up to `system.gpus`.
    """
    started_s, notes, job = time.perf_counter(), Notes(), training_job(job)
    variants = Variants(job, fastest_plan)
    chosen = _usual_counts(variants, notes) if counts is None else _checked_counts(counts)
    if counts is not None and job.system.gpus not in (None, *chosen):
        notes.warn(f"system.gpus {job.system.gpus} is ignored, since counts are given.")
    attempts = {gpus: variants.attempt({"system.gpus": gpus}) for gpus in chosen}
    variants.require_a_layout()
    if counts is None and (safe := [gpus for gpus, attempt in attempts.items() if attempt.best]):
        attempts = {gpus: attempt for gpus, attempt in attempts.items() if gpus >= safe[0]}
    base = next((attempt.fitting for attempt in attempts.values() if attempt.fitting), None)
    return Scaling(
        points=[_point(gpus, attempt, base) for gpus, attempt in attempts.items()],
        seconds=time.perf_counter() - started_s,
        assumed=notes.assumed,
        warnings=notes.warnings,
    )


def _checked_counts(counts: object) -> list[int]:
    listed = list(counts) if isinstance(counts, Iterable) and not isinstance(counts, str) else counts
    chosen = sorted(set(checked_value(listed, list[Degree], "counts")))
    if not 1 <= len(chosen) <= MAX_COUNTS:
        raise InputError(f"counts: {len(chosen)} were given; give 1 to {MAX_COUNTS} numbers of GPUs.")
    return chosen


def _usual_counts(variants: Variants, notes: Notes) -> list[int]:
    if (most := variants.job.system.gpus) is None:
        way_out = "give the most GPUs to scale to (--gpus 1024), or each count (--counts 64,96,128)"
        raise InputError(f"system.gpus: missing; {way_out}.")
    per_node, least = variants.unsplit.job.system.gpus_per_node or 1, variants.least_gpus({})
    why = f"under {least:,} GPUs cannot hold the model's state" if least > 1 else ""
    notes.assume("counts", f"doublings up to {most:,}", why)
    return [gpus for gpus in gpu_counts(variants.job.plan, per_node, most - 1, 1) if gpus >= least] + [most]


def _point(gpus: int, attempt: Attempt, base: Prediction | None) -> ScalingPoint:
    if (best := attempt.fitting) is None or base is None:
        return ScalingPoint(gpus=gpus, outcome=attempt.outcome, reason=attempt.refusal)
    speedup = base.step_time_s / best.step_time_s
    efficiency = speedup * (base.job.system.gpus or 1) / gpus
    return ScalingPoint(gpus=gpus, outcome=attempt.outcome, speedup=speedup, efficiency=efficiency, best=best)
