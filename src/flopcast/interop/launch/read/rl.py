"""What the readers of RL tools share. rl.toml has the tools' keys and defaults."""

import math
import re
from typing import Annotated, Any

from msgspec import Meta

from flopcast.base.errors import InputError
from flopcast.interop.launch.draft import Draft
from flopcast.interop.launch.finetuning import Keys, word_of
from flopcast.interop.launch.options import key_of
from flopcast.interop.launch.read.common import Rate, Signed, layers_of, put_pipeline
from flopcast.interop.launch.read.lora import ATTENTION, MLP, MODULES
from flopcast.interop.launch.read.megatron import put_checkpointing, stages_between
from flopcast.job.schema import Degree, LayerCount, Length
from flopcast.workloads.rl.resolve import DAPO_OVERSAMPLING
from flopcast.workloads.rl.responses import RESPONSE_SPREAD, Responses

# Judgements, since a file has only caps: the mean prompt as a share of its cap, and the cap of prompts that have none.
PROMPT_SHARE, USUAL_PROMPT_CAP = 0.25, 512
Fraction = Annotated[float, Meta(ge=0.01, le=1)]
_OF_MEGATRON = {"linear_qkv": ATTENTION[:3], "linear_proj": ["o"], "linear_fc1": MLP[:2], "linear_fc2": ["down"]}


def note_what_is_left_out(keys: Keys, draft: Draft) -> None:
    """Also passes over the keys that cannot matter: those of a section that is off, and a twin's equal ones."""
    options = keys.options
    for what, names in keys.facts.get("uncounted", {}).items():
        if name := next(filter(keys.is_on, names.split()), None):
            draft.notes.warn(f"{name}: {what}.")
    for name, value in options.values.items():
        if name.endswith((".enable", ".enabled")) and word_of(value).lower() == "false":
            options.pass_over(name.rpartition(".")[0] + ".")
        leader = leader_of(keys, name)
        if leader and word_of(options.peek(leader)).lower() == word_of(value).lower():
            options.has(name)
    if scoring := [name for name in options.values if re.search(keys.facts["scoring"], name) and options.has(name)]:
        draft.notes.assume(scoring[0], "as for the update", "so are all passes that only score")
    if (model := draft.model()) and model.spec.encoders:
        draft.notes.warn("The forecast is for text alone; count the tokens of any images or audio in rl.prompt_len.")


def leader_of(keys: Keys, name: str) -> str | None:
    """The policy's key for one of the reference or the critic, which the forecast lays out as the policy."""
    twins = keys.facts.get("twins", {})
    return next((twins[prefix] + name.removeprefix(prefix) for prefix in twins if name.startswith(prefix)), None)


def put_lengths(draft: Draft, prompt_cap: int | None, response_cap: int, total_cap: int | None = None) -> None:
    """After the rollouts. Sequences may have a cap of their own."""
    prompt_cap = prompt_cap or min(USUAL_PROMPT_CAP, total_cap or USUAL_PROMPT_CAP)
    usual, why = math.ceil(PROMPT_SHARE * prompt_cap), f"a quarter of a cap of {prompt_cap:,}"
    prompt = draft.notes.default("rl.prompt_len", draft.given("rl.prompt_len", Length), usual, why)
    total_cap = draft.given("train.seq_len", Length) or total_cap or max(prompt, prompt_cap) + response_cap
    cap = max(1, min(response_cap, total_cap - prompt))
    expected = _longest_under(cap, draft)
    why = "the file's cap" if expected == cap else "expected under the file's cap"
    longest = draft.notes.default("rl.longest_response", draft.given("rl.longest_response", Length), expected, why)
    draft.put("rl", prompt_len=prompt, longest_response=longest)
    draft.put("train", seq_len=max(total_cap, prompt + longest))


def _longest_under(cap: int, draft: Draft) -> int:
    """Responses whose mean the user gives may all end before the cap."""
    if (mean := draft.given("rl.response_len", Length)) is None:
        return cap
    if mean > cap and not draft.is_given("rl.longest_response"):
        raise InputError(f"rl.response_len: {mean:,} is above the file's cap of {cap:,} tokens; change one.")
    spread = draft.given("rl.response_spread", Annotated[float, Meta(ge=0, le=4)])
    responses = Responses(min(mean, cap), RESPONSE_SPREAD if spread is None else spread, cap)
    return round(responses.longest_of(draft.job["rl"].get("rollouts", 1)))


def put_dynamic_sampling(draft: Draft, first_round: float) -> None:
    """After the algorithm. `first_round` is what the tool generates at once, over what a step trains on."""
    why = "one round of dynamic sampling" if first_round > 1 else "as in DAPO's recipe"
    usual = first_round if first_round > 1 else DAPO_OVERSAMPLING
    if not draft.is_given("rl.oversampling"):
        draft.put("rl", oversampling=draft.notes.default("rl.oversampling", None, usual, why))
    if draft.job["rl"]["algorithm"] == "grpo":
        draft.put("rl", algorithm="dapo")


