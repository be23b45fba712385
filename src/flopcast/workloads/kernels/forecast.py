"""The forecast for a job with a `kernel` section."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypedDict

from msgspec import Struct, structs, to_builtins

from flopcast.base.errors import InputError, unknown
from flopcast.base.notes import Notes
from flopcast.base.num import GIB, Num
from flopcast.cost.device import LEVELS, Device
from flopcast.cost.dispatch import dispatch_latency_s
from flopcast.cost.fit import fit_on
from flopcast.cost.groups import group_of
from flopcast.cost.pricing import Runtime
from flopcast.cost.rows import Pass, Row
from flopcast.cost.support import runnable
from flopcast.hardware.catalogue import load_chip
from flopcast.hardware.chip import Chip
from flopcast.hardware.cluster import Cluster, load_cluster
from flopcast.io.files import existing_path
from flopcast.job.calibration import in_effect, load_calibration
from flopcast.job.kernels import Exchange, ExpertExchange, KernelSection, Lstm, Products, ShardedGemm
from flopcast.job.schema import Job, System
from flopcast.precision.recipe import load_recipe
from flopcast.results.result import keeping, kept_by
from flopcast.software.library import Library, libraries, load_library
from flopcast.software.stacks import load_stack, resolve_stack, stack_names
from flopcast.workloads.kernels import attention, dispatch, linear, lstm, moe, sharded
from flopcast.workloads.kernels.collective import CollectiveRow, fastest_s, timed_collective
from flopcast.workloads.kernels.result import (
    CollectivePrediction,
    KernelCollective,
    KernelPart,
    KernelPrediction,
    KernelStage,
    LstmPrediction,
    ShardedPrediction,
    SingleGpuPrediction,
)

Resolve = Callable[[Any, Runtime, Notes], Any]
# For each op on one GPU: how to fill its defaults, and how to time it.
OPS: dict[str, tuple[Resolve, Callable[[Any, Runtime], Pass]]] = {
    "gemm": (linear.resolve_gemm, linear.time_gemm),
    "conv": (linear.resolve_conv, linear.time_conv),
    "pointwise": (linear.resolve_pointwise, linear.time_pointwise),
    "moe": (moe.resolve_moe, moe.time_moe),
    "attention": (attention.resolve_attention, attention.time_attention),
}
SHARDED_OPS: dict[str, tuple[Resolve, Callable[[Any, Cluster, Runtime], sharded.ShardedTime]]] = {
    "sharded_gemm": (sharded.resolve_sharded_gemm, sharded.time_sharded_gemm),
    "lstm": (lstm.resolve_lstm, lstm.time_lstm),
}
SUSTAINED_REPEATS = 100  # as in a usual benchmark loop
_BOUNDS = {"hbm": "memory", "shared": "shared memory"}


class KernelSetup(Struct, frozen=True):
    """A kernel job, resolved."""

    job: Job
    runtime: Runtime
    cluster: Cluster | None

    def time_s(self, **changes: Any) -> Num:
        """With some fields of the kernel changed. Sizes may be arrays."""
        section = structs.replace(self.job.kernel, **changes)
        if self.cluster is None:
            return OPS[section.op][1](section, self.runtime).time_s
        if isinstance(section, Exchange):
            return fastest_s(section, group_of(self.cluster, self.cluster.gpus, 1), self.runtime.library)
        if isinstance(section, ExpertExchange):
            return dispatch.time_dispatch(section, group_of(self.cluster, self.cluster.gpus, 1))
        return sum(SHARDED_OPS[section.op][1](section, self.cluster, self.runtime).breakdown_s.values())

    def half_time_s(self, **changes: Any) -> Num:
        return self.time_s(**changes, recipe=None, dtype=self.runtime.device.chip.half_unit)


def setup_of(result: KernelPrediction) -> KernelSetup:
    return kept_by(result, lambda: set_up_kernel(result.job, Notes()))


def set_up_kernel(job: Job, notes: Notes) -> KernelSetup:
    calibration = load_calibration(job.calibration)
    with in_effect(calibration, notes):
        return _set_up(structs.replace(job, calibration=to_builtins(calibration)), notes)


def _set_up(job: Job, notes: Notes) -> KernelSetup:
    section, system, cluster = job.kernel, job.system, None
    library, software = library_of(notes.default("software", job.software, _usual_software(section)))
    if isinstance(section, Exchange | ExpertExchange):
        gpus = _collective_gpus(section, system.gpus, notes)
        section = structs.replace(section, gpus=gpus)
        cluster, system = load_cluster(system, gpus, notes, section.gpus_per_node_used)
        chip, repeats = cluster.chip, 1.0
    elif isinstance(section, ShardedGemm | Lstm):
        section = sharded.with_degrees(section, system.gpus, notes)
        cluster, system = load_cluster(system, math.prod(sharded.degrees_of(section).values()), notes)
        # A training step is one of many, so its clock has settled.
        chip, repeats = cluster.chip, math.inf if isinstance(section, Lstm) else _repeats(section, notes)
    else:
        chip, gpu_field = load_chip(system.gpu, notes)
        if system != System(gpu=system.gpu):
            load_cluster(system, 1, Notes())  # one GPU uses no network, but a slip in it is still a slip
        if system.instance:
            notes.assume("system.gpu", chip.name, f"of {system.instance}")
        system, repeats = structs.replace(system, gpu=gpu_field), _repeats(section, notes)
    half = "fp16" if "fp16" in (getattr(section, "dtype", None), getattr(section, "recipe", None)) else chip.half_unit
    if getattr(section, "recipe", None) and half not in chip.peak_flops_s:
        field = "kernel.dtype" if getattr(section, "dtype", None) == half else "kernel.recipe"
        runnable(load_recipe(half), chip, library, field, notes, training=False)  # says what the chip lacks
    runtime = Runtime(device=Device(chip, repeats), library=library, half_unit=half)
    if cluster and isinstance(section, ExpertExchange):
        if library.name == "nccl":
            raise InputError(f"software: nccl has no {section.op}; use deepep, or the op all_to_all.")
        section = dispatch.resolve_dispatch(section, cluster, notes)
    elif not isinstance(section, Exchange):
        section = (OPS if cluster is None else SHARDED_OPS)[section.op][0](section, runtime, notes)
        warn_if_untimed(chip, notes)
    return KernelSetup(structs.replace(job, system=system, software=software, kernel=section), runtime, cluster)


def _usual_software(section: Any) -> str:
    if isinstance(section, Exchange | ExpertExchange):
        return "nccl" if isinstance(section, Exchange) else "deepep"
    return "trtllm" if section.op == "moe" or getattr(section, "phase", "train") != "train" else "torch"


def warn_if_untimed(chip: Chip, notes: Notes) -> None:
    if not chip.architecture.is_timed:
        notes.warn(f"No kernel timing covers {chip.architecture.name} chips: their constants are guesses.")


def _repeats(section: KernelSection, notes: Notes) -> int:
    if section.repeats is not None:
        if section.sustained not in (None, section.repeats > 1):
            raise InputError(f"kernel.sustained: contradicts repeats {section.repeats}; give one of them.")
        return section.repeats
    if not notes.default("kernel.sustained", section.sustained, False):
        return 1
    return notes.default("kernel.repeats", None, SUSTAINED_REPEATS, "more let a short kernel's clock settle")


def _collective_gpus(section: Exchange | ExpertExchange, system_gpus: int | None, notes: Notes) -> int:
    gpus = section.gpus or system_gpus or notes.default("kernel.gpus", None, 2 if section.op == "send_recv" else 0)
    if not gpus:
        raise InputError("kernel.gpus: missing; a collective needs the number of GPUs that take part.")
    if system_gpus and gpus > system_gpus:
        raise InputError(f"kernel.gpus: {gpus} exceeds system.gpus {system_gpus}; change one of them.")
    return gpus


def library_of(software: str | dict[str, Any]) -> tuple[Library, str | dict[str, Any]]:
    """Of a library or a stack, with the `software` field that gives it again."""
    if isinstance(software, str):
        if (name := software.lower().replace("_", "-")) in libraries():
            return load_library(name), name
        if name.partition("@")[0] not in stack_names() and not existing_path(software):
            raise unknown("software", "software", software, [*libraries(), *stack_names()])
    stack, field = resolve_stack(software)
    return stack.library, field


def non_framework_gib(software: str | dict[str, Any]) -> float:
    """A bare library needs the same context and buffers as PyTorch's own stack."""
    return load_stack("fsdp" if str(software) in libraries() else software).memory.non_framework_gib


