"""From a recording to the model of a training job: the blocks of its forward pass, for one sample."""

from collections import Counter
from collections.abc import Callable, Sequence
from itertools import chain

from msgspec.structs import replace

from flopcast.base.errors import InputError
from flopcast.base.notes import Notes
from flopcast.job.schema import MAX_LAYERS
from flopcast.models.traced import FORMAT, MOST_STEPS, MOST_TRIPS, Block, Network
from flopcast.trace.attention import with_attention
from flopcast.trace.layers import Cut, cut
from flopcast.trace.record import Array, Buffer, Call, Operand, Recording, TracedGemm, readers_of
from flopcast.trace.steps import LOOKUPS, Flow, block_of

_SOFTMAX = ("_log_softmax", "_softmax", "logsumexp", "exp")


def network_of(recording: Recording) -> Network:
    notes, (calls, results) = Notes(), _forward(recording)
    if not (inputs := _batched(recording, calls)) or not any(call.is_matmul for call in calls):
        raise InputError("model: the trace has no input with a batch, or no GEMM; trace the whole network.")
    if not any(operand.is_weight for call in calls for operand in call.inputs):
        raise InputError("model: the trace has no weights; make them parameters in PyTorch, or arguments in JAX.")
    if any(call.kind == "collective" for call in calls):
        raise InputError("model: the trace has collectives, and a job adds its own; trace the model unsplit.")
    if (trips := max(call.repeats for call in calls)) > MOST_TRIPS * MAX_LAYERS:
        raise InputError(f"model: a loop of {trips:,.0f} trips is past the limit of {MOST_TRIPS:,}; shorten it.")
    samples, seq_len = inputs[0].shape[0], _length(inputs, calls)
    notes.assume("samples in the trace", samples, "the first extent of its inputs")
    calls, result, logits = _without_loss(calls, results, notes)
    parts = cut(calls)
    notes.assume("layers", len(parts.layers) * parts.trips, parts.how)

    blocks = _blocks(parts, samples, result, logits)
    _check_limits(blocks)
    distinct = list(dict.fromkeys(blocks[1:-1]))
    _warn(recording, [*parts.first, *chain(*parts.layers), *parts.last], notes)
    return Network(
        model_type="traced",
        format=FORMAT,
        name=recording.name,
        seq_len=seq_len,
        blocks=(blocks[0], *distinct, blocks[-1]),
        layers=tuple(1 + distinct.index(block) for block in blocks[1:-1]) * parts.trips,
        assumed=tuple(notes.assumed),
        warnings=tuple(notes.warnings),
    )


def _blocks(parts: Cut, samples: int, result: Operand, logits: Operand | None) -> list[Block]:
    everything = [parts.first, *parts.layers, parts.last]
    flow, readers = Flow(samples, _stacked(parts)), readers_of([call for part in everything for call in part])
    blocks = []
    for index, part in enumerate(everything):
        inside, is_last = set(part), index == len(everything) - 1
        made = (operand for call in part for operand in call.outputs)
        leaving = [x for x in made if x.array is result.array or not inside.issuperset(readers.get(x.array, ()))]
        later = next((operand for rest in everything[index + 1 :] for operand in flow.entering(rest)), result)
        blocks.append(block_of(part, leaving, later, flow, index == 0 or is_last, logits if is_last else None))
    return blocks


def _stacked(parts: Cut) -> dict[Buffer, int]:
    """The weights of which each layer takes its own slice, by a scan or an index, with the number of slices."""
    layers = len(parts.layers) * parts.trips
    sliced = (
        {x.origin for call in part for x in call.inputs if x.is_weight and x.elements * layers <= x.origin.elements}
        for part in parts.layers
    )
    return dict.fromkeys(set.intersection(*sliced), layers)


def _batched(recording: Recording, calls: list[Call]) -> list[Operand]:
    """The inputs with the commonest first extent. Positions and masks often have another, or 1."""
    read = {operand.origin for call in calls for operand in call.inputs}
    inputs = [each for each in recording.inputs if each.origin.role == "input" and each.shape and each.origin in read]
    inputs = [operand for operand in inputs if operand.dtype != "uint32"] or inputs  # a JAX random key
    counts = Counter(operand.shape[0] for operand in inputs)
    has_rows = {operand.shape[0] for operand in inputs if len(operand.shape) > 1}
    samples = max(counts, key=lambda size: (size in has_rows, counts[size], size > 1), default=0)
    return [operand for operand in inputs if operand.shape[0] == samples]


