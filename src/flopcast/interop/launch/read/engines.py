"""The flags of vLLM (vllm/engine/arg_utils.py) and of SGLang (sglang/srt/arg_groups), with their defaults."""

import json
import re
from typing import Annotated, Any

from msgspec import Meta

from flopcast.base.errors import InputError, quoted
from flopcast.base.notes import Notes
from flopcast.base.num import GIB
from flopcast.hardware.catalogue import load_chip
from flopcast.hardware.chip import Chip
from flopcast.interop.launch.draft import Draft
from flopcast.interop.launch.options import Options, Words
from flopcast.interop.launch.read.checkpoints import checkpoint_of, put_checkpoint, weights_of
from flopcast.interop.launch.read.common import Signed
from flopcast.job.edit import with_fields
from flopcast.job.schema import Length, Share
from flopcast.job.validate import checked_value
from flopcast.models.published import UNKNOWN, format_in_name
from flopcast.precision.recipe import recipe_names
from flopcast.software.engine import ENGINES, Defaults, load_engine
from flopcast.workloads.serving.defaults import graph_requests, static_fraction
from flopcast.workloads.serving.replica import Degrees, family_of

_Copies = Annotated[int, Meta(ge=0)]
_Gigabytes = Annotated[float, Meta(ge=0, le=1e6)]
_HIT_FIELDS = "prefix_hit_rate", "shared_prefix_len", "turns", "trace"
_HALVES = {"auto": None, "bfloat16": "bf16", "bf16": "bf16", "half": "fp16", "float16": "fp16", "fp16": "fp16"}
_CACHES = _HALVES | dict.fromkeys(("fp8", "fp8_e4m3", "fp8_e5m2", "fp8_ds_mla"), "fp8")
_METHODS = {"experts_int8": "int8", "moe_wna16": "int4", "bitsandbytes": "int4"}
_VLLM_FLAGS_OF_2025 = """--swap-space --disable-log-requests --num-scheduler-steps --max-seq-len-to-capture
    --cuda-graph-sizes --guided-decoding-backend"""
_SGLANG_DRAFT_REQUESTS = 48  # of all attention ranks, with drafts and no --max-running-requests
_SGLANG_DISPATCH_TOKENS = 128  # what its default reserve for DeepEP is sized for