class _Context(TypedDict):
    """The keys that the results of all ops have from their job."""

    gpu_name: str
    job: Job
    assumed: list[str]
    warnings: list[str]


def predict_kernel(job: Job) -> KernelPrediction:
    notes = Notes()
    setup = set_up_kernel(job, notes)
    gpu_name = setup.runtime.device.chip.name
    context = _Context(gpu_name=gpu_name, job=setup.job, assumed=notes.assumed, warnings=notes.warnings)
    if setup.cluster is None:
        return keeping(setup, _on_one_gpu(setup, context))
    if isinstance(job.kernel, ExpertExchange):
        return keeping(setup, _of_dispatch(setup, setup.cluster, context))
    forecast = _of_collective if isinstance(job.kernel, Exchange) else _sharded
    return keeping(setup, forecast(setup, setup.cluster, context))


def bound_of(counted: Iterable[tuple[Row, float]]) -> str:
    """The resource that limits these rows for the longest, when each runs so many times."""
    bound_s: dict[str, float] = defaultdict(float)
    for row, count in counted:
        bound_s[row.cost().limit] += count * float(row.time_s)
    limit = max(bound_s, key=bound_s.__getitem__, default="nothing")
    return _BOUNDS.get(limit, limit)


def _part(row: Row, phase: str | None = None, calls: int | None = None) -> KernelPart:
    cost = row.cost()
    return KernelPart(
        name=row.name,
        time_s=float(row.time_s),
        flops=float(cost.flops),
        bound=_BOUNDS.get(cost.limit, cost.limit),
        traffic_bytes={level: float(size) for level, size in cost.traffic_bytes.items()},
        tiling=cost.tiling() if cost.tiling else None,
        phase=phase,
        calls=calls,
    )


