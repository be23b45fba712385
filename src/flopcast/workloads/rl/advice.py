"""An RL search with its advice: what a change to the run would gain or, when nothing fits, what would make it fit."""

import time
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from msgspec import structs

from flopcast.base.errors import InputError
from flopcast.job.edit import Fields, edited, field_of
from flopcast.job.schema import MAX_GPUS, Job, Top
from flopcast.job.validate import checked_job, checked_value
from flopcast.results.effects import with_input_warnings
from flopcast.workloads.rl.forecast import prediction_of
from flopcast.workloads.rl.resolve import Loop, resolve
from flopcast.workloads.rl.result import RlChange, RlPrediction, RlSearchResult
from flopcast.workloads.rl.search import Search

MOST_DOUBLINGS = 7  # of the GPUs
LORA_RANK = 32
LARGE_BATCH = 1024  # of one replica, as by default in vLLM on an H100
LEAST_SPEEDUP = 1.03  # for a setting to be worth listing
_ARRANGED = ("rl.colocated", "rl.generation_gpus", "plan.dp", "plan.shard_group")  # they depend on the GPUs' split


class Change(NamedTuple):
    words: str
    fields: Fields
    freed: tuple[str, ...] = ()  # left to the search again
    keeps_training: bool = False  # the trainer's priced layouts still hold


def search_rl(raw: Job | Mapping[str, Any], top: int) -> RlSearchResult:
    started_s, job = time.perf_counter(), checked_job(raw)
    top = checked_value(top, Top, "top")
    if job.rl and job.rl.algorithm == "ppo" and job.rl.padded_critic is None:  # padding never pays
        job = edited(job, {"rl.padded_critic": False})
    search = Search(loop := resolve(job), is_strict=True)
    ranked = search.ranked()
    same = structs.replace(job, model=loop.job.model)  # so that no change reads the model's file again
    plans = [prediction_of(each) for each in ranked[:top] if each.fits and each.is_tight == ranked[0].is_tight]
    advice: dict[str, Any]
    if plans:
        advice = {"gains": _gains(same, search, plans[0])}
    else:
        fixes = (_first_that_fits(same, changes) for changes in _savings(same, loop))
        advice = {
            "closest": prediction_of(ranked[0]),
            "fixes": sorted(filter(None, fixes), key=lambda fix: fix.gpu_hours or 0),
        }
    seconds = time.perf_counter() - started_s
    found = RlSearchResult(plans=plans, **advice, layouts=search.layouts, seconds=seconds, warnings=[])
    return with_input_warnings(job, found)


def _gains(job: Job, search: Search, best: RlPrediction) -> list[RlChange]:
    """Changes to what the run learns are listed even if they gain nothing, since people ask about them."""

    def tried(changes: Iterable[Change]) -> Iterator[RlChange]:
        return filter(None, (_best_after(job, each, best, search if each.keeps_training else None) for each in changes))

    settings = (gain for gain in tried(_other_settings(job, search.loop)) if (gain.speedup or 0) >= LEAST_SPEEDUP)
    return sorted((*tried(_trade_offs(search.loop)), *settings), key=lambda gain: gain.step_time_s or 0)


def _best_after(
    job: Job, change: Change, before: RlPrediction | None = None, like: Search | None = None
) -> RlChange | None:
    try:
        changed = edited(job, dict.fromkeys(change.freed) | dict(change.fields))
        best = Search(resolve(changed), like.trainers if like else None, is_strict=True).ranked()[0]
    except InputError:  # such as a format that the GPU lacks
        return None
    if not best.fits or (best.is_tight and not (before and before.memory_is_tight)):
        return None
    settings = [f"{field}={str(value).lower()}" for field, value in change.fields.items()]
    settings += [f"{field}=null" for field in change.freed if field_of(job, field) is not None]
    speedup = before.step_time_s / best.step_s if before and before.step_time_s else None
    return RlChange(**structs.asdict(prediction_of(best)), change=change.words, settings=settings, speedup=speedup)


def _first_that_fits(job: Job, changes: Iterable[Change]) -> RlChange | None:
    return next(filter(None, (_best_after(job, change) for change in changes)), None)


