"""From one step to a whole run: goodput, days, dollars, energy and carbon.

Goodput is the share of a run's time that trains, once checkpoints, failures and restarts have had theirs.
Failures come at random, at any time. The model is that of Daly 2006, without its approximations.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from msgspec import structs

from flopcast.base.errors import InputError
from flopcast.base.notes import Notes
from flopcast.base.num import DAY_S, GIB, HOUR_S, KWH_J
from flopcast.cost.energy import Activity, energy_j
from flopcast.cost.rows import Row
from flopcast.job.facility import pue_of
from flopcast.job.schema import Job, System, Train
from flopcast.lower.program import Collective
from flopcast.workloads.training.frozen import frozen_batches, frozen_passes_s
from flopcast.workloads.training.resolve import Setup
from flopcast.workloads.training.result import PredictionFields
from flopcast.workloads.training.tasks import Tasks

_LARGEST_EXPONENT = 60.0  # past it a run would never end, and floats would overflow
GPU_MTBF_HOURS = 50_000.0  # Llama 3's 16,384 H100 stopped unplanned 419 times in 54 days (Grattafiori et al. 2024)
RESTART_S = 600.0  # a judgement: to notice, replace a node, start again and load the checkpoint
NODE_STORAGE_GB_S, MOST_STORAGE_GB_S = 2.0, 2000.0  # a judgement, up to what Llama 3's file system sustained
POOR_GOODPUT, HOPELESS_GOODPUT = 0.7, 0.001
_WAY_OUT = "Check system.gpu_mtbf_hours, restart_s and storage_gb_s, and train.checkpoint_interval_s."
_FAILURE_FIELDS = (
    *("system.gpu_mtbf_hours", "system.restart_s", "system.storage_gb_s"),
    *("train.checkpoint_interval_s", "train.checkpoint_write_s"),
)


class Reliability(NamedTuple):
    mtbf_s: float  # of the whole job
    write_s: float  # training stops while a checkpoint is written
    restart_s: float

    def best_interval_s(self) -> float:
        """The root of interval / mtbf = 1 - exp(-(interval + write) / mtbf), by bisection."""
        low, high = 0.0, 1.0
        for _ in range(80):
            middle = (low + high) / 2
            is_short = middle < -math.expm1(-middle - self.write_s / self.mtbf_s)
            low, high = (middle, high) if is_short else (low, middle)
        return high * self.mtbf_s

    def shares(self, interval_s: float) -> dict[str, float]:
        """The shares of the wall time, with a checkpoint after each `interval_s` of training. They sum to 1."""
        attempts_s = self.mtbf_s * math.expm1(min(_LARGEST_EXPONENT, (interval_s + self.write_s) / self.mtbf_s))
        wall_s = attempts_s * math.exp(min(_LARGEST_EXPONENT, self.restart_s / self.mtbf_s))
        parts_s = {
            "training": interval_s,
            "checkpoints": self.write_s,
            "lost_work": max(0.0, attempts_s - interval_s - self.write_s),
            "restarts": wall_s - attempts_s,
        }
        return {part: time_s / sum(parts_s.values()) for part, time_s in parts_s.items()}


def whole_run(
    setup: Setup, tasks: Tasks, breakdown_s: Mapping[str, float], notes: Notes
) -> tuple[Job, PredictionFields]:
    """The job with the defaults of a whole run filled in, and the run's figures."""
    job, work, step_s = setup.job, setup.work, sum(breakdown_s.values())
    if (tokens := _run_tokens(setup, notes)) is None:
        return job, {}
    run_steps = tokens / work.step_tokens
    training_s = run_steps * step_s + _precomputing_s(setup, tasks, tokens, notes)
    train = structs.replace(setup.train, failures=notes.default("train.failures", setup.train.failures, True))
    system = structs.replace(job.system, pue=pue_of(job.system, notes))
    shares = {"training": 1.0}
    failures: PredictionFields = {}
    if train.failures:
        system, shares, failures = _with_failures(setup, system, train, step_s, training_s, notes)
    elif given := _given(job, _FAILURE_FIELDS):
        raise InputError(f"{given}: has no use while train.failures is false; leave one of them out.")

    job = structs.replace(job, system=system, train=train)
    if shares["training"] + shares.get("checkpoints", 0.0) < HOPELESS_GOODPUT:
        notes.warn(f"The run never finishes, so it has no days: failures undo nearly all of its work. {_WAY_OUT}")
        return job, {"goodput": shares["training"]}
    if shares["training"] < POOR_GOODPUT and training_s > HOUR_S:
        notes.warn(f"Only {shares['training']:.0%} of the run's time trains. {_WAY_OUT}")
    wall_s = training_s / shares["training"]
    gpu_hours, price = wall_s / HOUR_S * work.machine.cluster.gpus, system.usd_per_gpu_hour
    steps = wall_s * (shares["training"] + shares.get("lost_work", 0.0)) / step_s
    activity = Activity(*(steps * time_s for time_s in step_activity(tasks, breakdown_s["optimizer"])))
    return job, {
        **failures,
        "steps": math.ceil(round(run_steps, 6)),
        "tokens": round(tokens),
        "hours": wall_s / HOUR_S,
        "days": wall_s / DAY_S,
        "goodput": shares["training"],
        "run_breakdown_days": {part: share * wall_s / DAY_S for part, share in shares.items()},
        "gpu_hours": gpu_hours,
        "cost_usd": None if price is None else gpu_hours * price,
        **_energy_figures(setup, system, wall_s, activity, notes),
    }


