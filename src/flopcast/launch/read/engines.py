"""The flags of vLLM (vllm/engine/arg_utils.py) and of SGLang (sglang/srt/arg_groups), with their defaults."""

import json
import re
from typing import Any

from flopcast.errors import InputError, quoted
from flopcast.hardware.catalogue import load_chip
from flopcast.job.edit import with_fields
from flopcast.job.schema import Length, Share
from flopcast.job.validate import checked_value
from flopcast.launch.draft import Draft
from flopcast.launch.options import Options, Words
from flopcast.launch.read.checkpoints import put_checkpoint, weights_of
from flopcast.launch.read.common import Signed
from flopcast.models.published import UNKNOWN, format_in_name
from flopcast.notes import Notes
from flopcast.num import GIB

_HALVES = {"auto": None, "bfloat16": "bf16", "bf16": "bf16", "half": "fp16", "float16": "fp16", "fp16": "fp16"}
_CACHES = _HALVES | dict.fromkeys(("fp8", "fp8_e4m3", "fp8_e5m2", "fp8_ds_mla"), "fp8")
_METHODS = {"experts_int8": "int8", "moe_wna16": "int4", "bitsandbytes": "int4"}
VLLM_MEMORY_SHARE = 0.92
# By the least memory in GiB: vLLM's tokens and requests of a step, and SGLang's tokens.
_VLLM_LIMITS = {160: (16384, 1024), 70: (8192, 1024), 0: (2048, 256)}
_SGLANG_CHUNKS = {160: 16384, 60: 8192, 20: 4096, 0: 2048}


def read_vllm(options: Options, draft: Draft) -> None:
    draft.job["software"] = "vllm"
    _read_engine(options, draft, "--model --model-tag")
    tp, pp = options.degree("--tensor-parallel-size -tp"), options.degree("--pipeline-parallel-size -pp")
    dp, spreads = options.degree("--data-parallel-size -dp"), options.switch("--enable-expert-parallel -ep")
    if _has_experts(draft):  # its data-parallel ranks are one engine, which shares the experts
        _put_degrees(draft, 1, dp * tp, pp, ep=dp * tp if spreads else 1, attention_ranks=dp)
    else:
        _put_degrees(draft, dp, tp, pp)
    memory_gib, is_a100 = _gpu(draft)
    tokens, size = next(each for least, each in _VLLM_LIMITS.items() if memory_gib * (not is_a100) >= least)
    decoder = draft.decoder()
    longest = decoder.max_seq_len if decoder else None
    size = options.size("--max-num-seqs", size if memory_gib else None)
    draft.put(
        "serve",
        max_batch_tokens=_length(options, "--max-num-batched-tokens", max(tokens, size) if memory_gib else None),
        max_batch_size=size,
        max_model_len=_length(options, "--max-model-len", longest),
        gpu_memory_utilization=options.get("--gpu-memory-utilization", Share, VLLM_MEMORY_SHARE),
    )
    drafts = _table(options, "--speculative-config -sc")
    count = drafts.get("num_speculative_tokens") or options.size(
        "--num-speculative-tokens --spec-tokens --speculative-config.num_speculative_tokens"
    )
    if drafts and not count:
        draft.need("serve.draft_tokens", None, "the draft model's config sets it")
    _put_drafts(draft, count, bool(drafts))
    if drafts and not re.search("mtp|eagle", str(drafts.get("method"))):  # drafts of another cost
        options.unread("--speculative-config", "-sc")
    if options.switch("--enable-prefix-caching", True):
        _note_prefixes(draft)