def _trade_offs(loop: Loop) -> Iterator[Change]:
    rl, cap = loop.rl, _round_down(loop.responses.longest // 2)
    if cap > loop.responses.mean:
        yield _capped(loop, cap)
    lag = 2 * loop.lag or 1
    yield Change(
        f"{lag} step{'s' if lag > 1 else ''} off-policy",
        {"rl.steps_off_policy": lag},
        _ARRANGED,
        keeps_training=not loop.job.plan.dp,
    )
    if (rl.generation_weights or loop.train.precision or "bf16") in ("bf16", "fp16"):
        yield Change("fp8 rollouts", {"rl.generation_weights": "fp8"}, keeps_training=True)
    if rl.generation_kv_cache in (None, "bf16", "fp16"):
        yield Change("an fp8 KV cache", {"rl.generation_kv_cache": "fp8"}, keeps_training=True)


def _other_settings(job: Job, loop: Loop) -> Iterator[Change]:
    rl = loop.rl
    assert job.rl
    yield from _other_trainer(job, loop)
    if job.rl.engine_sleeps is None and not (loop.lag or rl.generation_gpus or rl.colocated is False):
        yield Change("an engine that never sleeps", {"rl.engine_sleeps": False}, keeps_training=True)
    if loop.serves_adapters:
        yield Change("merged adapters", {"rl.merge_lora": True}, keeps_training=True)
    if loop.train.lora_rank and rl.trainer == "fsdp" and loop.train.sharding_library in (None, "fsdp"):
        yield Change("FSDP2", {"train.sharding_library": "fsdp2"})
    if (size := rl.max_batch_size or loop.framework.max_batch_size) and size < min(LARGE_BATCH, loop.generated):
        yield Change(f"{LARGE_BATCH:,} rollouts at once", {"rl.max_batch_size": LARGE_BATCH}, keeps_training=True)
    if rl.generation_cuda_graphs is False:
        yield Change("CUDA graphs in the engine", {"rl.generation_cuda_graphs": True}, keeps_training=True)
    if rl.padded:
        yield Change("batches without padding", {"rl.padded": False})
    if rl.padded_critic and rl.algorithm == "ppo":
        yield Change("a critic without padding", {"rl.padded_critic": False})


def _other_trainer(job: Job, loop: Loop) -> Iterator[Change]:
    assert job.rl
    if job.rl.trainer is None and loop.rl.trainer == "fsdp" and job.plan.zero is None:
        yield Change("the Megatron trainer", {"rl.trainer": "megatron"})


def _savings(job: Job, loop: Loop) -> Iterator[Iterable[Change]]:
    """Each kind of change, from its mildest form on."""
    gpus, longest = loop.cluster.gpus, loop.responses.longest
    counts = (gpus << times for times in range(1, MOST_DOUBLINGS + 1) if gpus << times <= MAX_GPUS)
    yield (Change(f"{count:,} GPUs", {"system.gpus": count}, _ARRANGED[1:]) for count in counts)
    caps = (_round_down(longest >> times) for times in (1, 2, 3))
    yield (_capped(loop, cap) for cap in caps if cap > loop.responses.mean)
    yield _other_trainer(job, loop)
    if not loop.train.lora_rank:
        yield [Change(f"LoRA of rank {LORA_RANK}", {"train.lora_rank": LORA_RANK})]
    if loop.job.plan.offload is None:
        if loop.rl.trainer == "megatron":
            yield [Change("the optimizer on the host", {"plan.offload": "optimizer"})]
        else:
            yield [Change("the trainer's weights and optimizer on the host", {"plan.offload": "parameters"})]
    given = [f"plan.{name}" for name, value in structs.asdict(loop.job.plan).items() if value is not None]
    engine = ("generation_tp", "gpu_memory_utilization", "offload_between_phases", "micro_batch_tokens")
    if given := given + [f"rl.{name}" for name in engine if getattr(loop.rl, name) is not None]:
        yield [Change("leaving the layout to the search", {}, tuple(given))]


def _capped(loop: Loop, cap: int) -> Change:
    """A cap cuts the longest responses, and so lowers the mean too."""
    fields = {"rl.longest_response": cap, "rl.response_len": loop.responses.capped(cap).mean}
    return Change(f"a cap of {cap:,} tokens", fields)


def _round_down(tokens: int) -> int:
    """To the two leading bits, as 12,288 or 16,384."""
    spare_bits = max(0, tokens.bit_length() - 2)
    return tokens >> spare_bits << spare_bits
