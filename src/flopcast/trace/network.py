"""From a recording to the model of a training job: the blocks of its forward pass, for one sample."""

from msgspec.structs import replace

from flopcast.errors import InputError
from flopcast.job.schema import MAX_LAYERS
from flopcast.models.traced import FORMAT, MOST_STEPS, MOST_TRIPS, Block, Network
from flopcast.notes import Notes
from flopcast.trace.attention import with_attention
from flopcast.trace.layers import Cut, cut
from flopcast.trace.record import Array, Buffer, Call, Operand, Product, Recording, readers_of
from flopcast.trace.steps import LOOKUPS, Flow, block_of

_SOFTMAX = ("_log_softmax", "_softmax", "logsumexp", "exp")


def network_of(recording: Recording) -> Network:
    notes, calls = Notes(), _forward(recording)
    sample = next((each for each in recording.inputs if each.origin.role == "input" and each.shape), None)
    if sample is None or not any(call.is_matmul for call in calls):
        raise InputError("model: the trace has no input with a batch, or no matrix product; trace the whole network.")
    if any(call.kind == "collective" for call in calls):
        raise InputError("model: the trace has collectives, and a job adds its own; trace the model unsplit.")
    if (trips := max(call.repeats for call in calls)) > MOST_TRIPS * MAX_LAYERS:
        raise InputError(f"model: a loop of {trips:,.0f} trips is past the limit of {MOST_TRIPS:,}; shorten it.")
    notes.assume("samples in the trace", sample.shape[0], "the first extent of its first input")
    calls, logits = _without_loss(calls, recording, notes)
    parts = cut(calls)
    notes.assume("layers", len(parts.layers) * parts.trips, parts.how)

    blocks = _blocks(parts, sample.shape[0], logits or recording.outputs[0], logits)
    _check_limits(blocks)
    distinct = list(dict.fromkeys(blocks[1:-1]))
    _warn(recording, calls, notes)
    is_sequence = len(sample.shape) == (2 if "int" in sample.dtype else 3)
    return Network(
        model_type="traced",
        format=FORMAT,
        name=recording.name,
        seq_len=sample.shape[1] if is_sequence else None,
        blocks=(blocks[0], *distinct, blocks[-1]),
        layers=tuple(1 + distinct.index(each) for each in blocks[1:-1]) * parts.trips,
        assumed=tuple(notes.assumed),
        warnings=tuple(notes.warnings),
    )


def _blocks(parts: Cut, samples: int, result: Operand, logits: Operand | None) -> list[Block]:
    everything = [parts.first, *parts.layers, parts.last]
    flow, readers = Flow(samples, _stacked(parts)), readers_of([call for part in everything for call in part])
    blocks = []
    for index, part in enumerate(everything):
        inside, is_last = set(part), index == len(everything) - 1
        made = (each for call in part for each in call.outputs)
        leaving = [x for x in made if x.array is result.array or not inside.issuperset(readers.get(x.array, ()))]
        later = next((each for rest in everything[index + 1 :] for each in flow.entering(rest)), result)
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


def _forward(recording: Recording) -> list[Call]:
    """Only what the results need: a job derives the backward pass, and what that keeps."""
    calls = [each for each in with_attention(recording.calls, recording.results) if each.phase == "forward"]
    needed: set[Array] = {each.array for each in recording.outputs}
    gives_gradients = not any(each.array in needed for call in calls for each in call.outputs)
    kept = []
    for call in reversed(calls):
        if gives_gradients or not call.outputs or any(each.array in needed for each in call.outputs):
            needed.update(each.array for each in call.inputs)
            is_lookup = call.name in LOOKUPS and call.inputs[0].is_weight
            kept += [replace(call, kind="kernel") if is_lookup else call] * bool(call.repeats)
    return kept[::-1]


def _without_loss(calls: list[Call], recording: Recording, notes: Notes) -> tuple[list[Call], Operand | None]:
    """Stacks have their own kernels for the cross entropy, so it becomes the op that built-in models end in."""
    if not recording.outputs:
        raise InputError("model: the trace returns no array; return the loss or the logits.")
    if (result := recording.outputs[0]).elements > 1:
        notes.assume("loss", "cross entropy of the first result", "the trace has none")
        return calls, result
    end = max(index for index, call in enumerate(calls) if call.is_matmul) + 1
    if any(call.name in _SOFTMAX for call in calls[end:]):
        return calls[:end], calls[end - 1].outputs[0]
    return calls, None


def _check_limits(blocks: list[Block]) -> None:
    if (steps := max(len(each.steps) for each in blocks)) > MOST_STEPS:
        raise InputError(f"model: a block of {steps:,} steps is past the limit of {MOST_STEPS:,}; trace fewer.")
    if (trips := max(step.repeats for each in blocks for step in each.steps)) > MOST_TRIPS:
        raise InputError(f"model: a loop of {trips:,} trips is past the limit of {MOST_TRIPS:,}; shorten it.")


def _warn(recording: Recording, calls: list[Call], notes: Notes) -> None:
    notes.warnings += recording.warnings
    if any(each.origin.role == "weight" and each.origin.frozen for each in recording.inputs):
        notes.warn("The trace has frozen weights, but the job counts every weight as trained.")
    if any(isinstance(call.work, Product) and call.work.form == "grouped" for call in calls):
        notes.warn("A traced model's experts all stay on each GPU, and active_parameters counts every one.")