def _traffic_bytes(kernels: Sequence[KernelPart], copies: int = 1) -> dict[str, float]:
    return {
        level: copies * sum((part.calls or 1) * part.traffic_bytes.get(level, 0.0) for part in kernels)
        for level in LEVELS
    }


def _on_one_gpu(setup: KernelSetup, context: _Context) -> KernelPrediction:
    section = setup.job.kernel
    done = OPS[section.op][1](section, setup.runtime)
    kernels, time_s = [_part(row) for row in done.rows], float(done.time_s)
    traffic = _traffic_bytes(kernels)
    is_low = isinstance(section, Products) and (section.recipe or section.dtype not in ("bf16", "fp16"))
    return SingleGpuPrediction(
        **context,
        time_s=time_s,
        flops=sum(part.flops for part in kernels),
        hbm_bytes=traffic["hbm"],
        bound="host" if done.host_s > done.gpu_s else bound_of((row, 1) for row in done.rows),
        traffic_bytes={level: size for level, size in traffic.items() if size},
        kernels=kernels,
        speedup_over_bf16=float(setup.half_time_s()) / time_s if is_low else None,
    )


def _of_collective(setup: KernelSetup, cluster: Cluster, context: _Context) -> KernelPrediction:
    section, n = setup.job.kernel, cluster.gpus
    row = timed_collective(section.op, "collectives", section, group_of(cluster, n, 1), setup.runtime.library)
    time_s = float(row.time_s)
    # The share of the buffer that crosses each GPU's links, as in the bus bandwidth of nccl-tests.
    share = {"all_reduce": 2 * (n - 1) / n, "broadcast": 1, "reduce": 1, "send_recv": 1}.get(section.op, (n - 1) / n)
    return CollectivePrediction(
        **context,
        time_s=time_s,
        flops=0.0,
        hbm_bytes=2.0 * section.bytes * share if n > 1 else 0.0,
        bound=row.cost().limit,
        algorithm=row.algorithm,
        protocol=row.protocol,
        bus_gb_s=section.bytes * share / time_s / 1e9 if time_s else None,
    )