def set_aside(draft: Draft, generation_gpus: int | None) -> int:
    """Places generation, and returns the GPUs that it has to itself. `draft.gpus` are then the trainer's."""
    draft.put("rl", colocated=not generation_gpus, generation_gpus=generation_gpus or None)
    apart = draft.given("rl.generation_gpus", Degree) or generation_gpus or 0
    if total := draft.given("system.gpus", Degree):
        if total <= apart:
            problem = f"{total} leave the trainer none, since {apart} only generate"
            raise InputError(f"system.gpus: {problem}; add GPUs, or --set rl.generation_gpus=N.")
        draft.gpus = total - apart
    return int(apart)


def put_engine(keys: Keys, draft: Draft, tp: int, dp: int, ep: int) -> None:
    """`dp` groups of `tp` GPUs share their experts. Without experts they are plain replicas."""
    has_experts = model.has_experts if (model := draft.model()) else ep > 1
    dp, stages = dp if has_experts else 1, keys.get("engine_pp", Degree) or 1
    if stages > 1 or min(tp, dp) > 1:
        what = "pipeline stages are forecast as more tp" if stages > 1 else "attention is forecast as DP on every GPU"
        draft.notes.warn(f"The engine's {what}, in replicas of {tp * dp * stages} GPUs.")
    draft.put("rl", generation_tp=tp * dp * stages)
    if has_experts:
        draft.put("rl", generation_ep=ep, generation_attention_dp=dp > 1)
    draft.put(
        "rl",
        generation_weights=keys.nearest("engine_weights"),
        generation_kv_cache=keys.nearest("kv_cache"),
        generation_cuda_graphs=not keys.get("eager", bool),
        max_batch_size=keys.get("max_batch_size", Degree),
        gpu_memory_utilization=keys.get("utilization", Fraction),
    )


def put_megatron(keys: Keys, draft: Draft, *, recomputes: bool = True) -> None:
    """`recomputes` is the tool's own switch, if it has one beside Megatron's keys."""
    options = keys.options
    tp, pp, cp, ep, virtual = (keys.get(name, Degree) or 1 for name in ("tp", "pp", "cp", "ep", "virtual_stages"))
    draft.split(tp=tp, pp=pp, cp=cp)
    ends = [keys.get(f"{end}_stage_layers", LayerCount) for end in ("first", "last")]
    counted = [bool(keys.get(f"counts_{end}", bool)) for end in ("embedding", "loss")]
    layers, is_uneven = layers_of(draft), pp > 1 and (ends != [None, None] or any(counted))
    stages = stages_between(layers, pp, ends[0], ends[1], counted[0], counted[1]) if layers and is_uneven else None
    put_pipeline(draft, pp, stages, virtual)
    draft.put(
        "plan",
        sequence_parallel=keys.get("sequence_parallel", bool) and tp > 1,
        zero=int(keys.get("distributed_optimizer", bool)),
        dp_overlap=keys.get("dp_overlap", bool),
        offload="optimizer" if keys.get("cpu_optimizer", bool) else None,
    )
    expert_tp, dispatch = keys.get("expert_tp", Degree) or tp, keys.nearest("dispatcher")
    dispatch = keys.nearest("flex_backend") if dispatch == "deepep" and keys.has("flex_backend") else dispatch
    if model.has_experts if (model := draft.model()) else ep > 1:
        draft.put("plan", ep=ep, expert_tp=expert_tp)
        draft.put("train", moe_dispatch=dispatch if ep > 1 else None)
    precision = keys.choice("fp8_recipe") if keys.is_on(keys.names("fp8")) else None
    draft.put("train", attention="flash", precision=precision)
    mode, method, count = keys.choice("recompute"), keys.word("recompute_method"), keys.get("recompute_layers", Degree)
    modules = options.items(keys.names("recompute_modules"))
    if not put_checkpointing(draft, mode if recomputes and mode else "none", method, count, modules):
        options.unread(keys.names("recompute_modules"), keys.names("recompute_layers"))


def put_lora(keys: Keys, draft: Draft, prefix: str) -> None:
    """`prefix` chooses the trainer's own settings."""
    rank, targets = keys.get(f"{prefix}rank", Signed), keys.names(f"{prefix}modules")
    names = {name.rpartition(".")[2].lstrip("*") for name in keys.options.items(targets)}
    merges = keys.get("merge_lora", bool)
    if not rank or rank < 0:
        return
    draft.put("rl", merge_lora=merges)
    modules = [module for module, spellings in MODULES.items() if names & set(spellings.split())]
    modules += [module for name, parts in _OF_MEGATRON.items() if name in names for module in parts]
    if names - {"all-linear", *_OF_MEGATRON, *" ".join(MODULES.values()).split()}:
        keys.options.unread(*targets.split())
    chosen: dict[str, Any] = {"lora_modules": list(dict.fromkeys(modules))} if modules else {"lora_targets": "all"}
    draft.put("train", lora_rank=rank, lora_dropout=keys.get(f"{prefix}dropout", Rate) or None, **chosen)


def warn_of_turns(draft: Draft, name: str) -> None:
    if not draft.is_given("rl.turns"):
        way_out = "give the means as rl.turns, rl.tool_time_s and rl.tool_len"
        draft.notes.warn(f"{key_of(name)}: rollouts have several turns, but the forecast has one; {way_out}.")