def _length(inputs: list[Operand], calls: list[Call]) -> int | None:
    """The sequence length of the tokens, or else of vectors. A convolution's input may have its channels there."""
    tokens = [operand for operand in inputs if len(operand.shape) == 2 and "int" in operand.dtype]
    first = next(call.work for call in calls if call.is_matmul)
    convolves = isinstance(first, TracedGemm) and first.form == "convolution"
    is_sequence = len(inputs[0].shape) == 3 and "float" in inputs[0].dtype and not convolves
    if tokens:
        return tokens[0].shape[1]
    return inputs[0].shape[1] if is_sequence else None


def _made_after(calls: Sequence[Call], is_start: Callable[[Call], bool]) -> set[Array]:
    """What some calls make, and all that is made from that."""
    made: set[Array] = set()
    for call in calls:
        if is_start(call) or any(operand.array in made for operand in call.inputs):
            made.update(operand.array for operand in call.outputs)
    return made


def _forward(recording: Recording) -> tuple[list[Call], list[Operand]]:
    """The network's own results, and only the calls that those need: a job derives gradients and updates itself."""
    if not recording.outputs:
        raise InputError("model: the trace returns no array; return the loss or the logits.")
    calls = with_attention(recording.calls, recording.results)
    forward, backward = (
        {call.loops[0] for call in calls if call.loops and call.is_matmul and call.phase == phase}
        for phase in ("forward", "backward")
    )
    if forward & backward:
        raise InputError("model: the trace takes gradients in a loop, and a job adds its own; trace one micro-batch.")
    later = _made_after(calls, lambda call: call.phase != "forward")
    calls = [call for call in calls if call.phase == "forward" and later.isdisjoint(x.array for x in call.inputs)]
    computed = _made_after(calls, lambda call: call.is_matmul)
    results = [operand for operand in recording.outputs if operand.array in computed]
    needed, kept = {operand.array for operand in results} or computed, []  # it may return only gradients
    for call in reversed(calls):
        if not call.outputs or any(operand.array in needed for operand in call.outputs):
            needed.update(operand.array for operand in call.inputs)
            is_lookup = call.name in LOOKUPS and call.inputs[0].is_weight
            if call.repeats:
                kept.append(replace(call, kind="kernel") if is_lookup else call)
    return kept[::-1], results


def _without_loss(
    calls: list[Call], results: list[Operand], notes: Notes
) -> tuple[list[Call], Operand, Operand | None]:
    """The calls, their result, and any logits. Stacks have their own kernels for the cross entropy of those."""
    end = max(index for index, call in enumerate(calls) if call.is_matmul) + 1
    after = _made_after(calls, lambda call: call is calls[end - 1])
    loss = next((operand for operand in results if operand.elements == 1 and operand.array in after), None)
    if results and not loss:
        logits = next((operand for operand in results if operand.elements > 1), results[0])
        notes.assume("loss", "cross entropy of the first result", "the trace has none")
        return calls, logits, logits
    last = calls[end - 1].outputs[0]
    if any(call.name in _SOFTMAX for call in calls[end:]):
        return calls[:end], last, last
    return calls, loss or last, None


def _check_limits(blocks: list[Block]) -> None:
    if (steps := max(len(block.steps) for block in blocks)) > MOST_STEPS:
        raise InputError(f"model: a block of {steps:,} steps is past the limit of {MOST_STEPS:,}; trace fewer.")
    if (trips := max(step.repeats for block in blocks for step in block.steps)) > MOST_TRIPS:
        raise InputError(f"model: a loop of {trips:,} trips is past the limit of {MOST_TRIPS:,}; shorten it.")


def _warn(recording: Recording, calls: list[Call], notes: Notes) -> None:
    notes.warnings += recording.warnings
    if any(operand.origin.role == "weight" and operand.origin.frozen for operand in recording.inputs):
        notes.warn("The trace has frozen weights, but the job counts every weight as trained.")
    if any(call.repeats > 1 for call in calls):
        notes.assume("loops", "run without the host", "as under cuDNN and XLA")
    if any(isinstance(call.work, TracedGemm) and call.work.form == "grouped" for call in calls):
        notes.warn("A traced model's experts all stay on each GPU, and active_parameters counts every one.")
