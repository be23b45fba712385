"""The price of one block for one micro-batch: its steps' times, what overlaps, and the bytes that it holds."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Generic, NamedTuple, TypeVar, get_args

from msgspec import Struct

from flopcast.cost.collectives import collective_s
from flopcast.cost.experts import distinct_share
from flopcast.cost.groups import Group
from flopcast.cost.pricing import KernelPricer, Runtime
from flopcast.cost.sizes import Sizes
from flopcast.hardware.cluster import Cluster
from flopcast.job.schema import Recompute
from flopcast.lower.placement import EXPERT_AXES, Tensor
from flopcast.lower.program import Cast, Collective, FlashAttention, Kernel, Loss, Matmul, Part, Program, Routing, Step
from flopcast.num import Num, maximum, minimum, smooth_max
from flopcast.software.profile import Stack

N = TypeVar("N", bound=Num)

_AXIS_PARTS = {"tp": "tensor_parallel", "cp": "context_parallel", **dict.fromkeys(EXPERT_AXES, "expert_parallel")}
PARTS = (*get_args(Part), *dict.fromkeys(_AXIS_PARTS.values()), "host_launch")


class Machine(Struct, frozen=True, kw_only=True):
    """The hardware and software that a job runs on: all that a price depends on beside the program and its sizes."""

    cluster: Cluster
    runtime: Runtime
    stack: Stack


class BlockCost(Struct, Generic[N], frozen=True, kw_only=True):
    forward_s: N
    backward_s: N
    deferrable_s: N  # the part of the backward pass that computes the weights' gradients
    recompute_s: N  # what recomputing adds to the backward pass
    forward_hideable_s: N  # what each pass would lose if its all-to-alls ran beside another micro-batch
    backward_hideable_s: N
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
    expert_parameters: N
    adapter_parameters: N  # beside frozen ones
    expert_adapter_parameters: N
    tp_copied_parameters: N  # held by several tp ranks, each of which computes part of their gradient


class Traffic(NamedTuple):
    """Who a block's collectives join, and how they are run."""

    groups: Mapping[str, Group]  # for each mesh axis
    tp_overlap: Num
    panels: Num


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

    def __init__(self, machine: Machine, sizes: Sizes, traffic: Traffic) -> None:
        self._machine, self._sizes, self._traffic = machine, sizes, traffic
        overlap = machine.stack.overlap
        chunked = traffic.tp_overlap * overlap.tp_chunked
        self._hideable: dict[str, Num] = {
            "blocking": 0.0,
            "chunked": chunked,
            "independent": maximum(chunked, overlap.tp_backward),
            "ring": overlap.cp_ring,
            "panels": 1 - 1 / traffic.panels,  # all but the first
        }
        self._kernels = KernelPricer(machine.runtime, sizes)
        self._collective_times_s: dict[object, Num] = {}

    def price(self, program: Program, recompute: Mapping[Recompute, Num]) -> tuple[BlockCost[Num], dict[str, Num]]:
        """The cost, and where the time of both passes goes. `recompute` is 1 for the plans that use each mode."""
        sizes, machine, weights = self._sizes, self._machine, program.weight_gradients
        parameters = self._elements(weights)
        self._kernels.price(step for step in program.forward + program.backward if isinstance(step, Kernel))
        forward, backward = self._run(program.forward), self._run(program.backward)
        trained = [each for each in weights if not each.value.frozen]
        adapters = trained if len(trained) < len(weights) else []
        copied_bytes = self._elements(trained) * machine.stack.kernels.weight_copy_bytes
        if machine.runtime.loss_chunks > 1:
            backward.parts_s["loss"] += self._loss_chunks_s(program)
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
            deferrable_s=minimum(backward_s, sum((self._kernels.times_s[each] for each in program.deferrable), 0.0)),
            recompute_s=recompute_s,
            forward_hideable_s=self._hideable_s(forward),
            backward_hideable_s=self._hideable_s(backward),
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
            expert_parameters=self._elements(each for each in weights if each.value.is_routed),
            adapter_parameters=self._elements(adapters),
            expert_adapter_parameters=self._elements(each for each in adapters if each.value.is_routed),
            tp_copied_parameters=sum((self._tp_copied(each) for each in trained), 0.0),
        )
        return cost, parts

    def _run(self, steps: tuple[Step, ...]) -> "_Pass":
        facts, done = self._machine.stack.kernels, _Pass(defaultdict(float))
        hideable_s: dict[tuple[Kernel, str], Num] = defaultdict(float)
        panels, in_panels = self._traffic.panels, set()
        for step in steps:
            if isinstance(step, Collective):
                group, part = self._traffic.groups[step.axis], _AXIS_PARTS[step.axis]
                if step.timing == "panels":
                    part = _AXIS_PARTS["tp"]
                    in_panels.add(step.beside)
                time_s = self._collective_s(step)
                done.parts_s[part] += time_s
                done.host_s += facts.collective_launch_s * (group.size > 1)
                done.beyond_s += time_s * group.leaves_domain
                done.inside_s += time_s * (1 - group.leaves_domain)
                if step.beside and step.timing != "blocking":
                    hideable_s[step.beside, part] += time_s * self._hideable[step.timing]
            elif not self._is_cached(step):
                done.parts_s[step.part] += self._kernels.times_s[step]
                done.host_s += self._host_s(step)
        for (kernel, part), time_s in hideable_s.items():
            done.parts_s[part] -= minimum(time_s, self._kernels.times_s[kernel])
        for product in (step for step in steps if isinstance(step, Matmul) and step in in_panels):
            done.parts_s[product.part] += self._pieces_s(product, panels, product.operands[2] * 2)
            done.host_s += (panels - 1) * facts.launch_s
        return done

    def _hideable_s(self, done: _Pass) -> Num:
        """The other micro-batch's kernels last about as long as this one's."""
        if "expert_parallel" not in done.parts_s:
            return 0.0
        gpu_s, exchange_s = done.gpu_s, done.parts_s["expert_parallel"]
        hidden_s = self._machine.stack.overlap.ep * minimum(exchange_s, gpu_s - exchange_s)
        return smooth_max(gpu_s, done.host_s) - smooth_max(gpu_s - hidden_s, done.host_s)

    def _host_s(self, kernel: Kernel) -> Num:
        facts = self._machine.stack.kernels
        if isinstance(kernel, Routing):
            return facts.routing_s
        experts = self._sizes.elements(kernel.batch) if isinstance(kernel, Matmul) and kernel.grouped else 0.0
        return facts.launch_s * self._kernels.launches(kernel) + facts.expert_launch_s * experts

    def _pieces_s(self, product: Matmul, pieces: Num, repeated: Iterable[Tensor]) -> Num:
        """The time that a product gains when it is cut into pieces, each of which moves the `repeated` tensors."""
        device, whole_s = self._machine.runtime.device, self._kernels.times_s[product]
        again_s = (pieces - 1) * self._sizes.bytes(repeated) / device.memory_bytes_s
        return smooth_max(whole_s, again_s) - whole_s + (pieces - 1) * device.chip.architecture.kernel_floor_s

    def _loss_chunks_s(self, program: Program) -> Num:
        """Each chunk of tokens reads the head's weights again, and adds to their gradient."""
        time_s: Num = 0.0
        for step in program.forward + program.backward:
            if isinstance(step, Matmul):
                head = [each for each in step.moves if each.value.role == "weight" and "vocab" in each.value.dims]
                if head:
                    time_s += self._pieces_s(
                        step, self._machine.runtime.loss_chunks, head * (1 + (step in program.deferrable))
                    )
        return time_s

    def _collective_s(self, step: Collective) -> Num:
        """A block's collectives mostly repeat one another's sizes, and a gather costs what a scatter does."""
        kind, buffer = "all_gather" if step.kind == "reduce_scatter" else step.kind, step.buffer
        key = (kind, step.axis, buffer.shape, buffer.value.dtype, buffer.format, step.timing == "panels")
        if key not in self._collective_times_s:
            pieces, kind = (self._traffic.panels, "broadcast") if step.timing == "panels" else (1.0, kind)
            piece_bytes = self._sizes.bytes([buffer]) / pieces
            if step.axis == "ep" and self._machine.stack.traffic.deduplicates_tokens:
                piece_bytes = piece_bytes * distinct_share(self._traffic.groups["ep"], self._sizes.dims["top_k"])
            self._collective_times_s[key] = pieces * collective_s(kind, piece_bytes, self._traffic.groups[step.axis])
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