def _run_tokens(setup: Setup, notes: Notes) -> float | None:
    """Without padding."""
    train, step_tokens, epoch_tokens = setup.train, setup.work.step_tokens, setup.dataset.epoch_tokens
    if train.tokens and train.tokens < step_tokens:
        too_few = f"train.tokens {train.tokens:,} is less than the {step_tokens:,.0f} of one step"
        notes.warn(f"{too_few}. Billions are written 15B.")
    if train.tokens or train.steps:
        return train.tokens or (train.steps or 0) * step_tokens
    return epoch_tokens and epoch_tokens * (train.epochs or 1)


def _precomputing_s(setup: Setup, tasks: Tasks, run_tokens: float, notes: Notes) -> float:
    """The reference model's one pass over the whole dataset."""
    if not any(model.is_precomputed for model in setup.work.frozen):
        return 0.0
    steps = (setup.dataset.epoch_tokens or run_tokens) / setup.work.step_tokens
    time_s = steps * frozen_passes_s(tasks.batch, precomputed=True).item()
    notes.assume("precomputing the reference", f"{time_s / HOUR_S:.3g} hours of the run", "in the same micro-batches")
    return float(time_s)


def _given(job: Job, fields: tuple[str, ...]) -> str | None:
    paths = (field.split(".") for field in fields)
    return next((f"{section}.{key}" for section, key in paths if getattr(getattr(job, section), key) is not None), None)


