"""The price of one block for one micro-batch: its steps' times, what overlaps, and the bytes that it holds."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Generic, TypeVar

from msgspec import Struct

from flopcast.cost.collectives import collective_s, group_of
from flopcast.cost.kernels import Device, flash_attention_s, matmul_s, streaming_s
from flopcast.cost.sizes import Sizes
from flopcast.hardware.cluster import Cluster
from flopcast.job.schema import Recompute
from flopcast.lower.placement import Tensor
from flopcast.lower.program import Collective, FlashAttention, Kernel, Loss, Matmul, Pointwise, Program, Step
from flopcast.num import Num, maximum, minimum, smooth_max
from flopcast.software.profile import Stack

N = TypeVar("N", bound=Num)

PARTS = ("matmul", "attention", "pointwise", "loss", "tensor_parallel", "context_parallel", "host_launch")
_AXIS_PARTS = {"tp": "tensor_parallel", "cp": "context_parallel"}


class Machine(Struct, frozen=True, kw_only=True):
    """The hardware and software that a job runs on: all that a price depends on beside the program and its sizes."""

    cluster: Cluster
    device: Device
    stack: Stack
    pointwise_traffic_ratio: float
    loss_traffic_bytes: float  # per logit, both passes


class BlockCost(Struct, Generic[N], frozen=True, kw_only=True):
    forward_s: N
    backward_s: N
    recompute_s: N  # what recomputing adds to the backward pass
    saved_bytes: N
    freed_bytes: N  # what recomputing takes off the saved bytes
    working_bytes: N  # the most temporaries that one backward kernel touches
    logits: N
    output_bytes: N
    parameters: N  # tied ones included
    tied_parameters: N
    tp_copied_parameters: N  # held by several tp ranks, each of which computes part of their gradient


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
        self._kernel_times_s: dict[Kernel, Num] = {}

    def price(self, program: Program, recompute: Mapping[Recompute, Num]) -> tuple[BlockCost[Num], dict[str, Num]]:
        """The cost, and where the time of both passes goes. `recompute` is 1 for the plans that use each mode."""
        sizes, machine, weights = self._sizes, self._machine, program.weight_gradients
        parameters = self._elements(weights)
        copies_s = parameters * machine.stack.kernels.weight_copy_bytes / machine.device.memory_bytes_s
        forward, forward_host_s = self._run(program.forward)
        backward, backward_host_s = self._run(program.backward)
        backward["pointwise"] += copies_s
        forward_gpu_s, backward_gpu_s = sum(forward.values(), 0.0), sum(backward.values(), 0.0)
        # The host launches kernels while the GPU runs earlier ones, so a pass lasts as long as the slower of them.
        forward_s, backward_s = (
            smooth_max(forward_gpu_s, forward_host_s),
            smooth_max(backward_gpu_s, backward_host_s),
        )

        saved_bytes = sizes.bytes(program.checkpointing["none"].saved)
        recompute_s: Num = 0.0
        freed_bytes: Num = 0.0
        for mode, chosen in recompute.items():
            redone, host_s = self._run(program.checkpointing[mode].redone)
            longer_s = smooth_max(sum(redone.values(), backward_gpu_s), backward_host_s + host_s)
            recompute_s = recompute_s + chosen * (longer_s - backward_s)
            freed_bytes = freed_bytes + chosen * (saved_bytes - sizes.bytes(program.checkpointing[mode].saved))

        parts = {part: forward[part] + backward[part] for part in PARTS}
        parts["host_launch"] = (forward_s - forward_gpu_s) + (backward_s - backward_gpu_s)
        cost: BlockCost[Num] = BlockCost(
            forward_s=forward_s,
            backward_s=backward_s,
            recompute_s=recompute_s,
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

    def _run(self, steps: Iterable[Step]) -> tuple[dict[str, Num], Num]:
        """GPU time by part, and the host's time to launch the steps."""
        launch = self._machine.stack.kernels
        parts: dict[str, Num] = defaultdict(float)
        hideable_s: dict[tuple[Kernel, str], Num] = defaultdict(float)
        host_s: Num = 0.0
        for step in steps:
            if isinstance(step, Collective):
                group, part = self._groups[step.axis], _AXIS_PARTS[step.axis]
                time_s = collective_s(self._machine.cluster, step.kind, self._sizes.bytes([step.buffer]), group)
                parts[part] = parts[part] + time_s
                host_s = host_s + launch.collective_launch_s * (group.size > 1)
                if step.beside and step.timing != "blocking":
                    hideable_s[step.beside, part] = hideable_s[step.beside, part] + time_s * self._hideable[step.timing]
            else:
                parts[step.part] = parts[step.part] + self._kernel_s(step)
                host_s = host_s + launch.launch_s * self._calls(step)
        for (kernel, part), time_s in hideable_s.items():
            parts[part] = parts[part] - minimum(time_s, self._kernel_s(kernel))
        return parts, host_s

    def _kernel_s(self, kernel: Kernel) -> Num:
        if kernel not in self._kernel_times_s:
            self._kernel_times_s[kernel] = self._time_s(kernel)
        return self._kernel_times_s[kernel]

    def _time_s(self, kernel: Kernel) -> Num:
        machine, sizes = self._machine, self._sizes
        device, moved_bytes = machine.device, sizes.bytes(kernel.moves)
        match kernel:
            case Matmul():
                m, k, n = sizes.extent(kernel.m), sizes.extent(kernel.k), sizes.extent(kernel.n)
                return matmul_s(device, m, k, n, moved_bytes, sizes.elements(kernel.batch))
            case FlashAttention():
                rows = sizes.elements(kernel.query.shape[:-1])
                widths = sizes.extent((kernel.query.shape[-1:], kernel.value.shape[-1:]))
                keys = kernel.mask.visible_keys(sizes.dims["seq"])
                calls = self._calls(kernel)
                return flash_attention_s(device, rows, keys, widths, moved_bytes, calls=calls, backward=kernel.backward)
            case Pointwise():
                ratio = machine.pointwise_traffic_ratio if kernel.part == "pointwise" else 1.0
                return streaming_s(device, ratio * moved_bytes, kernel.flops_per_element * sizes.elements(kernel.over))
            case Loss():
                return streaming_s(device, sizes.elements(kernel.logits.shape) * machine.loss_traffic_bytes / 2)
        raise NotImplementedError(f"no cost rule for {type(kernel).__name__}")

    def _calls(self, kernel: Kernel) -> Num:
        return self._sizes.degree(kernel.ring) if isinstance(kernel, FlashAttention) else 1.0

    def _elements(self, tensors: Iterable[Tensor]) -> Num:
        return self._sizes.extent(tuple(each.shape for each in tensors))

    def _working_bytes(self, program: Program) -> Num:
        saved = set(program.checkpointing["none"].saved)
        most: Num = 0.0
        for kernel in program.backward:
            if isinstance(kernel, Kernel):
                touched = [each for each in kernel.moves if each.value.role == "activation"]
                new_bytes = self._sizes.bytes(touched) - self._sizes.bytes(saved.intersection(touched))
                most = maximum(most, new_bytes / self._calls(kernel))  # a ring holds one piece at a time
        return most

    def _tp_copied(self, gradient: Tensor) -> Num:
        """Norms under sequence parallelism, and KV heads once there are fewer of them than ranks."""
        sizes = self._sizes
        short = sum(sizes.dims[dim] < sizes.degrees["tp"] for dim, axes in gradient.shape if "tp" in axes)
        return sizes.elements(gradient.shape) * ("tp" in gradient.partial or short > 0)
