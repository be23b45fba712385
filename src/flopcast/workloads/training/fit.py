"""What a training plan needs of memory, whether it fits, and whether it keeps the margin.

The margin is what a default search keeps free, so that a plan which is forecast to fit really does.
"""

import numpy as np
from msgspec import Struct, structs

from flopcast.base.notes import Notes
from flopcast.base.num import GIB, Array
from flopcast.cost.fit import Fit
from flopcast.workloads.training.batch import PlanBatch
from flopcast.workloads.training.blocks import price_plan
from flopcast.workloads.training.evidence import memory_error
from flopcast.workloads.training.memory import capacity_bytes, fits_host, node_host_bytes, peak_memory
from flopcast.workloads.training.resolve import HOST_MEMORY_GB_S, Setup
from flopcast.workloads.training.result import PredictionFields, Stage
from flopcast.workloads.training.workload import Workload

# The busiest GPU's share of routed tokens over the mean, across its layers, under a load-balancing loss. A judgement.
UNEVEN_EXPERT_LOAD = 1.15
HOST_SHARE = 0.1  # for the operating system, the processes and their data loaders; a judgement


class Margin(Struct, frozen=True, eq=False):
    """A plan keeps it if reserved x (1 + share) fits, with the reserved memory taken under the `uneven` workload."""

    flat_share: float = 0.0  # without a pipeline
    pipeline_share: float = 0.0
    host_share: float = 0.0
    uneven: Workload | None = None  # the same job with uneven routing, unless it is dense or states its load

    def share(self, pp: int) -> float:
        return self.pipeline_share if pp > 1 else self.flat_share

    def limit_bytes(self, work: Workload, pp: int) -> float:
        return capacity_bytes(work) / (1 + self.share(pp))

    def is_kept(self, batch: PlanBatch, ranks: Array, reserved_bytes: Array) -> Array:
        on_gpu = reserved_bytes <= self.limit_bytes(batch.work, batch.pipeline.pp)
        return np.asarray(on_gpu & fits_host(batch, ranks, self.host_share))


NO_MARGIN = Margin()


def default_margin(setup: Setup) -> Margin:
    work, states_load = setup.work, setup.train.expert_imbalance or setup.train.capacity_factor
    is_open = work.model.has_experts and not states_load
    uneven = structs.replace(work, expert_imbalance=UNEVEN_EXPERT_LOAD) if is_open else None
    return Margin(memory_error(work, pipelined=False), memory_error(work, pipelined=True), HOST_SHARE, uneven)


def memory_figures(setup: Setup, batch: PlanBatch, notes: Notes) -> PredictionFields:
    machine, ranks = batch.work.machine, np.arange(batch.pipeline.pp)
    memory = peak_memory(batch, ranks)
    state, allocated, reserved = (size[:, 0] / GIB for size in (memory.state, memory.allocated, memory.reserved))
    worst, reserved_bytes = int(allocated.argmax()), float(memory.reserved.max())
    margin = default_margin(setup)
    share, uneven_bytes = margin.share(batch.pipeline.pp), _uneven_bytes(batch, ranks, margin, reserved_bytes)
    fit = Fit(
        spare_bytes=capacity_bytes(batch.work) - reserved_bytes,
        headroom_bytes=batch.work.headroom_bytes,
        error_bytes=share * reserved_bytes,
        imbalance_bytes=(1 + share) * (uneven_bytes - reserved_bytes),
    )
    fits, host_is_tight = fit.fits and bool(fits_host(batch, ranks)[0]), not fits_host(batch, ranks, HOST_SHARE)[0]
    notes.assume("memory margin", f"{fit.margin_bytes / GIB:.1f} GiB", reasons := _reasons(margin, share))
    wants_margin = fits and setup.job.system.headroom_gib is None
    if (warning := fit.warning(reasons)) and (wants_margin or not fit.fits):
        notes.warn(f"{warning} If it runs, a step can take several times as long.")
    if wants_margin and host_is_tight:
        notes.warn(f"Host memory is tight, and may run out: the plan leaves under {HOST_SHARE:.0%} free.")
    stages = zip(
        batch.pipeline.rank_layers.tolist(), state.tolist(), allocated.tolist(), reserved.tolist(), strict=True
    )
    host_gib, usable_host_gib = _host_memory_gib(setup, batch, ranks, notes)
    return {
        "fits": fits,
        "memory_is_tight": fits and (fit.is_tight or host_is_tight),
        "peak_memory_gib": float(allocated[worst]),
        "peak_reserved_gib": float(reserved.max()),
        "non_framework_gib": machine.cluster.chip.overhead(machine.stack.memory.non_framework_gib),
        "usable_memory_gib": machine.cluster.chip.process_memory_bytes / GIB,
        "memory_margin_gib": fit.margin_bytes / GIB,
        "memory_breakdown_gib": {part: float(size[worst, 0]) / GIB for part, size in memory.parts.items()},
        "worst_stage": worst,
        "stages": [Stage(layers=int(n), state_gib=s, peak_memory_gib=a, peak_reserved_gib=r) for n, s, a, r in stages],
        "host_memory_gib": host_gib,
        "usable_host_memory_gib": usable_host_gib,
    }


def _uneven_bytes(batch: PlanBatch, ranks: Array, margin: Margin, even_bytes: float) -> float:
    if margin.uneven is None or batch.plans.ep[0] == 1:
        return even_bytes
    uneven = PlanBatch(margin.uneven, batch.pipeline, batch.plans, price_plan(margin.uneven, batch.plans))
    return float(peak_memory(uneven, ranks).reserved.max())


def _reasons(margin: Margin, share: float) -> str:
    routing = f", and an expert load of {UNEVEN_EXPERT_LOAD:g} times the mean" if margin.uneven else ""
    return f"{share:.0%} for the forecast's error{routing}"


def _host_memory_gib(setup: Setup, batch: PlanBatch, ranks: Array, notes: Notes) -> tuple[float | None, float | None]:
    """What a node needs and what it has, if the plan offloads."""
    plan, cluster, system = batch.plans.row(0), batch.work.machine.cluster, setup.job.system
    if plan["offload"] == "none" and not plan["offload_activations"]:
        return None, None
    notes.assume("host link", f"{cluster.chip.host_link_bytes_s / 1e9:g} GB/s each way, for each GPU alone")
    if plan["offload"] != "none":
        notes.default("system.host_memory_gb_s", system.host_memory_gb_s, HOST_MEMORY_GB_S, "per node")
    usable_gib = cluster.host_memory_bytes / GIB
    notes.default("system.host_memory_gb", system.host_memory_gb, usable_gib, "usual for a node of these GPUs")
    return float(node_host_bytes(batch, ranks)[0]) / GIB, usable_gib
