"""verl's trainers for PPO and GRPO. Its batches count prompts, and each prompt has `rollout.n` responses."""

import math
import re

from flopcast.base.errors import InputError, quoted
from flopcast.interop.launch.draft import Draft
from flopcast.interop.launch.finetuning import Keys
from flopcast.interop.launch.options import Options
from flopcast.interop.launch.read import rl
from flopcast.interop.launch.read.checkpoints import put_checkpoint
from flopcast.interop.launch.read.common import Rate, Signed
from flopcast.interop.launch.read.finetuning import refuse_unmodelled
from flopcast.interop.launch.rl_files import BUILT_ON
from flopcast.interop.launch.shell.values import shown
from flopcast.job.schema import Count, Degree, Length

_KNOWN_PROGRAMS = re.compile(r"(trainer|one_step_off_policy)[./]main_ppo(_v0|_sync)?\b|main_dapo|fully_async_main")
_OTHER_TRAINERS = re.compile(r"(?<![a-z])(prime|spin|sppo|gkd|distill|vla|dance)(?![a-z])")


def read_verl(options: Options, draft: Draft) -> None:
    keys, program = Keys(options, draft.notes), shown("".join(draft.launcher[-1:]))
    configs = " ".join([program, *options.items(BUILT_ON)])
    if other := _OTHER_TRAINERS.search(program.lower()):
        raise InputError(f"{quoted(program)} trains by {other[0]}, which is not modelled; only PPO and GRPO are.")
    if program and not _KNOWN_PROGRAMS.search(program):
        draft.notes.warn(f"{quoted(program)} is taken to run verl's own loop; what it adds is not counted.")
    refuse_unmodelled(keys)
    _read_release(keys, draft)
    put_checkpoint(draft, options.raw(keys.names("model"))[1])
    keys.use(mode := _mode(keys, configs))
    apart = _read_gpus(keys, draft, mode)
    is_megatron = keys.choice("strategy") == "megatron" or ("megatron" in configs and not keys.has("strategy"))
    draft.put("rl", trainer="megatron" if is_megatron else "fsdp", engine=keys.choice("engine"))
    _read_algorithm(keys, draft)
    _read_batches(keys, draft, mode)
    rl.put_lengths(draft, keys.get("prompt_cap", Length), keys.get("response_cap", Length))
    rl.put_engine(keys, draft, *(keys.get(f"engine_{axis}", Degree) or 1 for axis in ("tp", "dp", "ep")))
    if is_megatron:
        keys.use("megatron")
        rl.put_megatron(keys, draft)
    else:
        _read_fsdp(keys, draft)
    prefix = "megatron_" if is_megatron else "fsdp_"
    draft.job["train"].setdefault("precision", keys.choice(f"{prefix}precision"))
    draft.put("rl", padded=not keys.get("unpadded", bool))
    rl.put_lora(keys, draft, prefix)
    _read_micro_batch(keys, draft)
    _read_offload(keys, draft, prefix)
    draft.put("system", gpus=draft.gpus and draft.gpus + apart)
    if keys.is_on(keys.names("turns")):
        rl.warn_of_turns(draft, keys.names("turns").split()[0])
    rl.note_what_is_left_out(keys, draft)


def _read_release(keys: Keys, draft: Draft) -> None:
    is_oldest = not keys.has("engine")
    if is_oldest:
        keys.defaults |= keys.facts["older"]
        keys.use("oldest")
        draft.notes.assume("defaults", "of verl 0.5", "later releases need actor_rollout_ref.rollout.name")
    elif keys.gone:
        draft.notes.assume("defaults", "of verl 0.7", f"the newest has no {keys.gone}")
    draft.job["software"] = "verl" if is_oldest or keys.gone else "verl@0.9"


def _mode(keys: Keys, configs: str) -> str:
    if "fully_async" in configs or keys.options.has_under("async_training."):
        return "fully_async"
    if "one_step_off" in configs or keys.has("rollout_nodes"):
        return "one_step_off"
    return str(keys.choice("mode") or "sync")


def _read_gpus(keys: Keys, draft: Draft, mode: str) -> int:
    """Returns those that only generate. Two pools may share their nodes, so they do not say how large a node is."""
    apart = 0
    if mode == "sync":
        draft.put("rl", engine_sleeps=keys.get("sleeps", bool))
    else:
        keys.options.has(f"actor_rollout_ref.hybrid_engine {keys.names('sleeps')}")
        apart = draft.given("rl.generation_gpus", Degree) or math.prod(_pool(keys, "rollout"))
    apart = rl.set_aside(draft, apart)
    try:
        nodes, per_node = _pool(keys, "trainer")
    except InputError:  # the count may come from the scheduler
        if not draft.gpus:
            raise
        return apart
    draft.count_gpus(nodes * per_node, None if apart else per_node)
    return apart


def _pool(keys: Keys, prefix: str) -> tuple[int, int]:
    keys.has(f"{prefix}_gpus")
    return keys.get(f"{prefix}_nodes", Degree), keys.get(f"{prefix}_gpus", Degree)


