"""How far a training forecast can be trusted, given what its stack has been measured on."""

import math
from collections.abc import Collection, Mapping

from msgspec import structs

from flopcast.base.bundled import bundled, lineage
from flopcast.base.notes import Notes
from flopcast.base.num import Array
from flopcast.job.calibration import Calibration
from flopcast.job.schema import Job
from flopcast.results.evidence import (
    OTHER_GPU_ERROR,
    MeasuredRuns,
    general_error,
    is_timed,
    note_thin_constants,
    own_runs,
)
from flopcast.software.stacks import load_stack
from flopcast.workloads.training.plans import CHOICES, Plans
from flopcast.workloads.training.result import PredictionFields
from flopcast.workloads.training.workload import Workload

FASTEST_KERNELS = 0.9  # of their forecast time, on a chip whose kernels have been timed; a judgement
FEATURE_FACTOR = 1.5  # on the error, for a feature that no run of the stack used; a judgement
HOST_ERROR = 0.5  # of the time that the GPU waits for the host, since CPUs differ; a judgement
NEW_MOE_ERROR = 0.3  # for an MoE on a stack whose measured runs are all dense; a judgement
UNEVEN = "examples of uneven length"
# Any dataset has the first, and the others run the measured kernels under another loss.
_ROUTINE = (UNEVEN, "dpo", "kto", "reward", "a head that does not decode")
_COMMUNICATION = ("tensor_parallel", "context_parallel", "expert_parallel", "data_parallel", "pipeline_sends")


def plan_features(plans: Plans) -> dict[str, Array]:
    """For each mechanism that a plan can bring into play, the plans that do."""
    return {
        **{f"zero {stage}": (plans.zero == stage) & (plans.dp * plans.cp > 1) for stage in (1, 2, 3)},
        "tp": plans.tp > 1,
        **{f"{style} cp": plans.uses("cp_style", style) & (plans.cp > 1) for style in CHOICES["cp_style"]},
        **{f"{name} pipelines": plans.uses("schedule", name) & (plans.pp > 1) for name in CHOICES["schedule"]},
        "expert_tp": plans.expert_tp > 1,
        "ep_overlap": plans.uses("ep_overlap", True),
        "SUMMA": ~plans.uses("tp_style", "1d"),
        "offload": ~plans.uses("offload", "none") | plans.uses("offload_activations", True),
    }


def features(work: Workload, plan: Plans, breakdown_s: Mapping[str, float]) -> list[str]:
    """The choices of a job that bring a mechanism of their own into play."""
    communication_s = sum(breakdown_s[part] for part in _COMMUNICATION)
    used = {
        work.recipe.name: work.recipe.weight is not None,
        **plan_features(plan.scalars()),
        **dict.fromkeys(work.model.traits, True),
        "LoRA": work.frozen_bytes is not None,
        UNEVEN: work.batching is not None,
        str(work.train.objective): work.train.objective not in (None, "causal"),
        "whole CUDA graphs of an MoE": work.model.has_experts and work.train.cuda_graphs is True,
        "all-gather dispatch": work.train.moe_dispatch == "all-gather" and plan.ep[0] > 1,
        "checkpoint_keeps": bool(work.train.checkpoint_keeps),
        "Muon": work.optimizer == "muon",
        "8-bit frozen weights": bool(work.trainer) and work.train.frozen_dtype in ("int8", "fp8"),
        "torch.compile": bool(work.trainer) and work.compiled,
        "steps that are mostly traffic": 2 * communication_s
        > sum(breakdown_s.values()),  # calibrations store this name
    }
    return [name for name, is_used in used.items() if is_used]


def measured_features(job: Job, work: Workload, calibration: Calibration | None) -> set[str]:
    """The features that a measured run of the stack has used. A changed profile still runs the code of its base."""
    stack, base = work.machine.stack, job.software.get("base") if isinstance(job.software, dict) else None
    own = own_runs(calibration, stack.name, work.machine.cluster.chip)
    published = stack.evidence.features or (load_stack(base).evidence.features if base else ())
    return _with_lower_stages({*published, *(own.features if own else ())})


def _with_lower_stages(measured: Collection[str]) -> set[str]:
    """A measured ZeRO stage has run the collectives of the stages below it."""
    highest = max((stage for stage in (1, 2, 3) if f"zero {stage}" in measured), default=0)
    return {*measured, *(f"zero {stage}" for stage in range(1, highest))}


