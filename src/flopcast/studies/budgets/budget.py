"""A budget as GPUs and days, and the training job that spends it on a shape."""

import math
from collections.abc import Mapping
from typing import Annotated, Any, NamedTuple

from msgspec import Meta

from flopcast.base.errors import InputError
from flopcast.base.notes import Notes
from flopcast.base.num import DAY_S
from flopcast.hardware.catalogue import load_chip
from flopcast.job.edit import edited, field_of, plain, with_fields
from flopcast.job.schema import Count, Degree, Job, Length, Serve
from flopcast.job.validate import checked, checked_value, with_plain_keys
from flopcast.studies.budgets.shapes import Shape
from flopcast.workloads.training.search.variants import rungs

Days = Annotated[float, Meta(ge=1e-3, le=1e4)]
USUAL_DAYS, USUAL_SEQ_LEN, USUAL_VOCAB = 30.0, 4096, 32768
ROUGH_MFU = 0.4  # only sets the batch, and where the walk over sizes starts
MOST_GPUS_A_SEQUENCE = 8
_OTHER_LENGTHS = ("train.steps", "train.examples", "train.epochs")
_NOT_PRETRAINING = ("train.lora_rank", "train.objective", "rl", "phases", "kernel")


class Budget(NamedTuple):
    job: Job  # with its GPUs and its batch, but a placeholder for the model
    serve: Serve  # the requests that the model will answer
    days: float
    vocab: int
    rough_flops_s: float  # of one GPU

    @property
    def gpus(self) -> int:
        return self.job.system.gpus or 1

    @property
    def gpu_s(self) -> float:
        return self.gpus * self.days * DAY_S


def budget_of(raw: Job | Mapping[str, Any], days: object, dollars: object, notes: Notes) -> Budget:
    raw = with_fields(plain(raw), {})
    for field in (*_OTHER_LENGTHS, *_NOT_PRETRAINING):
        if field_of(raw, field) is not None:
            way_out = "leave it out, or use `search`"
            raise InputError(f"{field}: `plan` chooses a pre-training run and its length; {way_out}.")
    vocab = _vocab(field_of(raw, "model"), notes)
    seq_len = notes.default("train.seq_len", field_of(raw, "train.seq_len"), USUAL_SEQ_LEN)
    serve = checked(field_of(raw, "serve") or {}, Serve, "serve")
    job = edited(raw, {"model": Shape(256, 1, vocab).config(1), "train.seq_len": seq_len, "serve": None})
    gpus, run_days = _gpus_and_days(job, checked_value(days, Days | None, "days"), dollars, notes)
    chip = load_chip(job.system.gpu, Notes())[0]
    rough_flops_s = ROUGH_MFU * chip.peak_flops_s[chip.half_unit]
    fields = {"system.gpus": gpus}
    assert job.train
    if not (job.train.global_batch or job.train.batch_tokens):
        batch = _batch(gpus * run_days * DAY_S * rough_flops_s, gpus, job.train.seq_len)
        fields["train.global_batch"] = notes.default("train.global_batch", None, batch, "by DeepSeek LLM's law, 2024")
    return Budget(edited(job, fields), serve, run_days, vocab, rough_flops_s)


def _vocab(model: object, notes: Notes) -> int:
    if not isinstance(model, Mapping):
        model = {"name": model} if model else {}
    keys = with_plain_keys(model, "model", levels=0)
    given = checked_value(keys.pop("vocab_size", None), Length | None, "model.vocab_size")
    if keys:
        raise InputError("model: `plan` chooses it, and takes only model.vocab_size; use `train` for your own model.")
    return int(notes.default("model.vocab_size", given, USUAL_VOCAB, "near that of the built-in laws' runs"))


def _gpus_and_days(job: Job, days: float | None, dollars: object, notes: Notes) -> tuple[int, float]:
    gpus, price = job.system.gpus, job.system.usd_per_gpu_hour
    usd = checked_value(dollars.strip("$ ") if isinstance(dollars, str) else dollars, Count | None, "dollars")
    if usd is None:
        if gpus is None or days is None:
            raise InputError("budget: missing; give --gpus and --days, or --dollars and --price.")
        return gpus, days
    if not price:
        raise InputError("system.usd_per_gpu_hour: missing; dollars need the price of a GPU-hour (--price 2.5).")
    gpu_days = usd / price / 24
    if gpus is None:
        days = notes.default("days", days, USUAL_DAYS, "at most")
        least = checked_value(math.ceil(gpu_days / days), Degree, "the GPUs that this budget buys")
        rounded = min(count for count in rungs(1, 2 * least, per_doubling=2) if count >= least and _is_round(count))
        gpus = notes.default("system.gpus", None, rounded, f"a round count that spends it within {days:g} days")
    paid_days = checked_value(gpu_days / gpus, Days, f"the days that ${usd:,} buy on {gpus:,} GPUs")
    if job.system.gpus and days:
        notes.assume("the budget", "the days" if days < paid_days else "the dollars", "which run out first")
    return gpus, min(paid_days, days or math.inf)


def _is_round(gpus: int) -> bool:
    return gpus % 8 == 0 or gpus in (1, 2, 4)


def _batch(flops: float, gpus: int, seq_len: int) -> int:
    """0.292 x FLOPs^0.3271 tokens (DeepSeek LLM, equation 1), to a power of two of sequences for each GPU."""
    doublings = round(math.log2(0.292 * flops**0.3271 / seq_len / gpus))
    return int(gpus * max(2.0**doublings, 1 / math.gcd(gpus, MOST_GPUS_A_SEQUENCE)))
