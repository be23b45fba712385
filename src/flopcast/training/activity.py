"""How long each part of the average GPU is busy in one plan's step, which sets the energy."""

import numpy as np

from flopcast.cost.energy import Activity
from flopcast.cost.pricing import KernelPricer
from flopcast.lower.lowering import lower
from flopcast.lower.program import Cast, Kernel, Matmul, Step
from flopcast.num import Array
from flopcast.training.batch import PlanBatch
from flopcast.training.blocks import layout_of, sizes_of
from flopcast.training.data_parallel import replica_traffic_s


def step_activity(batch: PlanBatch, optimizer_s: float) -> Activity:
    work, plan, pipeline = batch.work, batch.plans.row(0), batch.pipeline
    layout = layout_of(work, plan)
    pricer = KernelPricer(work.machine.runtime, sizes_of(work, batch.plans, layout))

    def busy_s(steps: tuple[Step, ...]) -> Array:
        """The matrix units, and the memory."""
        total_s = np.zeros(2)
        for kernel in (each for each in steps if isinstance(each, Kernel)):
            if not (isinstance(kernel, Cast) and kernel.of_weights and work.machine.stack.kernels.caches_weight_casts):
                cost = pricer.cost(kernel)
                ratio = pricer.product(kernel)[0].kernels.power_ratio if isinstance(kernel, Matmul) else 1.0
                total_s += (ratio * float(cost.limits_s["compute"]) * bool(cost.flops), float(cost.limits_s["hbm"]))
        return total_s

    counts = pipeline.rank_blocks.mean(axis=0)
    recomputed = (batch.recomputed_share(np.arange(pipeline.pp)) * pipeline.rank_blocks).mean(axis=0)
    recomputed[[0, -1]] = 0
    each_s = np.zeros(2)
    for block, count, again in zip(work.model.blocks, counts, recomputed, strict=True):
        program = lower(block, layout)
        each_s += count * busy_s(program.forward + program.backward)
        each_s += again * busy_s(program.checkpointing[plan["recompute"]].redone if again else ())

    blocks, traffic_s, micro_batches = batch.blocks, replica_traffic_s(batch), float(batch.micro_batches[0])
    links_s = blocks.forward_inside_s + blocks.forward_beyond_s + blocks.backward_inside_s + blocks.backward_beyond_s
    links_s = micro_batches * (links_s + traffic_s["each forward"] + traffic_s["each backward"])
    links_s = counts @ (links_s + traffic_s["step start"] + traffic_s["step end"])
    multiplying_s, hbm_s = (micro_batches * each_s).tolist()
    return Activity(multiplying_s, hbm_s + optimizer_s, float(links_s[0]))
