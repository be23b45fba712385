"""One block's calls as the steps of a graph: GEMMs, attention, and a pointwise op for each value that is stored."""

from collections.abc import Iterator
from typing import Any

from msgspec.structs import replace

from flopcast.graph.core import Dtype
from flopcast.models.traced import Block, Step
from flopcast.trace.fuse import chains, written_arrays
from flopcast.trace.record import FUSIBLE, Array, Attention, Buffer, Call, Operand, TracedGemm, makers_of

LOOKUPS = ("embedding", "gather")
RECIPE_MULTIPLE = 16  # the kernels of narrow formats take only sizes that are multiples of this
_DROPOUT = "native_dropout"
_SUMS = ("add", "add_any", "_to_copy", "clone", "convert_element_type", "scan")
# The gradients of these ops need none of their inputs.
_LINEAR = (*_SUMS, "sub", "neg", "cat", "concatenate", "pad", "constant_pad_nd", "copy", "sum", "mean", _DROPOUT)
# These ops are linear while only one operand has a gradient.
_BILINEAR = ("mul", "where", "select_n", "masked_fill", "index", "index_select", "gather")


class Flow:
    """What is known of the arrays so far, over all the blocks."""

    def __init__(self, samples: int, stacked: dict[Buffer, int]) -> None:
        self.samples, self.stacked = samples, stacked
        self.owned: set[Buffer] = set()  # the weights of earlier blocks
        self._varying: set[Array] = set()
        self._weights: dict[Array, tuple[Buffer, ...]] = {}

    def varies(self, operand: Operand) -> bool:
        """Whether it differs between samples. What does not, such as a table of positions, is made once a batch."""
        return operand.array in self._varying or operand.array.buffer.role == "input"

    def weights(self, operand: Operand) -> tuple[Buffer, ...]:
        """The weights from which the operand is made, if it does not vary with the sample."""
        buffer = operand.array.buffer
        return self._weights.get(operand.array, (buffer,) if buffer.role == "weight" else ())

    def follow(self, call: Call) -> bool:
        """Whether its results vary. A recurrent layer's first state is a constant, and later ones are not."""
        starts_state = call.kind == "gemm" and not all(map(self.weights, call.inputs[:2]))
        if starts_state or call.kind == "attention" or any(map(self.varies, call.inputs)):
            self._varying.update(operand.array for operand in call.outputs)
            return True
        weights = tuple(dict.fromkeys(weight for operand in call.inputs for weight in self.weights(operand)))
        self._weights |= {operand.array: weights for operand in call.outputs}
        return False

    def entering(self, calls: list[Call]) -> Iterator[Operand]:
        return (operand for call in calls for operand in call.inputs if self.varies(operand))

    def share(self, count: float) -> int:
        return max(1, -(-int(count) // self.samples))


def block_of(
    calls: list[Call],
    leaving: list[Operand],
    later: Operand,
    flow: Flow,
    is_end: bool,
    logits: Operand | None,
) -> Block:
    """`later` holds the arrays that the following block reads."""
    calls = [replace(call, kind="pointwise") if call.name == "scan" else call for call in calls if flow.follow(call)]
    carried = [operand for call in calls if call.name == "loop" for operand in call.inputs]
    calls = [call for call in calls if call.kind != "hold" or call.outputs]
    # What passes between modules stays a value of the graph: the stack's profile says whether those are fused.
    makers = makers_of(calls)
    passed = [x for call in calls for x in call.inputs if makers.get(x.array, call).scope != call.scope]
    written, _ = written_arrays(calls, chains(calls), {operand.array for operand in (*leaving, *carried, *passed)})
    steps = _Steps(flow, calls, written, is_end)
    for call in calls:
        steps.add(call)
    results = [operand for operand in leaving if operand.array in steps.index]
    output = steps.flowing(logits or max(results[::-1], key=lambda operand: operand.size_bytes, default=later))
    if logits:
        output = steps.append(Step(kind="loss", elements=1, inputs=(output,)))
    flow.owned.update(steps.weights)
    return Block(steps=tuple(steps.steps), output=output)


def _dtype(operand: Operand) -> Dtype:
    """The job's precision replaces that of the trace."""
    if operand.dtype == "bool":
        return "mask"
    return "index" if "int" in operand.dtype else "half"


class _Steps:
    def __init__(self, flow: Flow, calls: list[Call], written: set[Array], is_end: bool) -> None:
        self.steps: list[Step] = []
        self.index: dict[Array, int] = {}
        self.weights: dict[Buffer, int] = {}
        self._flow, self._makers, self._written = flow, makers_of(calls), written
        self._is_end = is_end
        self._position = {call: index for index, call in enumerate(calls)}

    def append(self, step: Step) -> int:
        self.steps.append(step)
        return len(self.steps) - 1

    def add(self, call: Call) -> None:
        if call.kind in FUSIBLE:
            for output in (operand for operand in call.outputs if operand.array in self._written):
                self._pointwise(self._chain(call), output)
        elif isinstance(work := call.work, Attention):
            heads = (self._flow.share(work.batch * count) for count in (work.heads, work.kv_heads))
            sizes = (work.queries, work.keys, *heads, work.head_dim, work.value_dim)
            inputs, mask = tuple(map(self.flowing, call.inputs[:3])), work.mask
            self._made(call, kind="attend", inputs=inputs, sizes=sizes, causal=mask.causal, window=mask.window)
        elif isinstance(work, TracedGemm):
            self._product(call, work)
        elif call.name in LOOKUPS and (table := self._weights(call.inputs[0])):
            self._made(call, kind="lookup", inputs=(self.flowing(call.inputs[1]), table[0]))
        elif call.outputs:
            self._pointwise([call], call.outputs[0])

    def flowing(self, operand: Operand) -> int:
        """The step of an array that has a value for each sample."""
        if operand.array not in self.index:
            is_data = operand.array.buffer.role == "input" or _dtype(operand) != "half"
            elements = self._flow.share(operand.elements)
            index = self.append(Step(kind="data" if is_data else "stream", elements=elements, dtype=_dtype(operand)))
            if weights := self._weights(operand):
                inputs = (index, *weights)
                sizes = tuple(self.steps[index].elements for index in inputs)
                index = self.append(Step(kind="pointwise", name="copy", elements=elements, inputs=inputs, sizes=sizes))
            self.index[operand.array] = index
        return self.index[operand.array]

    def _weights(self, operand: Operand) -> list[int]:
        buffers = self._flow.weights(operand)
        for each in (buffer for buffer in buffers if buffer not in self.weights):
            is_tied = each in self._flow.owned and each not in self._flow.stacked
            elements = max(1, each.elements // self._flow.stacked.get(each, 1))
            self.weights[each] = self.append(Step(kind="tied" if is_tied else "weight", elements=elements))
        return [self.weights[buffer] for buffer in buffers]

    def _made(self, call: Call, result: Operand | None = None, flops: float | None = None, **fields: Any) -> None:
        made = result or call.outputs[0]
        self.index[made.array] = self.append(
            Step(
                name=call.name,
                elements=self._flow.share(made.elements),
                dtype=_dtype(made),
                flops=(call.flops if flops is None else flops) / self._flow.samples,
                repeats=1 if call.name == "scan" else max(1, round(call.repeats)),
                **fields,
            )
        )

    def _product(self, call: Call, work: TracedGemm) -> None:
        flow, (left, right, *rest), m, n = self._flow, call.inputs, work.m, work.n
        if flow.weights(left) and not flow.weights(right):
            left, right, m, n = right, left, n, m
        x, weights = self.flowing(left), self._weights(right)
        biases = [weight for operand in rest for weight in self._weights(operand)]
        if not weights and work.batch % flow.samples == 0:
            sizes = (work.batch // flow.samples, m, work.k, n)
        else:
            sizes = (work.batch, flow.share(m), work.k, n)
        if weights and work.form != "convolution":
            precise = self._is_end or bool(work.k % RECIPE_MULTIPLE or n % RECIPE_MULTIPLE)
            self._made(call, kind="linear", inputs=(x, *weights, *biases), sizes=sizes, precise=precise)
        else:
            self._made(call, kind="product", inputs=(x, *(weights or [self.flowing(right)]), *biases), sizes=sizes)

    def _chain(self, last: Call) -> list[Call]:
        """The calls that make a value from others that are stored, in running order."""
        members, waiting = {last}, [last]
        while waiting:
            for operand in waiting.pop().inputs:
                maker = self._makers.get(operand.array)
                if maker and maker.kind in FUSIBLE and operand.array not in self._written and maker not in members:
                    members.add(maker)
                    waiting.append(maker)
        return sorted(members, key=self._position.__getitem__)

    def _pointwise(self, chain: list[Call], result: Operand) -> None:
        flow, reads = self._flow, dict[int, int]()
        inside = {operand.array for call in chain for operand in call.outputs}
        for operand in (read for call in chain for read in call.inputs if read.array not in inside):
            for index in [self.flowing(operand)] if flow.varies(operand) else self._weights(operand):
                elements = flow.share(operand.elements) if flow.varies(operand) else operand.elements
                reads[index] = min(self.steps[index].elements, reads.get(index, 0) + max(1, elements))
        if not reads:
            reads[self.flowing(result)] = 1

        def is_linear(call: Call) -> bool:
            moving = sum(_dtype(x) == "half" and (flow.varies(x) or bool(flow.weights(x))) for x in call.inputs)
            return call.name in _LINEAR or (call.name in _BILINEAR and moving < 2)

        saves: tuple[str, ...] = ("inputs",) if not all(map(is_linear, chain)) and _dtype(result) == "half" else ()
        if any(call.name == _DROPOUT for call in chain):
            saves += ("mask",)
        is_sum = all(call.name in _SUMS for call in chain) and {*reads.values()} == {flow.share(result.elements)}
        fields = {"inputs": tuple(reads), "sizes": tuple(reads.values()), "saves": saves, "is_sum": is_sum}
        self._made(chain[-1], result, sum(call.flops for call in chain), kind="pointwise", **fields)