def _with_failures(
    setup: Setup, system: System, train: Train, step_s: float, training_s: float, notes: Notes
) -> tuple[System, dict[str, float], PredictionFields]:
    work, gpus = setup.work, setup.work.machine.cluster.gpus
    mtbf_hours = notes.default("system.gpu_mtbf_hours", system.gpu_mtbf_hours, GPU_MTBF_HOURS, "as in Llama 3's run")
    restart_s = notes.default("system.restart_s", system.restart_s, RESTART_S)
    system = structs.replace(system, gpu_mtbf_hours=mtbf_hours, restart_s=restart_s)
    # Frozen weights never change, and gradients are not kept.
    size_bytes = work.parameters["trained"] * (sum(work.state_bytes.values()) - work.gradient_bytes)
    if (write_s := train.checkpoint_write_s) is None:
        usual_gb_s = min(MOST_STORAGE_GB_S, NODE_STORAGE_GB_S * math.ceil(gpus / (system.gpus_per_node or 1)))
        rate_gb_s = system.storage_gb_s or usual_gb_s
        if system.storage_gb_s is None:
            notes.assume("system.storage_gb_s", f"{NODE_STORAGE_GB_S:g} a node, up to {MOST_STORAGE_GB_S:g} in all")
        system, write_s = structs.replace(system, storage_gb_s=rate_gb_s), size_bytes / rate_gb_s / 1e9

    reliability = Reliability(mtbf_hours * HOUR_S / gpus, write_s, restart_s)
    if train.checkpoint_interval_s is None:
        notes.assume("checkpoint interval", "the best")
    steps = max(1, round((train.checkpoint_interval_s or reliability.best_interval_s()) / step_s))
    interval_s = min(steps * step_s, training_s)
    shares = reliability.shares(interval_s)
    figures: PredictionFields = {
        "mtbf_hours": reliability.mtbf_s / HOUR_S,
        "failures": training_s / shares["training"] / reliability.mtbf_s,
        "checkpoint_gib": size_bytes / GIB,
        "checkpoint_write_s": write_s,
        "checkpoint_interval_s": interval_s,
    }
    return system, shares, figures


def _energy_figures(setup: Setup, system: System, wall_s: float, activity: Activity, notes: Notes) -> PredictionFields:
    cluster = setup.work.machine.cluster
    if (causes_j := energy_j(cluster.chip, wall_s, activity)) is None:
        notes.warn(f"No power figure is known for {cluster.chip.name}, so no energy: give system.gpu.power_w.")
        return {}
    causes_kwh = {cause: joules * cluster.gpus / KWH_J for cause, joules in causes_j.items()}
    causes_kwh["facility"] = sum(causes_kwh.values()) * ((system.pue or 1.0) - 1)
    energy_kwh, intensity = sum(causes_kwh.values()), system.carbon_g_per_kwh
    return {
        "energy_kwh": energy_kwh,
        "energy_breakdown_kwh": causes_kwh,
        "gpu_power_w": sum(causes_j.values()) / wall_s,
        "carbon_kg": None if intensity is None else energy_kwh * intensity / 1000,
    }


def step_activity(tasks: Tasks, optimizer_s: float) -> Activity:
    batch, dp_s = tasks.batch, tasks.dp_s
    blocks, pipeline, micro_batches = batch.blocks, batch.pipeline, batch.micro_batches
    counts = pipeline.rank_blocks.sum(axis=0) / pipeline.pp
    recomputed = batch.recomputed_share(np.arange(pipeline.pp))[:, 0] @ pipeline.rank_blocks / pipeline.pp
    runs: list[tuple[Row, float]] = []
    encoders = ((block, repeats * counts[0], repeats * recomputed[0]) for _, block, repeats in batch.table.encoders)
    for block, passes, recomputed_passes in (*zip(batch.table.priced, counts, recomputed, strict=True), *encoders):
        runs += [(row, passes) for row in block.forward.rows + block.backward.rows]
        runs += [(row, recomputed_passes) for rerun in block.recompute.values() for row in rerun.rows]
    for model, own in frozen_batches(batch):
        for block, passes in zip(own.table.priced, own.pipeline.rank_blocks[0], strict=True):
            runs += [(row, model.passes_in_step * passes) for row in block.forward.rows]
    links_s = blocks.forward_intra_node_s + blocks.forward_inter_node_s
    links_s = links_s + blocks.backward_intra_node_s + blocks.backward_inter_node_s
    links_s = micro_batches * (links_s + dp_s["each forward"] + dp_s["each backward"])
    links_s = counts @ (links_s + dp_s["step start"] + dp_s["step end"])
    multiplying_s = micro_batches * sum(count * row.multiplying_s for row, count in runs)
    hbm_s = micro_batches * sum(count * row.hbm_s for row, count in runs)
    running_s = micro_batches * sum(count * row.time_s for row, count in runs if not isinstance(row.step, Collective))
    return Activity(running_s.item() + optimizer_s, multiplying_s.item(), hbm_s.item() + optimizer_s, links_s.item())
