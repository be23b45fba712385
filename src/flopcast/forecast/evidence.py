"""How far a step time can be trusted, given what its stack has been measured on."""

from collections.abc import Mapping
from typing import Any

from flopcast.notes import Notes
from flopcast.training.workload import Workload

# Both are judgements, since there is no measurement to take them from.
UNMEASURED_CHIP_ERROR = 0.3
UNMEASURED_FEATURE_FACTOR = 2.0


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


def step_time_error(work: Workload, plan: Mapping[str, Any], notes: Notes) -> float:
    stack, chip = work.machine.stack, work.machine.cluster.chip
    evidence = stack.evidence
    if evidence.caveat:
        notes.warn(evidence.caveat)
    error, uncovered = evidence.step_time_error, ""
    if work.model.has_experts:
        error = max(error, evidence.expert_step_time_error or UNMEASURED_CHIP_ERROR)
    if new := [each for each in features(work, plan) if each not in evidence.features]:
        error, uncovered = UNMEASURED_FEATURE_FACTOR * error, f" with {' or '.join(new)}"
    if not chip.is_listed or chip.architecture.name not in evidence.architectures:
        error = max(UNMEASURED_CHIP_ERROR, error)
        uncovered = f" on {f'{chip.architecture.name} chips' if chip.is_listed else chip.name}"
    if uncovered:
        notes.warn(f"No measured run covers {stack.name}{uncovered}, so the step time has a wider range.")
    return error
