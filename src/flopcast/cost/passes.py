"""The rows of a training pass through a block: its kernels, its collectives, what overlaps, and the host's launches."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple, get_args

import numpy as np
from msgspec import Struct, structs

from flopcast.base.num import Num, maximum, minimum, smooth_max, where
from flopcast.cost.device import Cost
from flopcast.cost.experts import Dispatch
from flopcast.cost.groups import Group
from flopcast.cost.pricing import KernelPricer, Runtime
from flopcast.cost.rows import Pass, Phase, Row, collective_row
from flopcast.cost.sizes import Sizes
from flopcast.hardware.cluster import Cluster
from flopcast.lower.placement import EXPERT_AXES, Tensor
from flopcast.lower.program import Cast, Collective, Kernel, Matmul, Part, Program, Routing, Step
from flopcast.software.profile import Stack

_AXIS_PARTS = {"tp": "tensor_parallel", "cp": "context_parallel", **dict.fromkeys(EXPERT_AXES, "expert_parallel")}
PARTS = (*get_args(Part), *dict.fromkeys(_AXIS_PARTS.values()), "host_launch")
GRAPH_NODE_S = 1e-6  # host time for each kernel of a CUDA graph


class Machine(Struct, frozen=True, kw_only=True):
    """The hardware and software that a job runs on: all that a price depends on beside the program and its sizes."""

    cluster: Cluster
    runtime: Runtime
    stack: Stack
    dispatch: Dispatch = "all-to-all"


class BlockMesh(NamedTuple):
    """The groups of GPUs that a block's collectives join, and the plan's settings for those collectives."""

    groups: Mapping[str, Group]  # for each mesh axis
    tp_overlap: Num  # 1 or 0
    panels: Num  # into which SUMMA cuts each GEMM
    graphed: Num = 0.0  # 1 if CUDA graphs replay the block's kernels
    graphs_experts: bool = False  # those of routed experts too, whose shapes the host must otherwise wait for


class PassPricer:
    def __init__(self, machine: Machine, sizes: Sizes, mesh: BlockMesh, kernels: KernelPricer) -> None:
        self._machine, self._sizes, self._mesh = machine, sizes, mesh
        overlap = machine.stack.overlap
        chunked = mesh.tp_overlap * overlap.tp_chunked
        # By its `timing`, the share of a collective that may run beside its kernel.
        self._overlap_shares: dict[str, Num] = {
            "blocking": 0.0,
            "chunked": chunked,
            "independent": maximum(chunked, overlap.tp_backward),
            "ring": overlap.cp_ring,
            "panels": 1 - 1 / mesh.panels,  # all but the first
        }
        # A collective starts when the last of its hosts has launched it, and the latest of n is this much later.
        self._lateness = {axis: np.log2(group.size) ** 0.5 for axis, group in mesh.groups.items()}
        self._kernels, self._host_time_ratio = kernels, machine.cluster.chip.architecture.host_time_ratio
        self._collectives: dict[object, Row] = {}

    def price(self, steps: tuple[Step, ...], phase: Phase) -> list[Row]:
        """A row for each step, in order, but for the casts that run only once in a training step."""
        in_panels = {step.beside for step in steps if isinstance(step, Collective) and step.timing == "panels"}
        kernels = {
            step: self._kernel(step, phase, in_panels=step in in_panels) for step in steps if isinstance(step, Kernel)
        }
        free_s: dict[tuple[Kernel, str], Num] = {}  # of each kernel, what no collective of that part overlaps yet
        rows: list[Row] = []
        launched: set[Step] = set()
        for position, step in enumerate(steps):
            if isinstance(step, Collective):
                row = self._collective(step)
                if step.beside and step.timing != "blocking":
                    beside = kernels.get(step.beside) or self._kernels.rows[step.beside]
                    room_s = free_s.get((step.beside, row.part), beside.time_s)
                    overlapped_s = minimum(row.time_s * self._overlap_shares[step.timing], room_s)
                    row = structs.replace(row, overlapped_s=overlapped_s)
                    free_s[step.beside, row.part] = room_s - overlapped_s
            elif self.is_cached(step):
                continue
            else:  # a kernel that comes again is in a loop, which cuDNN and XLA run without the host
                row = structs.replace(kernels[step], host_s=0.0) if step in launched else kernels[step]
                launched.add(step)
            rows.append(structs.replace(row, phase=phase, position=position))
        return rows

    def links_s(self, priced: Pass) -> tuple[Num, Num]:
        """How long a pass's collectives occupy the links inside a domain, and those between domains."""
        intra_node_s: Num = 0.0
        inter_node_s: Num = 0.0
        for row in priced.rows:
            if isinstance(row.step, Collective):
                leaves_domain = self._mesh.groups[row.step.axis].leaves_domain
                intra_node_s = intra_node_s + where(leaves_domain, 0.0, row.time_s)
                inter_node_s = inter_node_s + where(leaves_domain, row.time_s, 0.0)
        return intra_node_s, inter_node_s

    def hideable_s(self, priced: Pass) -> Num:
        """The time saved by running the all-to-alls beside another micro-batch, whose kernels take about as long."""
        if "ep" not in self._mesh.groups:
            return 0.0
        gpu_s, exchange_s = priced.gpu_s, priced.parts_s["expert_parallel"]
        hidden_s = self._machine.stack.overlap.ep * minimum(exchange_s, gpu_s - exchange_s)
        return priced.time_s - smooth_max(gpu_s - hidden_s, priced.host_s)

    def _kernel(self, kernel: Kernel, phase: Phase, *, in_panels: bool) -> Row:
        row = self._kernels.rows[kernel]
        time_s, host_s = row.time_s, self._host_s(kernel)
        if in_panels and isinstance(kernel, Matmul):
            # The block of the output stays in place: each of SUMMA's panels adds to it, or reads its gradient.
            panels = self._mesh.panels
            repeated = kernel.operands[0] if phase == "backward" else kernel.operands[2] * 2
            time_s = time_s + self._pieces_s(kernel, panels, repeated)
            host_s = host_s + (panels - 1) * self._machine.stack.kernels.launch_s
        return structs.replace(row, time_s=time_s, host_s=self._launching_s(host_s, kernel.moves))

    def _launching_s(self, eager_s: Num, tensors: Iterable[Tensor]) -> Num:
        eager_s = eager_s * self._host_time_ratio
        if not self._mesh.graphs_experts and any(tensor.value.is_routed for tensor in tensors):
            return eager_s
        return where(self._mesh.graphed > 0, minimum(eager_s, GRAPH_NODE_S), eager_s)

    def _host_s(self, kernel: Kernel) -> Num:
        facts = self._machine.stack.kernels
        if isinstance(kernel, Routing):
            return facts.routing_s
        experts = self._sizes.elements(kernel.batch) if isinstance(kernel, Matmul) and kernel.grouped else 0.0
        return facts.launch_s * self._kernels.launches(kernel) + facts.expert_launch_s * experts

    def _pieces_s(self, gemm: Matmul, pieces: Num, repeated: Iterable[Tensor]) -> Num:
        """The time that a GEMM gains when it is cut into pieces, each of which moves the `repeated` tensors."""
        device, whole_s = self._machine.runtime.device, self._kernels.rows[gemm].time_s
        reread_s = (pieces - 1) * self._sizes.bytes(repeated) / device.memory_bytes_s
        return smooth_max(whole_s, reread_s) - whole_s + (pieces - 1) * device.chip.architecture.kernel_floor_s

    def extra_rows(self, program: Program, phase: Phase) -> list[Row]:
        """What the stack adds to a pass, beyond the program's own steps."""
        runtime, steps = self._machine.runtime, program.forward if phase == "forward" else program.backward
        extras = []
        if phase == "backward":
            trained = tuple(gradient.shape for gradient in program.weight_gradients if not gradient.value.frozen)
            copied_bytes = self._sizes.extent(trained) * self._machine.stack.kernels.weight_copy_bytes
            extras.append(("copies of the weights", "pointwise", copied_bytes / runtime.device.memory_bytes_s))
        if runtime.loss_chunks > 1 and (gemms := _head_gemms(steps)):
            time_s = sum((self._loss_chunks_s(gemm, program) for gemm in gemms), 0.0)
            if runtime.recomputes_logits and phase == "backward":
                time_s = time_s + sum(self._kernels.rows[gemm].time_s for gemm in _head_gemms(program.forward))
            extras.append(("chunks of the loss", "loss", time_s))
        return [
            structs.replace(Row.of(name, part, Cost(time_s, 0.0, {}, {"hbm": time_s})), phase=phase, position=at)
            for at, (name, part, time_s) in enumerate(extras, len(steps))
        ]

    def _loss_chunks_s(self, gemm: Matmul, program: Program) -> Num:
        """Each chunk of tokens reads the LM head's weights again, and adds to their gradient."""
        head = _head_weights(gemm)
        repeated = head * 2 if gemm in program.deferrable else head  # a gradient is read and written
        return self._pieces_s(gemm, self._machine.runtime.loss_chunks, repeated)

    def _collective(self, step: Collective) -> Row:
        """A block's collectives mostly repeat one another's sizes, and a gather costs what a scatter does."""
        stack, buffer, in_panels = self._machine.stack, step.buffer, step.timing == "panels"
        kind = "all_gather" if step.kind == "reduce_scatter" else step.kind
        key = (kind, step.axis, buffer.shape, buffer.value.dtype, buffer.format, in_panels)
        if key not in self._collectives:
            dispatch = self._machine.dispatch
            group, pieces = self._mesh.groups[step.axis], self._mesh.panels if in_panels else 1.0
            self._collectives[key] = collective_row(step, self._sizes, group, stack.library, dispatch, pieces)
        return structs.replace(
            self._collectives[key],
            name=f"{step.kind} of {buffer.value.name}",
            part=_AXIS_PARTS["tp" if in_panels else step.axis],
            step=step,
            host_s=self._launching_s(stack.kernels.collective_launch_s * self._lateness[step.axis], [buffer]),
        )

    def is_cached(self, step: Step) -> bool:
        """Whether it is a cast of weights that runs once a step, and not for each micro-batch."""
        return isinstance(step, Cast) and step.of_weights and self._machine.stack.kernels.caches_weight_casts


def _head_weights(gemm: Matmul) -> list[Tensor]:
    return [weight for weight in gemm.moves if weight.value.role == "weight" and "vocab" in weight.value.dims]


def _head_gemms(steps: tuple[Step, ...]) -> list[Matmul]:
    return [step for step in steps if isinstance(step, Matmul) and _head_weights(step)]
