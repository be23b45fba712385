"""A job's dataset: its examples' lengths, what is cut, and how the rest is batched."""

import math
import re
from typing import NamedTuple

import numpy as np
from msgspec import structs

from flopcast.base.errors import InputError
from flopcast.base.notes import Notes
from flopcast.base.num import Array
from flopcast.job.edit import is_mean_length
from flopcast.job.schema import Length, Lengths, Train
from flopcast.job.validate import checked_value
from flopcast.models.flops import model_flops
from flopcast.models.model import Model
from flopcast.workloads.training.batching import (
    MOST_ROWS,
    PAIRED,
    Batching,
    mean_example,
    mega_batch_rows,
    row_tokens,
    top_z,
)

UNCOUNTED_EXAMPLES = 10**6  # stands in for a count that is not given, to find the longest example
MANY_CUT = 0.05  # the share of cut examples that is worth a warning
USUAL_SPREAD = 0.8  # a judgement, for instructions and chats: one example in a hundred is four times the mean
_NORMAL = np.linspace(-6, 6, 2401)


class Dataset(NamedTuple):
    batching: Batching | None = None  # without one, every sequence is seq_len tokens
    epoch_tokens: float | None = None
    cut_share: float | None = None  # of the examples, those that are longer than seq_len


def with_dataset(train: Train, model: Model, gpus: int, notes: Notes, *, dense_mask: bool) -> tuple[Dataset, Train]:
    """The resolved job has a file's lengths as a histogram, and so runs without the file."""
    if train.lengths is None:
        if train.examples:
            way_out = "give their mean in tokens (--lengths 600), or a file of them (--lengths lengths.csv)"
            raise InputError(f"train.lengths: missing; train.examples needs the examples' lengths, so {way_out}.")
        return Dataset(), train
    _check(train, model)
    given = _resolved_lengths(train.lengths, train, notes)
    lengths, counts = _histogram(given)
    train = _with_defaults(structs.replace(train, lengths=given), int(counts.sum()) if given.tokens else None, notes)
    shares, examples = counts / counts.sum(), train.examples or UNCOUNTED_EXAMPLES
    if train.packing == "wrapped":
        return Dataset(None, train.examples * float(lengths @ shares) if train.examples else None, 0.0), train

    # A reward model's longest pair is seq_len too, since a dataset with longer pairs has some that just fit.
    longest = min(train.seq_len, _longest(given, lengths, counts, examples, notes))
    cut_share, kept_share = float(shares[lengths > train.seq_len].sum()), 1.0
    if train.objective == "reward":  # TRL leaves such pairs out
        if not (is_kept := lengths <= train.seq_len).any():
            raise InputError(f"train.seq_len: every pair is longer than {train.seq_len:,}, and is left out; raise it.")
        lengths, shares, kept_share = lengths[is_kept], shares[is_kept] / shares[is_kept].sum(), 1 - cut_share
    if cut_share >= MANY_CUT:
        fate = "left out" if train.objective == "reward" else "cut"
        notes.warn(f"{cut_share:.0%} of the examples are longer than train.seq_len {train.seq_len:,}, and are {fate}.")
    global_batch = int(train.global_batch or 0)
    flops = model_flops(model, train.seq_len)
    batching = Batching(
        lengths=tuple(lengths.tolist()),
        shares=tuple(shares.tolist()),
        longest=longest,
        shorter_share=given.shorter_share,
        seq_len=train.seq_len,
        global_batch=global_batch,
        packing=bool(train.packing),
        padding=train.padding or "longest",
        multiple=train.pad_to_multiple_of or 1,
        sorted_rows=mega_batch_rows(max(1, global_batch // gpus), examples) if train.group_by_length else 0,
        dense_mask=dense_mask,
        drawn_examples=examples * (train.epochs or 1),
        attention_ratio=flops.attention / flops.matmul / train.seq_len,
    )
    if train.packing:
        notes.assume("packed sequences", f"{row_tokens(batching) / train.seq_len:.1%} full", "best-fit decreasing")
    epoch_tokens = train.examples * kept_share * mean_example(batching)[0] if train.examples else None
    if train.packing == "unmasked":  # the padding that ends each sequence runs as its tokens do
        return Dataset(None, epoch_tokens and epoch_tokens * train.seq_len / row_tokens(batching), cut_share), train
    return Dataset(batching, epoch_tokens, cut_share), train


def _check(train: Train, model: Model) -> None:
    tower = model.spec.main
    if model.is_traced or model.has_target or tower.conditioning or tower.embedding.patch:
        raise InputError("train.lengths: covers only models of one sequence of text; leave it out.")
    if train.packing and train.objective in (*PAIRED, "kto"):
        raise InputError(f"train.packing: {train.objective} scores whole examples, which are not packed; leave it out.")
    if (train.global_batch or 0) > MOST_ROWS:
        raise InputError(f"train.global_batch: past the limit of {MOST_ROWS:,} for a job with lengths; lower it.")


def lengths_in(mean_or_path: str, seq_len: int, notes: Notes) -> Lengths:
    if is_mean_length(mean_or_path):
        has_decimals = re.fullmatch(r"\d+\.(\d\d?|\d{4,})", mean_or_path)  # 1.200 could also be 1,200
        mean = round(min(float(mean_or_path), 1e18)) if has_decimals else mean_or_path
        return Lengths(mean=checked_value(mean, Length, "train.lengths"))
    from flopcast.workloads.training.lengths_file import read_lengths

    return read_lengths(mean_or_path, seq_len, notes)


def _resolved_lengths(given: str | Lengths, train: Train, notes: Notes) -> Lengths:
    if isinstance(given, str):
        given = lengths_in(given, train.seq_len, notes)
    if given.mean and not given.tokens:
        spread = notes.default("train.lengths.spread", given.spread, USUAL_SPREAD, "their deviation over the mean")
        given = structs.replace(given, spread=spread)
    if train.objective in PAIRED:
        share = notes.default("train.lengths.shorter_share", given.shorter_share, 1.0, "a pair is equally long")
        return structs.replace(given, shorter_share=share)
    if given.shorter_share is not None:
        raise InputError("train.lengths: are those of pairs; set train.objective to dpo or reward, or give one length.")
    return given


def _with_defaults(train: Train, listed: int | None, notes: Notes) -> Train:
    if not (train.tokens or train.steps):
        examples = notes.default("train.examples", train.examples, listed, "as listed") if listed else train.examples
        epochs = notes.default("train.epochs", train.epochs, 1.0) if examples else train.epochs
        train = structs.replace(train, examples=examples, epochs=epochs)
    packing = notes.default("train.packing", train.packing, False)
    is_filled = packing in ("wrapped", "unmasked")
    padding = train.padding if is_filled else notes.default("train.padding", train.padding, "longest")
    return structs.replace(train, packing=packing, padding=padding)


def _log_spread(spread: float) -> float:
    return math.sqrt(math.log1p(spread**2))


def _histogram(given: Lengths) -> tuple[Array, Array]:
    """The distinct lengths, ascending, and the weight of each."""
    if given.tokens and given.mean is None and given.spread is None:
        lengths, counts = np.array(given.tokens), np.array(given.counts or [1] * len(given.tokens))
        if len(counts) != len(lengths):
            raise InputError(f"train.lengths.counts: has {len(counts):,} items; give one for each of {len(lengths):,}.")
    elif given.mean and given.spread is not None and not (given.tokens or given.counts):
        sigma = _log_spread(given.spread)
        lengths = np.maximum(1, np.rint(given.mean * np.exp(sigma * _NORMAL - sigma**2 / 2))).astype(np.int64)
        counts = np.exp(-(_NORMAL**2) / 2)
    else:
        raise InputError("train.lengths: give one of a file, a list of `tokens`, and a `mean` with any `spread`.")
    distinct, position = np.unique(lengths, return_inverse=True)
    return distinct, np.bincount(position, counts)


def _longest(given: Lengths, lengths: Array, counts: Array, examples: int, notes: Notes) -> int:
    """Lengths that were not seen are taken to be lognormal, so a larger dataset has a longer tail."""
    if given.mean:
        sigma = _log_spread(given.spread or 0)
        notes.assume("lengths", "lognormal", "a file of lengths gives the real ones")
        return max(given.mean, math.ceil(given.mean * math.exp(sigma * top_z(examples) - sigma**2 / 2)))
    if examples <= (listed := counts.sum()):
        return int(lengths[-1])
    notes.assume("lengths", f"a sample of {listed:,.0f}", "the longest example is extrapolated from it")
    sigma = math.sqrt(np.cov(np.log(lengths), aweights=counts, ddof=0))
    return round(int(lengths[-1]) * math.exp(sigma * (top_z(examples) - top_z(listed))))