def _of_dispatch(setup: KernelSetup, cluster: Cluster, context: _Context) -> KernelPrediction:
    section, time_s = setup.job.kernel, float(setup.time_s())
    latency_s = dispatch_latency_s(section.mode, group_of(cluster, cluster.gpus, 1))
    return KernelPrediction(
        **context,
        time_s=time_s,
        flops=0.0,
        hbm_bytes=float(dispatch.rank_bytes(section)) * (1 + section.top_k),
        bound="latency" if latency_s > time_s / 2 else "network",
    )


def _sharded(setup: KernelSetup, cluster: Cluster, context: _Context) -> KernelPrediction:
    section = setup.job.kernel
    timed, copies = SHARDED_OPS[section.op][1](section, cluster, setup.runtime), section.tp * section.dp
    calls = [(row, phase, count) for rows, phase, count in timed.calls for row in rows]
    kernels = [_part(row, phase, count) for row, phase, count in calls if not isinstance(row, CollectiveRow)]
    gpu_s = {part: time_s for part, time_s in timed.breakdown_s.items() if part != "host"}
    longest, traffic = max(gpu_s, key=gpu_s.__getitem__), _traffic_bytes(kernels, copies)
    limiting = [(row, count) for row, _, count in calls if row.part == longest]
    gpu_bound = bound_of(limiting) if limiting else "pipeline"
    result = ShardedPrediction(
        **context,
        time_s=sum(timed.breakdown_s.values()),
        flops=copies * sum((part.calls or 1) * part.flops for part in kernels),
        hbm_bytes=traffic["hbm"],
        bound="host" if timed.host_s > sum(gpu_s.values()) else gpu_bound,
        traffic_bytes=traffic,
        kernels=kernels,
        collectives=[_collective(row, phase, count) for row, phase, count in calls if isinstance(row, CollectiveRow)],
        breakdown_s=timed.breakdown_s,
    )
    return _with_memory(result, cluster.chip, timed.stages) if isinstance(section, Lstm) else result


def _collective(row: CollectiveRow, phase: str, calls: int) -> KernelCollective:
    return KernelCollective(
        name=row.name,
        op=row.call.op,
        time_s=float(row.time_s),
        bytes=float(row.call.bytes),
        gpus=row.call.gpus or 1,
        bound=row.cost().limit,
        algorithm=row.algorithm,
        phase=phase,
        calls=calls,
    )


def _with_memory(step: ShardedPrediction, chip: Chip, stages: Sequence[sharded.StageLoad]) -> LstmPrediction:
    job, worst = step.job, max((stage.memory_bytes for stage in stages), key=lambda parts: sum(parts.values()))
    peak_bytes, outside_gib = sum(worst.values()), chip.overhead(non_framework_gib(job.software or ""))
    return LstmPrediction(
        **structs.asdict(step),
        parameters=lstm.parameters(job.kernel),
        tokens_per_s=job.kernel.batch * job.kernel.seq_len / step.time_s,
        fits=fit_on(chip, peak_bytes, outside_gib, job.system.headroom_gib).fits,
        peak_memory_gib=peak_bytes / GIB,
        non_framework_gib=outside_gib,
        usable_memory_gib=chip.process_memory_bytes / GIB,
        memory_breakdown_gib={name: size / GIB for name, size in worst.items()},
        stages=[
            KernelStage(layers=layers, busy_s=busy_s, peak_memory_gib=sum(parts.values()) / GIB)
            for layers, busy_s, parts in stages
        ],
    )