def tags_of(work: Workload, plan: Plans, used: list[str]) -> set[str]:
    """All that decides which fitted constants move a job: its software, hardware, kernels, features and choices."""
    cluster, library = work.machine.cluster, work.machine.runtime.library
    architectures, fabrics = bundled("hardware/architectures.toml"), bundled("hardware/fabrics.toml")
    choices = structs.asdict(work.train) | plan.row(0) | {"the model's type": work.model_type}
    choices["architecture"] = cluster.chip.architecture.name
    return {work.machine.stack.name, library.name, library.attention, "half", *used}.union(
        lineage(architectures, cluster.chip.architecture.name),
        lineage(architectures["generic"]["gemm"], work.recipe.gemm),
        *(lineage(fabrics, tier.fabric.name) for tier in cluster.tiers[: None if cluster.gpus > cluster.domain else 1]),
        (f"{field}={value}" for field, value in choices.items() if isinstance(value, str | bool)),
    )


def added_error(work: Workload) -> float:
    """What a feature that no run used adds to the error of the step time."""
    return _usual_error(work) * (FEATURE_FACTOR - 1)


def _usual_error(work: Workload) -> float:
    evidence = work.machine.stack.evidence
    error = max(general_error("step_time_error"), evidence.step_time_error)
    if not work.model.has_experts:
        return error
    return max(error, evidence.expert_step_time_error or (0.0 if "experts" in evidence.features else NEW_MOE_ERROR))


def evidence_figures(
    work: Workload, plan: Plans, breakdown_s: Mapping[str, float], calibration: Calibration | None, notes: Notes
) -> PredictionFields:
    used = features(work, plan, breakdown_s)
    note_thin_constants("training", tags_of(work, plan, used), notes)
    is_calibrated = own_runs(calibration, work.machine.stack.name, work.machine.cluster.chip)
    slowdown = 0.0 if is_calibrated else general_error("typical_slowdown")
    return {
        "typical_step_time_s": sum(breakdown_s.values()) * (1 + slowdown),
        "step_time_range_s": step_time_range_s(work, used, breakdown_s, calibration, notes),
    }


def step_time_range_s(
    work: Workload, used: list[str], breakdown_s: Mapping[str, float], calibration: Calibration | None, notes: Notes
) -> tuple[float, float]:
    """The range that four in five runs should lie inside. `used` are the plan's features."""
    stack, cluster, step_s = work.machine.stack, work.machine.cluster, sum(breakdown_s.values())
    own, evidence = own_runs(calibration, stack.name, cluster.chip), stack.evidence
    is_fitted = bool(evidence.architectures or evidence.step_time_error)
    measured = _with_lower_stages(evidence.features)
    runs = MeasuredRuns(
        stack.name, measured, evidence.architectures, own, evidence.most_gpus, is_fitted, FEATURE_FACTOR, _ROUTINE
    )
    if not own:
        _warn_of_caveats(work, notes)
    if (error := runs.calibrated_error(used, "step_time_range_s", notes, cluster.gpus)) is None:
        consequence = "the step time has a wider range"
        error = runs.widened(_usual_error(work), used, cluster.chip, consequence, notes, cluster.gpus)
        kernels_error = 0.0 if is_timed(cluster.chip) else OTHER_GPU_ERROR  # even where whole runs were measured
        error = math.hypot(error, kernels_error, HOST_ERROR * breakdown_s["host_launch"] / step_s)
        error = max(error, own.error if own else 0.0)
        # The fitted runs are mostly tuned ones, and other clusters are more often slower than faster.
        slow_error = math.hypot(error, general_error("other_cluster_error"))
    else:
        slow_error = error
    least_s = FASTEST_KERNELS * (breakdown_s["matmul"] + breakdown_s["attention"]) if is_timed(cluster.chip) else 0.0
    return max(least_s, step_s / (1 + error)), step_s * (1 + slow_error)


def _warn_of_caveats(work: Workload, notes: Notes) -> None:
    stack, cluster = work.machine.stack, work.machine.cluster
    if stack.evidence.caveat:
        notes.warn(stack.evidence.caveat)
    nics = stack.traffic.dp_nics_per_domain
    if nics and nics < cluster.domain < cluster.gpus and stack.evidence.architectures:
        slow = f"ZeRO's collectives get {nics:.2g} NICs a node, as in the runs that the {stack.name} profile rests on"
        way_out = f"--software {stack.name} --set software.traffic.dp_nics_per_domain=N gives yours"
        notes.warn(f"{slow}. Newer setups may be much faster; {way_out}.")


def memory_error(work: Workload, *, pipelined: bool) -> float:
    """Nineteen in twenty runs reserve at most this share more than forecast. The error over all stacks is a floor."""
    evidence = work.machine.stack.evidence
    return max(evidence.pipeline_memory_error if pipelined else evidence.memory_error, general_error("memory_error"))
