"""Which of a result's defaults matter enough to stand beside its answer."""

from collections.abc import Sequence

MOST_CHARS = 200  # three lines of a terminal
# The defaults that move an answer most when they are wrong, and that a reader can check, in the order shown.
_WEIGHTY = (
    *("model", "the dataset", "system.gpu", "system.gpus", "layout", "links in a node", "system.gpu.architecture"),
    *("kernels", "software", "GEMMs of 32 bits", "GEMMs and convolutions of 32 bits"),
    *("train.precision", "train.weight_dtype", "serve.weights", "serve.kv_cache", "kernel.dtype", "kernel.pass"),
    *("rl.oversampling", "rl.longest_response", "rl.response_spread", "rl.steps", "serve.length_spread"),
    *("train.seq_len", "train.global_batch", "train.tokens", "train.examples", "train.epochs", "train.packing"),
    *("train.text_len", "train.target_len", "train.image_size", "serve.image_size", "train.audio_s", "serve.audio_s"),
    *("train.lengths.spread", "lengths", "multi-token prediction", "expert load", "serve.prefix_hit_rate"),
    *("likely range", "not set"),
)
_NETWORK = ("system.scale_out", "system.scale_out_gbps_per_gpu")


def key_assumptions(assumed: Sequence[str]) -> list[str]:
    """All of a few. Of many, the weightiest that fit; the network counts only where the job uses its NICs."""
    fields = {note: _field_of(note) for note in assumed if not _is_routine(note)}
    if sum(map(len, assumed)) <= MOST_CHARS:
        return list(fields)
    order = _WEIGHTY + _NETWORK if "NICs" in fields.values() else _WEIGHTY
    chosen = sorted((note for note in fields if fields[note] in order), key=lambda note: order.index(fields[note]))
    while len(chosen) > 1 and sum(map(len, chosen)) > MOST_CHARS:
        chosen.pop()
    return chosen


def _field_of(note: str) -> str:
    """The note of one phase has that phase's name before its field."""
    first, *others = note.split(": ")
    return others[0] if len(others) > 1 and first not in _WEIGHTY else first


def _is_routine(note: str) -> bool:
    """Weights in 16 bits, the figures of a GPU's architecture, or the full form of its name, as in the heading."""
    if (field := _field_of(note)) == "train.weight_dtype":
        return "train.weight_dtype: fp32 (" not in note
    return field == "system.gpu" and (" as usual for " in note or " (for " in note)