def read_vllm(options: Options, draft: Draft) -> None:
    draft.job["software"] = "vllm"
    _read_engine(options, draft, "--model --model-tag")
    tp, pp = options.degree("--tensor-parallel-size -tp"), options.degree("--pipeline-parallel-size -pp")
    dp, spreads = options.degree("--data-parallel-size -dp"), options.switch("--enable-expert-parallel -ep")
    if _has_experts(draft):  # its data-parallel ranks are one engine, which shares the experts
        _put_degrees(draft, 1, dp * tp, pp, ep=dp * tp if spreads else 1, attention_ranks=dp)
    else:
        _put_degrees(draft, dp, tp, pp)
    if (backend := options.word("--all2all-backend")) not in ("", "auto"):
        _put_dispatch(draft, backend not in ("allgather_reducescatter", "naive"))
    balancer = _table(options, "--eplb-config") if options.switch("--enable-eplb") else {}
    copies = balancer.get("num_redundant_experts") if balancer else options.size("--eplb-config.num_redundant_experts")
    _put_balance(draft, checked_value(copies or 0, _Copies, "--eplb-config"), options.switch("--enable-dbo"))
    usual, model = _vllm_defaults(options, draft), draft.model()
    if options.switch("--language-model-only") and model:
        draft.model_keys = {f"{tower.name}_config": False for tower in model.spec.encoders}
    tokens = _length(options, "--max-num-batched-tokens", None)
    size = options.size("--max-num-seqs", min(usual.max_batch_size, tokens or usual.max_batch_size) if usual else None)
    if usual and not tokens:
        tokens = _length(options, "--max-num-batched-tokens", max(usual.max_batch_tokens, size))
    fraction = options.get("--gpu-memory-utilization", Share, usual.gpu_memory_utilization if usual else None)
    draft.put(
        "serve",
        max_batch_tokens=tokens,
        max_batch_size=size,
        max_model_len=_length(options, "--max-model-len", model.max_seq_len if model else None),
        gpu_memory_utilization=fraction,
    )
    if options.switch("--enforce-eager"):
        draft.put("serve", cuda_graphs=False)
    drafts = _table(options, "--speculative-config -sc")
    count = drafts.get("num_speculative_tokens") or options.size(
        "--num-speculative-tokens --spec-tokens --speculative-config.num_speculative_tokens"
    )
    if drafts and not count:
        draft.need("serve.draft_tokens", None, "the draft model's config sets it")
    _put_drafts(draft, count, bool(drafts))
    if drafts.get("method") == "ngram":
        draft.put("serve", draft_layers=0)
    elif drafts and not re.search("mtp|eagle", str(drafts.get("method"))):  # drafts of another cost
        options.unread("--speculative-config", "-sc")
    offload_gib = options.get("--kv-offloading-size", _Gigabytes) or 0  # for each attention rank
    offload_gb = offload_gib * GIB / 1e9 * (dp if _has_experts(draft) else 1)
    _put_caching(draft, options.switch("--enable-prefix-caching", True), offload_gb)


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
    is_all_to_all = options.switch("--enable-deepep-moe") or options.word("--moe-a2a-backend") not in ("", "none")
    if options.switch("--enable-ep-moe") or is_all_to_all:
        ep = tp
    if _has_experts(draft):
        _put_degrees(draft, dp, tp, pp, ep=ep, attention_ranks=ranks)
    else:
        _put_degrees(draft, dp * ranks, max(1, tp // ranks), pp)
    _put_dispatch(draft, is_all_to_all)
    if copies := options.get("--ep-num-redundant-experts", _Copies):
        options.switch("--enable-eplb")
    _put_balance(draft, copies, options.switch("--enable-two-batch-overlap"))
    if ranks > 1 and options.size("--moe-dense-tp-size") not in (None, 1):  # the forecast is for 1
        options.unread("--moe-dense-tp-size")
    options.switch("--enable-dp-lm-head")
    if is_all_to_all:
        options.nearest("--moe-runner-backend", dict.fromkeys(("auto", "deep_gemm", "flashinfer_cutlass")))
    chip, algorithm = _chip(draft), options.word("--speculative-algorithm")
    usual = load_engine("sglang").defaults_on(chip.memory_bytes, family_of(chip)).max_batch_tokens if chip else None
    chunk = options.get("--chunked-prefill-size", Signed, usual)
    size = options.size("--max-running-requests", _SGLANG_DRAFT_REQUESTS if algorithm else None)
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
        poll_steps=options.size("--scheduler-recv-interval"),
    )
    draft.put("serve", gpu_memory_utilization=_sglang_fraction(options, draft, chip))
    options.switch("--disable-prefill-cuda-graph")  # as the forecast has it
    is_eager = options.nearest("--cuda-graph-backend-decode", {"full": False, "disabled": True})
    if options.switch("--disable-decode-cuda-graph --disable-cuda-graph") or is_eager:
        draft.put("serve", cuda_graphs=False)
    if algorithm:
        draft.put("serve", draft_layers=0 if algorithm == "ngram" else None)
        steps, verified = options.size("--speculative-num-steps"), options.size("--speculative-num-draft-tokens")
        draft.need("serve.draft_tokens", steps or (verified and verified - 1), "SGLang picks it by the model")
        _put_drafts(draft, None, True)
        if options.degree("--speculative-eagle-topk") > 1:
            options.unread("--speculative-eagle-topk")
    if options.word("--disaggregation-mode") in ("prefill", "decode") and not draft.prefill_flags:
        raise InputError("--disaggregation-mode: this is one pool of two; put the commands of both in one script.")
    caches, offload_gb = not options.switch("--disable-radix-cache"), 0.0
    if options.has("--hicache-size") and options.switch("--enable-hierarchical-cache"):
        offload_gb = (options.get("--hicache-size", _Gigabytes) or 0) * tp * pp  # it is for each GPU
    _put_caching(draft, caches, offload_gb)
    if not caches and (model := draft.model()) and "scan_heads" in model.sizes:
        draft.notes.warn("Without its prefix cache, SGLang holds more of a hybrid's requests than the forecast says.")


def _read_engine(options: Options, draft: Draft, model_flags: str) -> None:
    stored = put_checkpoint(draft, options.raw(model_flags)[1], options.get("--revision", str))
    half, method = options.choice("--dtype", _HALVES), options.word("--quantization -q")
    if (label := _format_in_label(options)) and stored in (None, UNKNOWN, format_in_name(label)):
        stored = "half" if label in _HALVES else label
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
    cache = options.choice("--kv-cache-dtype", _CACHES)
    if cache is None and not checkpoint_of(draft.fields.get("model") or draft.job.get("model")).kv_cache:
        cache = half or "bf16"
    draft.put("serve", batching="continuous", kv_cache=cache)
    if not draft.is_given("serve.trace"):
        model = draft.model()
        for name in ("input_len",) if model and not model.generates else ("input_len", "output_len"):
            draft.need(f"serve.{name}", None)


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


def _put_caching(draft: Draft, is_on: bool, offload_gb: float) -> None:
    draft.put("serve", prefix_caching=None if is_on else False, kv_offload_gb=round(offload_gb, 2) or None)
    if is_on and not any(draft.is_given(f"serve.{name}") for name in _HIT_FIELDS):
        draft.notes.assume("serve.prefix_hit_rate", 0, "the cache is on, but hits depend on the workload")


def _has_experts(draft: Draft) -> bool:
    return bool((model := draft.model()) and model.has_experts)


def _chip(draft: Draft) -> Chip | None:
    """None while it is not known."""
    if not draft.is_given("system.gpu"):
        return None
    fields = {name: value for name, value in draft.fields.items() if name.split(".")[:2] == ["system", "gpu"]}
    gpu = checked_value(with_fields({}, fields)["system"]["gpu"], str | dict[str, Any], "system.gpu")
    return load_chip(gpu, Notes())[0]


def _vllm_defaults(options: Options, draft: Draft) -> Defaults | None:
    """Those of the file's own release, where its image or a flag that is gone shows an older one."""
    if (chip := _chip(draft)) is None:
        return None
    tag = re.search(r"vllm-openai[\w-]*:v(0\.\d{1,3})\.", " ".join(draft.launcher[-3:]))
    gone = [flag for flag in _VLLM_FLAGS_OF_2025.split() if options.peek(flag) is not None]
    name = ENGINES.nearest("vllm", tag[1]) if tag else "vllm-2025" if gone else "vllm"
    if name != "vllm":
        draft.notes.assume("vLLM's defaults", "those of an older release", tag[1] if tag else f"by {gone[0]}")
    elif not options.switch("--enable-extensible-kv-cache", True):
        name = "vllm@0.33"  # the last release without that cache
    return load_engine(name).defaults_on(chip.memory_bytes, family_of(chip))


def _sglang_fraction(options: Options, draft: Draft, chip: Chip | None) -> float | None:
    """Its default, where a flag makes that differ from a job's: it captures graphs for all the requests it is told."""
    plan, serve, model = draft.job["plan"], draft.job["serve"], draft.model()
    graphed = options.size("--cuda-graph-max-bs-decode --cuda-graph-max-bs")
    if options.has("--max-running-requests"):
        graphed = graphed or serve.get("max_batch_size")
    if (given := options.get("--mem-fraction-static --mem-frac", Share)) is not None:
        return float(given)
    if not (chip and model and (graphed or options.word("--moe-a2a-backend") == "deepep")):
        return None
    engine = load_engine("sglang")
    fraction = static_fraction(
        engine,
        chip,
        Degrees(plan["tp"], plan["pp"], attention_dp=plan.get("attention_dp", False)),
        batch_tokens=serve["max_batch_tokens"],
        graphed_requests=graphed or graph_requests(engine, chip, plan["tp"]),
        is_latent="kv_rank" in model.sizes,
        dispatched_tokens=_SGLANG_DISPATCH_TOKENS if options.word("--moe-a2a-backend") == "deepep" else 0,
    )
    return draft.notes.default("--mem-fraction-static", None, fraction, "SGLang's default for these flags")


def _put_dispatch(draft: Draft, is_all_to_all: bool) -> None:
    if (plan := draft.job["plan"]).get("attention_dp") and plan["ep"] > 1:
        draft.put("serve", moe_dispatch="all-to-all" if is_all_to_all else "all-gather")


def _put_balance(draft: Draft, redundant_experts: int | None, overlaps_batches: bool) -> None:
    """Copies that only give each GPU as many experts need no field."""
    model, ep = draft.model(), draft.job["plan"].get("ep", 1)
    filling = -model.sizes.get("expert", 0) % ep if model and draft.job["plan"].get("attention_dp") else 0
    draft.put("serve", redundant_experts=None if redundant_experts in (0, filling) else redundant_experts)
    draft.put("plan", ep_overlap=overlaps_batches or None)


def _format_in_label(options: Options) -> str | None:
    """The format with which the name that clients see ends, as in llama-3.1-70b-int4."""
    label = options.peek("--served-model-name")
    label = str(label[0] if isinstance(label, list) and label else label).lower()
    names = sorted({*recipe_names(), "fp8", "int8", "int4"}, key=len, reverse=True)
    return next((name for name in names if label.endswith(f"-{name}")), None)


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
