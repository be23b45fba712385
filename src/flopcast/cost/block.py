"""The price of one block for one micro-batch: its passes' times, and the bytes that it holds."""

from collections.abc import Iterable, Mapping
from typing import Generic, NamedTuple, TypeVar

from msgspec import Struct

from flopcast.base.num import Num, maximum, smooth_max, where
from flopcast.cost.passes import PARTS, BlockMesh, Machine, PassPricer
from flopcast.cost.pricing import KernelPricer
from flopcast.cost.rows import Pass
from flopcast.cost.sizes import Sizes
from flopcast.job.schema import Recompute
from flopcast.lower.placement import Tensor
from flopcast.lower.program import Cast, FlashAttention, Kernel, Loss, Program

N = TypeVar("N", bound=Num)


class BlockCost(Struct, Generic[N], frozen=True, kw_only=True):
    forward_s: N
    backward_s: N
    deferrable_s: N  # the part of the backward pass that computes the weights' gradients
    recompute_s: N  # what recomputing adds to the backward pass
    forward_hideable_s: N  # the time that each pass saves if its all-to-alls run beside another micro-batch
    backward_hideable_s: N
    once_a_step_s: N  # casts of the weights, where the stack keeps their results
    # How long each pass's own collectives occupy the links. A "node" here is an NVLink domain.
    forward_intra_node_s: N
    forward_inter_node_s: N
    backward_intra_node_s: N
    backward_inter_node_s: N
    saved_bytes: N
    freed_bytes: N  # what recomputing takes off the saved bytes
    working_bytes: N  # the most temporaries that one backward kernel touches
    logits: N
    output_bytes: N
    parameters: N  # tied ones included
    tied_parameters: N
    expert_parameters: N
    trained_parameters: N
    expert_trained_parameters: N
    tp_copied_parameters: N  # held by several tp ranks, each of which computes part of their gradient


class PricedBlock(NamedTuple):
    """The rows of a block's passes, and their sums."""

    forward: Pass
    backward: Pass
    deferrable: Pass  # the backward kernels that a schedule may run later
    recompute: dict[Recompute, Pass]  # what runs again before the backward pass, in each mode that was asked for
    cost: BlockCost[Num]
    sizes: Sizes

    def parts_s(self) -> list[Num]:
        """Where the time of both passes goes, in the order of PARTS."""
        passes = (self.forward, self.backward)
        parts_s = {part: sum((one_pass.parts_s[part] for one_pass in passes), 0.0) for part in PARTS}
        parts_s["host_launch"] = sum((one_pass.time_s - one_pass.gpu_s for one_pass in passes), 0.0)
        return list(parts_s.values())


class Pricer:
    """Prices these programs at one set of sizes, for one plan or for many."""

    def __init__(self, machine: Machine, sizes: Sizes, mesh: BlockMesh, programs: Iterable[Program]) -> None:
        self._sizes = sizes
        self._kernels = KernelPricer(machine.runtime, sizes)
        steps = (step for program in programs for step in program.forward + program.backward)
        self._kernels.price(step for step in steps if isinstance(step, Kernel))
        self._passes = PassPricer(machine, sizes, mesh, self._kernels)

    def price(self, program: Program, recompute: Mapping[Recompute, Num]) -> PricedBlock:
        """`recompute` is 1 for the plans that use each mode."""
        sizes, passes, weights = self._sizes, self._passes, program.weight_gradients
        forward = Pass(passes.price(program.forward, "forward") + passes.extra_rows(program, "forward"))
        backward = Pass(passes.price(program.backward, "backward") + passes.extra_rows(program, "backward"))
        deferrable = Pass(passes.price(program.deferrable, "weight_gradient"))
        recomputed = {
            mode: Pass(passes.price(program.checkpointing[mode].recomputed, "recompute")) for mode in recompute
        }

        saved_bytes = sizes.buffer_bytes(program.checkpointing["none"].saved)
        recompute_s: Num = 0.0
        freed_bytes: Num = 0.0
        for mode, chosen in recompute.items():
            longer_s = smooth_max(backward.gpu_s + recomputed[mode].gpu_s, backward.host_s + recomputed[mode].host_s)
            recompute_s = recompute_s + chosen * (longer_s - backward.time_s)
            freed_bytes = freed_bytes + chosen * (saved_bytes - sizes.buffer_bytes(program.checkpointing[mode].saved))

        trained = [weight for weight in weights if not weight.value.frozen]
        forward_intra_node_s, forward_inter_node_s = passes.links_s(forward)
        backward_intra_node_s, backward_inter_node_s = passes.links_s(backward)
        casts = (step for step in program.forward + program.backward if isinstance(step, Cast))
        without_deferrable_s = smooth_max(backward.gpu_s - deferrable.gpu_s, backward.host_s - deferrable.host_s)
        cost: BlockCost[Num] = BlockCost(
            forward_s=forward.time_s,
            backward_s=backward.time_s,
            deferrable_s=backward.time_s - without_deferrable_s,
            recompute_s=recompute_s,
            forward_hideable_s=passes.hideable_s(forward),
            backward_hideable_s=passes.hideable_s(backward),
            once_a_step_s=sum((self._kernels.rows[cast].time_s for cast in casts if passes.is_cached(cast)), 0.0),
            forward_intra_node_s=forward_intra_node_s,
            forward_inter_node_s=forward_inter_node_s,
            backward_intra_node_s=backward_intra_node_s,
            backward_inter_node_s=backward_inter_node_s,
            saved_bytes=saved_bytes,
            freed_bytes=freed_bytes,
            working_bytes=self._working_bytes(program),
            logits=self._elements(step.logits for step in program.forward if isinstance(step, Loss)),
            output_bytes=sizes.bytes([program.output]),
            parameters=self._elements(weights),
            tied_parameters=self._elements(weight for weight in weights if weight.value.tied),
            expert_parameters=self._elements(weight for weight in weights if weight.value.is_routed),
            trained_parameters=self._elements(trained),
            expert_trained_parameters=self._elements(weight for weight in trained if weight.value.is_routed),
            tp_copied_parameters=sum((self._tp_copied(weight) for weight in trained), 0.0),
        )
        return PricedBlock(forward, backward, deferrable, recomputed, cost, sizes)

    def _elements(self, tensors: Iterable[Tensor]) -> Num:
        return self._sizes.extent(tuple(tensor.shape for tensor in tensors))

    def _working_bytes(self, program: Program) -> Num:
        saved = set(program.checkpointing["none"].saved)
        most: Num = 0.0
        for kernel in program.backward:
            if isinstance(kernel, Kernel):
                touched = [tensor for tensor in kernel.moves if tensor.value.role == "activation"]
                new_bytes = self._sizes.buffer_bytes(touched) - self._sizes.buffer_bytes(saved.intersection(touched))
                pieces = self._kernels.launches(kernel) if isinstance(kernel, FlashAttention) else 1.0
                most = maximum(most, new_bytes / pieces)  # a ring holds one piece at a time
        return most

    def _tp_copied(self, gradient: Tensor) -> Num:
        """Norms under sequence parallelism, and KV heads once there are fewer of them than ranks."""
        sizes = self._sizes
        ranks_share = sum(sizes.dims[dim] < sizes.degrees["tp"] for dim, axes in gradient.shape if "tp" in axes) > 0
        return where("tp" in gradient.partial or ranks_share, sizes.elements(gradient.shape), 0.0)
