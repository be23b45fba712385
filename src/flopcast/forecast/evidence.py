"""How far a forecast can be trusted, given what its stack has been measured on."""

import math
from collections.abc import Mapping
from typing import Any

from flopcast.bundled import bundled
from flopcast.job.calibration import Calibration
from flopcast.notes import Notes
from flopcast.training.workload import Workload

# These are judgements, since there is no measurement to take them from.
UNTIMED_CHIP_ERROR = 0.35
UNMEASURED_FEATURE_FACTOR = 2.0
ERROR_PER_DOUBLING = 0.02  # of the GPUs, beyond the largest measured run


def general_error(name: str) -> float:
    return float(bundled("software/evidence.toml")["evidence"][name])


def features(work: Workload, plan: Mapping[str, Any]) -> list[str]:
    """The choices of a job that bring a mechanism of their own into play."""
    used = {
        work.recipe.name: work.recipe.weight is not None,
        f"zero {plan['zero']}": plan["zero"] > 0 and plan["dp"] * plan["cp"] > 1,
        "tp": plan["tp"] > 1,
        f"{plan['cp_style']} cp": plan["cp"] > 1,
        f"{plan['schedule']} pipelines": plan["pp"] > 1,
        **dict.fromkeys(work.model.traits(), True),
        "expert_tp": plan["expert_tp"] > 1,
        "ep_overlap": plan["ep_overlap"],
        "SUMMA": plan["tp_style"] != "1d",
        "offload": plan["offload"] != "none" or plan["offload_activations"],
        "LoRA": work.frozen_bytes is not None,
        "Muon": work.optimizer == "muon",
    }
    return [name for name, is_used in used.items() if is_used]


def step_time_error(work: Workload, plan: Mapping[str, Any], calibration: Calibration | None, notes: Notes) -> float:
    """Four in five runs should lie within this share. It widens for each thing that no run covers, with a warning."""
    stack, gpus = work.machine.stack, work.machine.cluster.gpus
    chip, evidence = work.machine.cluster.chip, stack.evidence
    covered, most_gpus, uncovered = {*evidence.features}, evidence.most_gpus, []
    error = evidence.step_time_error or general_error("other_stack_error")
    covers = calibration.covers if calibration else []
    if own := next((each for each in covers if (each.software, each.gpu) == (stack.name, chip.name)), None):
        error, covered, most_gpus = own.error, covered | {*own.features}, max(most_gpus, own.most_gpus)
        notes.assume("step_time_range_s", f"from the calibration's {own.runs} run{'s' * (own.runs > 1)}")
    elif evidence.caveat:
        notes.warn(evidence.caveat)
    if work.model.has_experts and not (own and "experts" in own.features):
        error = max(error, evidence.expert_step_time_error or UNTIMED_CHIP_ERROR)
    if own or evidence.step_time_error:
        if new := [each for each in features(work, plan) if each not in covered]:
            error *= UNMEASURED_FEATURE_FACTOR
            uncovered.append(f" with {' or '.join(new)}")
        if gpus > 2 * most_gpus > 0:
            error += ERROR_PER_DOUBLING * math.log2(gpus / most_gpus)
            uncovered.append(f" on more than {most_gpus:,} GPUs")
    if not own and not (chip.is_listed and chip.architecture.name in evidence.architectures):
        is_timed = chip.is_listed and chip.architecture.is_timed
        error = math.hypot(error, general_error("other_gpu_error") if is_timed else UNTIMED_CHIP_ERROR)
        if evidence.step_time_error or not is_timed:
            uncovered.append(f" on {f'{chip.architecture.name} chips' if chip.is_listed else chip.name}")
    if uncovered or not (own or evidence.step_time_error):
        notes.warn(f"No measured run covers {stack.name}{', or'.join(uncovered)}, so the step time has a wider range.")
    return error


def memory_error(work: Workload) -> float:
    return work.machine.stack.evidence.memory_error or general_error("memory_error")