def read_sglang(options: Options, draft: Draft) -> None:
    draft.job["software"] = "sglang"
    _read_engine(options, draft, "--model-path --model")
    tp, pp = (
        options.degree("--tp-size --tensor-parallel-size --tp"),
        options.degree("--pp-size --pipeline-parallel-size"),
    )
    dp, ranks = options.degree("--dp-size --data-parallel-size --dp"), options.degree("--attn-dp-size")
    ranks = options.size("--attention-data-parallel-size") or ranks
    if options.switch("--enable-dp-attention"):  # before 1.0
        dp, ranks = 1, dp
    ep = options.degree("--ep-size --expert-parallel-size --ep")
    if options.switch("--enable-ep-moe --enable-deepep-moe") or options.word("--moe-a2a-backend") not in ("", "none"):
        ep = tp
    if _has_experts(draft):
        _put_degrees(draft, dp, tp, pp, ep=ep, attention_ranks=ranks)
    else:
        _put_degrees(draft, dp * ranks, max(1, tp // ranks), pp)
    memory_gib, _ = _gpu(draft)
    usual = next(each for least, each in _SGLANG_CHUNKS.items() if memory_gib >= least) if memory_gib else None
    chunk, size = options.get("--chunked-prefill-size", Signed, usual), options.size("--max-running-requests")
    if chunk is not None and chunk <= 0:
        chunk = options.size("--max-prefill-tokens", 16384)
        options.unread("--chunked-prefill-size")
    # Its limits are for all attention ranks together, and a job's for each.
    sharers = tp if ranks > 1 and _has_experts(draft) else ranks
    draft.put(
        "serve",
        max_batch_tokens=chunk and chunk // sharers,
        max_batch_size=size and max(1, size // sharers),
        max_model_len=_length(options, "--context-length", None),
        gpu_memory_utilization=options.get("--mem-fraction-static --mem-frac", Share),
    )
    if options.word("--speculative-algorithm"):
        steps, verified = options.size("--speculative-num-steps"), options.size("--speculative-num-draft-tokens")
        draft.need("serve.draft_tokens", steps or (verified and verified - 1), "SGLang picks it by the model")
        _put_drafts(draft, None, True)
        if options.degree("--speculative-eagle-topk") > 1:
            options.unread("--speculative-eagle-topk")
    if options.word("--disaggregation-mode") in ("prefill", "decode"):
        raise InputError("--disaggregation-mode: this is one pool of two; describe both in a job, with plan.prefill.")
    if not options.switch("--disable-radix-cache"):
        _note_prefixes(draft)


def _read_engine(options: Options, draft: Draft, model_flags: str) -> None:
    stored = put_checkpoint(draft, options.raw(model_flags)[1])
    half, method = options.choice("--dtype", _HALVES), options.word("--quantization -q")
    if stored is None and draft.is_given("model"):
        published = weights_of(draft.fields.get("model")) or "half"
        stored = "half" if half and not method else published
        if stored != published and published != half and not draft.is_given("serve.weights"):
            doubt = f"The weights are taken to be {half}, by --dtype, but this model is published in {published}"
            draft.notes.warn(f"{doubt}. If your checkpoint is too, add --set serve.weights={published}.")
    weights = (_METHODS.get(method) or format_in_name(method.replace("_", " ")) or stored) if method else stored
    if (weights, stored) == ("int4", "int8"):  # GPTQ and its like also have 8 bits
        weights = stored
    if weights == UNKNOWN or (method and weights == "half"):
        draft.need("serve.weights", None, "the checkpoint's format is not known")
    elif weights:
        weights = half if weights == "half" else weights
        draft.put("serve", weights=weights or draft.notes.default("serve.weights", None, "bf16", "not quantised"))
        if weights not in (half, None) and not method:
            draft.notes.assume("serve.weights", weights, "as the checkpoint is stored")
    draft.put("serve", batching="continuous", kv_cache=options.choice("--kv-cache-dtype", _CACHES) or half or "bf16")
    if not draft.is_given("serve.trace"):
        for name in ("input_len", "output_len"):
            draft.need(f"serve.{name}", None, "the workload")


def _put_degrees(draft: Draft, dp: int, tp: int, pp: int, ep: int | None = None, attention_ranks: int = 1) -> None:
    """More GPUs than the command uses are more replicas of it."""
    draft.count_gpus(dp * tp * pp)
    draft.split(tp=tp, pp=pp, cp=1)
    del draft.job["plan"]["cp"]
    if ep is not None:
        draft.put("plan", ep=ep, expert_tp=max(1, tp // ep), attention_dp=attention_ranks > 1)
        if attention_ranks not in (1, tp):
            groups = f"{attention_ranks} groups of {tp // attention_ranks} GPUs"
            draft.notes.warn(f"Attention runs on {groups}, but the forecast is for {tp} single GPUs.")


def _put_drafts(draft: Draft, count: Any, speculates: bool) -> None:
    draft.put("serve", draft_tokens=count)
    if count or speculates:
        draft.need("serve.draft_acceptance", None, "the share of drafted tokens that are accepted")


def _note_prefixes(draft: Draft) -> None:
    if not draft.is_given("serve.prefix_hit_rate"):
        draft.notes.assume("serve.prefix_hit_rate", 0, "the cache is on, but hits depend on the workload")


def _has_experts(draft: Draft) -> bool:
    return bool((decoder := draft.decoder()) and "expert" in decoder.sizes)


def _gpu(draft: Draft) -> tuple[float, bool]:
    """Its memory in GiB, or 0 while it is not known, and whether it is an A100."""
    if not draft.is_given("system.gpu"):
        return 0, False
    fields = {name: value for name, value in draft.fields.items() if name.split(".")[:2] == ["system", "gpu"]}
    gpu = checked_value(with_fields({}, fields)["system"]["gpu"], str | dict[str, Any], "system.gpu")
    chip, _ = load_chip(gpu, Notes())
    return chip.memory_bytes / GIB, "a100" in chip.name


def _length(options: Options, name: str, default: int | None) -> int | None:
    """In the engines' flags, k is 1,000 and K is 1,024. -1 and auto take whatever fits."""
    written = options.get(name, str, default and str(default))
    if written in (None, "-1", "auto"):
        return None
    if decimal := re.fullmatch(r"(\d{1,9}(?:\.\d{1,9})?)([km])", written):
        written = float(decimal[1]) * {"k": 1e3, "m": 1e6}[decimal[2]] // 1
    return int(checked_value(written, Length, name))


def _table(options: Options, names: str) -> dict[str, Any]:
    name, value = options.raw(names)
    if value is None:
        return {}
    try:
        table = json.loads(" ".join(value) if isinstance(value, Words) else str(value))
    except (ValueError, RecursionError):
        table = None
    if not isinstance(table, dict):
        raise InputError(f"{name}: {quoted(value)} is not a JSON object; check its quotes.")
    return table
