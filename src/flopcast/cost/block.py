"""The price of one block for one micro-batch: its steps' times, what overlaps, and the bytes that it holds."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Generic, TypeVar

from msgspec import Struct

from flopcast.cost.collectives import collective_s
from flopcast.cost.groups import group_of
from flopcast.cost.pricing import KernelPricer, Runtime
from flopcast.cost.sizes import Sizes
from flopcast.hardware.cluster import Cluster
from flopcast.job.schema import Recompute
from flopcast.lower.placement import Tensor
from flopcast.lower.program import Cast, Collective, FlashAttention, Kernel, Loss, Program, Step
from flopcast.num import Num, maximum, minimum, smooth_max
from flopcast.software.profile import Stack

N = TypeVar("N", bound=Num)

PARTS = ("matmul", "attention", "pointwise", "casts", "loss", "tensor_parallel", "context_parallel", "host_launch")
_AXIS_PARTS = {"tp": "tensor_parallel", "cp": "context_parallel"}


class Machine(Struct, frozen=True, kw_only=True):
    """The hardware and software that a job runs on: all that a price depends on beside the program and its sizes."""

    cluster: Cluster
    runtime: Runtime
    stack: Stack


class BlockCost(Struct, Generic[N], frozen=True, kw_only=True):
    forward_s: N
    backward_s: N
    recompute_s: N  # what recomputing adds to the backward pass
    once_a_step_s: N  # casts of the weights, where the stack keeps their results
    forward_inside_s: N  # how long each pass's own collectives occupy the links inside a domain, and those beyond
    forward_beyond_s: N
    backward_inside_s: N
    backward_beyond_s: N
    saved_bytes: N
    freed_bytes: N  # what recomputing takes off the saved bytes
    working_bytes: N  # the most temporaries that one backward kernel touches
    logits: N
    output_bytes: N
    parameters: N  # tied ones included
    tied_parameters: N
    tp_copied_parameters: N  # held by several tp ranks, each of which computes part of their gradient


class _Pass(Struct):
    parts_s: dict[str, Num]
    host_s: Num = 0.0
    inside_s: Num = 0.0
    beyond_s: Num = 0.0

    @property
    def gpu_s(self) -> Num:
        return sum(self.parts_s.values(), 0.0)


class Pricer:
    """Prices programs at one set of sizes, for one plan or for many."""

    def __init__(self, machine: Machine, sizes: Sizes, tp_overlap: Num) -> None:
        self._machine, self._sizes = machine, sizes
        cluster, overlap, degrees = machine.cluster, machine.stack.overlap, sizes.degrees
        self._groups = {
            "tp": group_of(cluster, degrees["tp"], 1.0),
            "cp": group_of(cluster, degrees["cp"], degrees["tp"]),
        }
        chunked = tp_overlap * overlap.tp_chunked
        self._hideable: dict[str, Num] = {
            "blocking": 0.0,
            "chunked": chunked,
            "independent": maximum(chunked, overlap.tp_backward),
            "ring": overlap.cp_ring,
        }
        self._kernels = KernelPricer(machine.runtime, sizes)
        self._collective_times_s: dict[object, Num] = {}

    def price(self, program: Program, recompute: Mapping[Recompute, Num]) -> tuple[BlockCost[Num], dict[str, Num]]:
        """The cost, and where the time of both passes goes. `recompute` is 1 for the plans that use each mode."""
        sizes, machine, weights = self._sizes, self._machine, program.weight_gradients
        parameters = self._elements(weights)
        self._kernels.price(step for step in program.forward + program.backward if isinstance(step, Kernel))
        forward, backward = self._run(program.forward), self._run(program.backward)
        copied_bytes = parameters * machine.stack.kernels.weight_copy_bytes
        backward.parts_s["pointwise"] += copied_bytes / machine.runtime.device.memory_bytes_s
        # The host launches kernels while the GPU runs earlier ones, so a pass lasts as long as the slower of them.
        forward_s, backward_s = (smooth_max(each.gpu_s, each.host_s) for each in (forward, backward))

        saved_bytes = sizes.bytes(program.checkpointing["none"].saved)
        recompute_s: Num = 0.0
        freed_bytes: Num = 0.0
        for mode, chosen in recompute.items():
            redone = self._run(program.checkpointing[mode].redone)
            longer_s = smooth_max(backward.gpu_s + redone.gpu_s, backward.host_s + redone.host_s)
            recompute_s = recompute_s + chosen * (longer_s - backward_s)
            freed_bytes = freed_bytes + chosen * (saved_bytes - sizes.bytes(program.checkpointing[mode].saved))

        parts = {part: forward.parts_s[part] + backward.parts_s[part] for part in PARTS}
        parts["host_launch"] = (forward_s - forward.gpu_s) + (backward_s - backward.gpu_s)
        cached = (
            step for step in program.forward + program.backward if isinstance(step, Cast) and self._is_cached(step)
        )
        cost: BlockCost[Num] = BlockCost(
            forward_s=forward_s,
            backward_s=backward_s,
            recompute_s=recompute_s,
            once_a_step_s=sum((self._kernels.times_s[each] for each in cached), 0.0),
            forward_inside_s=forward.inside_s,
            forward_beyond_s=forward.beyond_s,
            backward_inside_s=backward.inside_s,
            backward_beyond_s=backward.beyond_s,
            saved_bytes=saved_bytes,
            freed_bytes=freed_bytes,
            working_bytes=self._working_bytes(program),
            logits=self._elements(step.logits for step in program.forward if isinstance(step, Loss)),
            output_bytes=sizes.bytes([program.output]),
            parameters=parameters,
            tied_parameters=self._elements(each for each in weights if each.value.tied),
            tp_copied_parameters=sum((self._tp_copied(each) for each in weights), 0.0),
        )
        return cost, parts

    def _run(self, steps: Iterable[Step]) -> "_Pass":
        facts, done = self._machine.stack.kernels, _Pass(defaultdict(float))
        hideable_s: dict[tuple[Kernel, str], Num] = defaultdict(float)
        for step in steps:
            if isinstance(step, Collective):
                group, part = self._groups[step.axis], _AXIS_PARTS[step.axis]
                time_s = self._collective_s(step)
                done.parts_s[part] += time_s
                done.host_s += facts.collective_launch_s * (group.size > 1)
                done.beyond_s += time_s * group.leaves_domain
                done.inside_s += time_s * (1 - group.leaves_domain)
                if step.beside and step.timing != "blocking":
                    hideable_s[step.beside, part] += time_s * self._hideable[step.timing]
            elif not self._is_cached(step):
                done.parts_s[step.part] += self._kernels.times_s[step]
                done.host_s += facts.launch_s * self._kernels.launches(step)
        for (kernel, part), time_s in hideable_s.items():
            done.parts_s[part] -= minimum(time_s, self._kernels.times_s[kernel])
        return done

    def _collective_s(self, step: Collective) -> Num:
        """A block's collectives mostly repeat one another's sizes, and a gather costs what a scatter does."""
        kind, buffer = "all_gather" if step.kind == "reduce_scatter" else step.kind, step.buffer
        key = (kind, step.axis, buffer.shape, buffer.value.dtype, buffer.format)
        if key not in self._collective_times_s:
            self._collective_times_s[key] = collective_s(
                step.kind, self._sizes.bytes([buffer]), self._groups[step.axis]
            )
        return self._collective_times_s[key]

    def _is_cached(self, step: Step) -> bool:
        return isinstance(step, Cast) and step.of_weights and self._machine.stack.kernels.caches_weight_casts

    def _elements(self, tensors: Iterable[Tensor]) -> Num:
        return self._sizes.extent(tuple(each.shape for each in tensors))

    def _working_bytes(self, program: Program) -> Num:
        saved = set(program.checkpointing["none"].saved)
        most: Num = 0.0
        for kernel in program.backward:
            if isinstance(kernel, Kernel):
                touched = [each for each in kernel.moves if each.value.role == "activation"]
                new_bytes = self._sizes.bytes(touched) - self._sizes.bytes(saved.intersection(touched))
                pieces = self._kernels.launches(kernel) if isinstance(kernel, FlashAttention) else 1.0
                most = maximum(most, new_bytes / pieces)  # a ring holds one piece at a time
        return most

    def _tp_copied(self, gradient: Tensor) -> Num:
        """Norms under sequence parallelism, and KV heads once there are fewer of them than ranks."""
        sizes = self._sizes
        short = sum(sizes.dims[dim] < sizes.degrees["tp"] for dim, axes in gradient.shape if "tp" in axes)
        return sizes.elements(gradient.shape) * ("tp" in gradient.partial or short > 0)
