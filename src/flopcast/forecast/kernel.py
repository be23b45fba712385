"""The forecast for a job with a `kernel` section."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

from msgspec import Struct, structs

from flopcast.cost.device import LEVELS, Device
from flopcast.cost.pricing import Runtime
from flopcast.errors import InputError, unknown
from flopcast.forecast.result import KernelPart, KernelPrediction
from flopcast.hardware.catalogue import load_chip
from flopcast.hardware.cluster import Cluster, load_cluster
from flopcast.job.kernels import Exchange, KernelSection, Products
from flopcast.job.schema import Job, System
from flopcast.notes import Notes
from flopcast.num import Num
from flopcast.operations import attention, exchange, linear, moe
from flopcast.operations.timing import Item, Timing
from flopcast.software.library import Library, libraries, load_library
from flopcast.software.profile import load_stack, stack_names

# For each op on one GPU: how to fill its defaults, and how to time it.
OPS: dict[str, tuple[Callable[[Any, Runtime, Notes], Any], Callable[[Any, Runtime], Timing]]] = {
    "gemm": (linear.resolve_gemm, linear.time_gemm),
    "conv": (linear.resolve_conv, linear.time_conv),
    "pointwise": (linear.resolve_pointwise, linear.time_pointwise),
    "moe": (moe.resolve_moe, moe.time_moe),
    "attention": (attention.resolve_attention, attention.time_attention),
}
SUSTAINED_REPEATS = 100  # as in a usual benchmark loop
_BOUNDS = {"hbm": "memory", "shared": "shared memory"}
_FITTED_ARCHITECTURES = ("ampere", "ada", "hopper", "blackwell", "blackwell-ultra")


class KernelSetup(Struct, frozen=True):
    """A kernel job, resolved."""

    job: Job
    runtime: Runtime
    cluster: Cluster | None

    def time_s(self, **changes: Any) -> Num:
        """With some fields of the kernel changed. Sizes may be arrays."""
        section = structs.replace(self.job.kernel, **changes)
        if self.cluster:
            return exchange.exchange_s(section, self.cluster, self.runtime.library)
        return OPS[section.op][1](section, self.runtime).time_s

    def half_time_s(self, **changes: Any) -> Num:
        return self.time_s(**changes, recipe=None, dtype=self.runtime.device.chip.half_unit)


def set_up_kernel(job: Job, notes: Notes) -> KernelSetup:
    section, system, cluster = job.kernel, job.system, None
    serves = section.op == "moe" or getattr(section, "phase", "train") != "train"
    usual = "nccl" if isinstance(section, Exchange) else "trtllm" if serves else "torch"
    software = notes.default("software", job.software, usual).lower().replace("_", "-")
    if isinstance(section, Exchange):
        gpus = _exchanging_gpus(section, system.gpus, notes)
        section = structs.replace(section, gpus=gpus)
        cluster, system = load_cluster(system, gpus, notes, section.gpus_per_node_used)
        chip, repeats = cluster.chip, 1
    else:
        chip, gpu_field = load_chip(system.gpu, notes)
        if system != System(gpu=system.gpu):
            load_cluster(system, 1, Notes())  # one GPU uses no network, but a slip in it is still a slip
        system, repeats = structs.replace(system, gpu=gpu_field), _repeats(section, notes)
    half = "fp16" if "fp16" in (getattr(section, "dtype", None), getattr(section, "recipe", None)) else chip.half_unit
    runtime = Runtime(device=Device(chip, repeats), library=_library(software), half_unit=half)
    if cluster is None:
        section = OPS[section.op][0](section, runtime, notes)
        if chip.architecture.name not in _FITTED_ARCHITECTURES:
            notes.warn(f"No kernel timing covers {chip.architecture.name} chips: their constants are guesses.")
    return KernelSetup(structs.replace(job, system=system, software=software, kernel=section), runtime, cluster)


def _repeats(section: KernelSection, notes: Notes) -> int:
    if section.repeats is not None:
        if section.sustained not in (None, section.repeats > 1):
            raise InputError(f"kernel.sustained: contradicts repeats {section.repeats}; give one of them.")
        return section.repeats
    if not notes.default("kernel.sustained", section.sustained, False):
        return 1
    return notes.default("kernel.repeats", None, SUSTAINED_REPEATS, "more let a short kernel's clock settle")


def _exchanging_gpus(section: Exchange, system_gpus: int | None, notes: Notes) -> int:
    gpus = section.gpus or system_gpus or notes.default("kernel.gpus", None, 2 if section.op == "send_recv" else 0)
    if not gpus:
        raise InputError("kernel.gpus: missing; a collective needs the number of GPUs that take part.")
    if system_gpus and gpus > system_gpus:
        raise InputError(f"kernel.gpus: {gpus} exceeds system.gpus {system_gpus}; change one of them.")
    return gpus


def _library(software: str) -> Library:
    if software in libraries():
        return load_library(software)
    if software not in stack_names():
        raise unknown("software", "software", software, [*libraries(), *stack_names()])
    return load_stack(software).library


def predict_kernel(job: Job) -> KernelPrediction:
    notes = Notes()
    setup = set_up_kernel(job, notes)
    fields = _exchange_fields(setup, setup.cluster) if setup.cluster else _kernel_fields(setup)
    gpu_name = setup.runtime.device.chip.name
    return KernelPrediction(gpu_name=gpu_name, **fields, job=setup.job, assumed=notes.assumed, warnings=notes.warnings)


def _kernel_fields(setup: KernelSetup) -> dict[str, Any]:
    section = setup.job.kernel
    timing = OPS[section.op][1](section, setup.runtime)
    parts, time_s = [_part(item) for item in timing.items], float(timing.time_s)
    bound_s: dict[str, float] = defaultdict(float)
    for part in parts:
        bound_s[part.bound] += part.time_s
    traffic = {level: sum(part.traffic_bytes.get(level, 0.0) for part in parts) for level in LEVELS}
    is_low = isinstance(section, Products) and (section.recipe or section.dtype not in ("bf16", "fp16"))
    return {
        "time_s": time_s,
        "flops": sum(part.flops for part in parts),
        "hbm_bytes": traffic["hbm"],
        "bound": "host" if timing.host_s > timing.gpu_s else max(bound_s, key=bound_s.__getitem__),
        "traffic_bytes": {level: size for level, size in traffic.items() if size},
        "kernels": parts,
        "speedup_over_bf16": float(setup.half_time_s()) / time_s if is_low else None,
    }


def _part(item: Item) -> KernelPart:
    cost = item.detail()
    bound = max(cost.limits_s, key=lambda name: float(cost.limits_s[name]))
    return KernelPart(
        name=item.name,
        time_s=float(item.time_s),
        flops=float(cost.flops),
        bound=_BOUNDS.get(bound, bound),
        traffic_bytes={level: float(size) for level, size in cost.traffic_bytes.items()},
        tiling=cost.tiling() if cost.tiling else None,
    )


def _exchange_fields(setup: KernelSetup, cluster: Cluster) -> dict[str, Any]:
    section, n = setup.job.kernel, cluster.gpus
    best = min(exchange.options(section, cluster, setup.runtime.library), key=lambda each: float(each.time_s))
    time_s, transfer_s = float(best.time_s), float(section.bytes * best.route.byte_s)
    # The share of the buffer that crosses each GPU's links, as nccl-tests reckons it.
    share = {"all_reduce": 2 * (n - 1) / n, "broadcast": 1, "reduce": 1, "send_recv": 1}.get(section.op, (n - 1) / n)
    return {
        "time_s": time_s,
        "flops": 0.0,
        "hbm_bytes": 2.0 * section.bytes * share * (n > 1),
        "bound": "network" if 2 * transfer_s * (section.concurrent or 1) > time_s else "latency",
        "algorithm": best.algorithm,
        "protocol": best.route.protocol,
        "bus_gb_s": section.bytes * share / time_s / 1e9 if time_s else None,
    }