def _read_algorithm(keys: Keys, draft: Draft) -> None:
    """Every estimator but GAE does without a critic, and so costs what GRPO does."""
    estimator, has_critic = keys.word("estimator"), keys.get("critic", bool)
    if estimator == "remax":
        draft.notes.warn("ReMax also generates a greedy response to each prompt, which is not counted.")
    if estimator == "gae" if has_critic is None else has_critic:
        is_fsdp = draft.job["rl"]["trainer"] == "fsdp"
        draft.put("rl", algorithm="ppo", padded_critic=is_fsdp and not keys.get("critic_unpadded", bool))
    else:
        draft.put("rl", algorithm="grpo")
        keys.options.pass_over("critic.")
    has_reference = keys.get("kl_loss", bool) | keys.get("kl_reward", bool)
    if not has_reference:
        keys.options.pass_over("actor_rollout_ref.ref.")
    draft.put("rl", reference=has_reference, log_probs=not keys.get("bypass", bool))
    draft.put("rl", update_epochs=keys.get("epochs", Degree))


def _read_batches(keys: Keys, draft: Draft, mode: str) -> None:
    """A step of the fully asynchronous trainer is taken to run from one sync of the weights to the next."""
    group, mini_batch = keys.get("group", Degree), keys.get("mini_batch", Length)
    steps, lag = keys.get("steps", Count), int(mode != "sync")
    if mode == "fully_async":
        keys.options.has(keys.names("prompts"))
        prompts = mini_batch * keys.get("batches_per_update", Degree) * keys.get("updates_per_sync", Degree)
        steps, lag = max(1, keys.get("total_prompts", Count) // prompts), math.ceil(keys.get("staleness", Rate))
    else:
        prompts = keys.get("prompts", Length)
    if mode in ("fully_async", "separate_async"):
        draft.notes.warn(f"Streamed and partial rollouts are forecast as whole steps with rl.steps_off_policy {lag}.")
    if prompts % mini_batch and not draft.is_given("train.global_batch"):
        problem = f"{prompts} prompts are not a multiple of ppo_mini_batch_size {mini_batch}"
        way_out = f"change one, or give --global-batch {math.gcd(prompts, mini_batch) * group}"
        raise InputError(f"{keys.names('prompts')}: {problem}; {way_out}.")
    draft.put("rl", rollouts=prompts * group, group_size=group, steps=steps, steps_off_policy=lag)
    draft.put("train", global_batch=mini_batch * group)
    generated = keys.get("generated_prompts", Count) or prompts
    if keys.is_on(keys.names("dynamic_sampling")):
        rl.put_dynamic_sampling(draft, generated / prompts)
    elif generated > prompts:
        keys.options.unread(keys.names("generated_prompts"))


def _read_fsdp(keys: Keys, draft: Draft) -> None:
    cp, group = keys.get("ulysses", Degree) or 1, keys.get("shard_group", Signed) or -1
    draft.split(tp=1, pp=1, cp=cp)
    draft.put(
        "plan",
        cp_style="all-to-all" if cp > 1 else None,
        zero=2 if keys.get("reshards", bool) is False else 3,
        shard_group=group if 0 < group < (draft.gpus or 0) else draft.gpus,
        recompute="full" if keys.get("checkpointing", bool) else "none",
        offload="parameters" if keys.get("offload_policy", bool) else None,
        offload_activations=keys.get("offload_activations", bool) or None,
    )
    kernels = ["linear_cross_entropy" if keys.get("fused_head", bool) else "cross_entropy"]
    kernels += ["rms_norm", "rope", "swiglu"] if keys.get("liger", bool) else []
    library = keys.choice("strategy")
    draft.put("train", sharding_library=library, fused_kernels=kernels, weight_dtype=keys.nearest("weights"))


def _read_micro_batch(keys: Keys, draft: Draft) -> None:
    """A budget of tokens is for each GPU of a context-parallel group, and the older count is for all ranks."""
    plan = draft.job["plan"]
    keys.options.has(" ".join(map(keys.names, ("tokens", "micro_batch", "global_micro_batch"))))
    if draft.is_given("plan.micro_batch") or draft.is_given("rl.micro_batch_tokens"):
        keys.has("dynamic")
    elif keys.get("dynamic", bool):
        draft.put("rl", micro_batch_tokens=keys.get("tokens", Length) * plan["cp"])
    else:
        of_all = keys.get("global_micro_batch", Length)
        micro_batch = max(1, of_all // plan.get("dp", 1)) if of_all else keys.get("micro_batch", Length)
        draft.need("plan.micro_batch", micro_batch, f"the file has no {keys.names('micro_batch')}")


def _read_offload(keys: Keys, draft: Draft, prefix: str) -> None:
    weights, optimizer = (keys.get(f"{prefix}offload_{part}", bool) for part in ("weights", "optimizer"))
    draft.put("rl", offload_between_phases=weights or optimizer)
    if weights != optimizer:
        draft.notes.warn("Only one of param_offload and optimizer_offload is on, but the forecast offloads both.")
