"""How far a forecast can be trusted, given what its stack has been measured on."""

import math
from collections.abc import Collection, Mapping
from typing import Any

from flopcast.bundled import bundled
from flopcast.hardware.chip import Chip
from flopcast.job.calibration import Calibration, Coverage
from flopcast.notes import Notes
from flopcast.training.workload import Workload

# These are judgements, since there is no measurement to take them from.
UNTIMED_CHIP_ERROR = 0.35
UNMEASURED_FEATURE_FACTOR = 2.0
ERROR_PER_DOUBLING = 0.02  # of the GPUs, beyond the largest measured run
FASTEST_KERNELS = 0.9  # of their forecast time, on a chip whose kernels have been timed
_TRAFFIC = ("tensor_parallel", "context_parallel", "expert_parallel", "data_parallel", "pipeline_sends")


def general_error(name: str) -> float:
    return float(bundled("software/evidence.toml")["evidence"][name])


def own_runs(calibration: Calibration | None, software: str, chip: Chip) -> Coverage | None:
    covers = calibration.covers if calibration else []
    return next((each for each in covers if (each.software, each.gpu) == (software, chip.name)), None)


def widened_for(chip: Chip, measured_on: Collection[str], error: float) -> tuple[float, list[str]]:
    """The error on this chip and, if the software was measured only on other architectures, the words to say so."""
    if chip.is_listed and chip.architecture.name in measured_on:
        return error, []
    error = math.hypot(error, general_error("other_gpu_error") if _is_timed(chip) else UNTIMED_CHIP_ERROR)
    return error, [f" on {f'{chip.architecture.name} chips' if chip.is_listed else chip.name}"]


def _is_timed(chip: Chip) -> bool:
    return chip.is_listed and chip.architecture.is_timed


def features(work: Workload, plan: Mapping[str, Any], breakdown_s: Mapping[str, float]) -> list[str]:
    """The choices of a job that bring a mechanism of their own into play."""
    used = {
        work.recipe.name: work.recipe.weight is not None,
        f"zero {plan['zero']}": plan["zero"] > 0 and plan["dp"] * plan["cp"] > 1,
        "tp": plan["tp"] > 1,
        f"{plan['cp_style']} cp": plan["cp"] > 1,
        f"{plan['schedule']} pipelines": plan["pp"] > 1,
        **dict.fromkeys(work.traits, True),
        "expert_tp": plan["expert_tp"] > 1,
        "ep_overlap": plan["ep_overlap"],
        "SUMMA": plan["tp_style"] != "1d",
        "offload": plan["offload"] != "none" or plan["offload_activations"],
        "LoRA": work.frozen_bytes is not None,
        "Muon": work.optimizer == "muon",
        "steps that are mostly traffic": 2 * sum(breakdown_s[part] for part in _TRAFFIC) > sum(breakdown_s.values()),
    }
    return [name for name, is_used in used.items() if is_used]


def step_time_range_s(
    work: Workload, used: list[str], breakdown_s: Mapping[str, float], calibration: Calibration | None, notes: Notes
) -> tuple[float, float]:
    """Four in five runs should lie inside. `used` are the plan's features."""
    stack, cluster, step_s = work.machine.stack, work.machine.cluster, sum(breakdown_s.values())
    own = own_runs(calibration, stack.name, cluster.chip)
    if own and {*used} <= {*own.features} and cluster.gpus <= 2 * own.most_gpus:
        error = own.error
        notes.assume("step_time_range_s", f"from the calibration's {own.runs} run{'s' * (own.runs > 1)}")
    else:
        error = max(own.error if own else 0.0, _error(work, used, own, notes))
    least_s = FASTEST_KERNELS * (breakdown_s["matmul"] + breakdown_s["attention"]) * _is_timed(cluster.chip)
    return max(least_s, step_s / (1 + error)), step_s * (1 + error)


def _error(work: Workload, used: list[str], own: Coverage | None, notes: Notes) -> float:
    """It widens for each thing that no run covers, with a warning. The user's own runs count too."""
    stack, chip, gpus = work.machine.stack, work.machine.cluster.chip, work.machine.cluster.gpus
    evidence, uncovered = stack.evidence, []
    error, is_measured = evidence.step_time_error or general_error("other_stack_error"), own or evidence.step_time_error
    if evidence.caveat and not own:
        notes.warn(evidence.caveat)
    if work.model.has_experts:
        error = max(error, evidence.expert_step_time_error or UNTIMED_CHIP_ERROR)
    covered = {*evidence.features, *(own.features if own else ())}
    if is_measured and (new := [each for each in used if each not in covered]):
        error *= UNMEASURED_FEATURE_FACTOR if evidence.step_time_error else 1.0
        uncovered.append(f" with {' or '.join(new)}")
    if gpus > 2 * (most_gpus := max(evidence.most_gpus, own.most_gpus if own else 0)) > 0:
        error += ERROR_PER_DOUBLING * math.log2(gpus / most_gpus)
        uncovered.append(f" on more than {most_gpus:,} GPUs")
    if not own:
        error, other_chip = widened_for(chip, evidence.architectures, error)
        uncovered += other_chip if is_measured or not _is_timed(chip) else []
    if uncovered or not is_measured:
        name = stack.name if evidence.step_time_error else f"the profile {stack.name}"
        notes.warn(f"No measured run covers {name}{', or'.join(uncovered)}, so the step time has a wider range.")
    return error


def memory_error(work: Workload) -> float:
    return work.machine.stack.evidence.memory_error or general_error("memory_error")
