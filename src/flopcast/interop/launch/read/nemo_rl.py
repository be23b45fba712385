"""NeMo-RL's GRPO and PPO. A step counts prompts, and the policy's batches count sequences."""

from flopcast.base.errors import InputError
from flopcast.interop.launch.draft import Draft
from flopcast.interop.launch.finetuning import Keys
from flopcast.interop.launch.options import Options
from flopcast.interop.launch.read import rl
from flopcast.interop.launch.read.checkpoints import put_checkpoint
from flopcast.interop.launch.read.common import Rate
from flopcast.interop.launch.read.finetuning import refuse_unmodelled
from flopcast.job.schema import Count, Degree, Length

NO_STEP_LIMIT = 100_000  # its examples write this or more, and end by epochs


def read_nemo_rl(options: Options, draft: Draft) -> None:
    keys = Keys(options, draft.notes)
    if not (options.has_under("grpo.") or options.has_under("ppo.")):
        raise InputError("this NeMo-RL configuration has no grpo or ppo section; its other trainers are not read.")
    refuse_unmodelled(keys)
    draft.job["software"] = "nemo-rl"
    put_checkpoint(draft, keys.get("model", str))
    apart = _read_gpus(keys, draft)
    _read_algorithm(keys, draft)
    total_cap = keys.get("total_cap", Length)
    prompt_cap = cap if (cap := keys.get("prompt_cap", Length)) and cap < total_cap else None
    rl.put_lengths(draft, prompt_cap, keys.get("response_cap", Length) or total_cap, total_cap)
    _read_engine(keys, draft)
    if keys.get("megatron", bool):
        options.pass_over("policy.dtensor_cfg.", "policy.optimizer.")
        rl.put_megatron(keys, draft, recomputes=keys.get("megatron_checkpointing", bool))
        draft.put("train", grad_dtype="fp32" if keys.get("fp32_gradients", bool) else None)
    else:
        _read_dtensor(keys, draft)
    prefix = "megatron_" if keys.options.switch(keys.names("megatron")) else "fsdp_"
    draft.put("rl", trainer=prefix[:-1])
    draft.job["train"].setdefault("precision", keys.choice("precision"))
    if keys.get(f"{prefix}lora", bool):
        rl.put_lora(keys, draft, prefix)
    _read_micro_batch(keys, draft, total_cap)
    draft.put("system", gpus=draft.gpus and draft.gpus + apart)
    rl.note_what_is_left_out(keys, draft)


def _read_gpus(keys: Keys, draft: Draft) -> int:
    """Returns those that only generate, which are part of the cluster."""
    nodes, per_node = keys.get("nodes", Degree), keys.get("gpus", Degree)
    own_nodes, own_gpus = keys.get("rollout_nodes", Degree), keys.get("rollout_gpus", Degree)
    apart = 0 if keys.get("colocated", bool) else (own_nodes or 1) * (own_gpus or per_node)
    apart = rl.set_aside(draft, apart)
    if apart >= nodes * per_node and not draft.gpus:
        problem = f"{apart} GPUs for generation leave none of the cluster's {nodes * per_node} for the trainer"
        raise InputError(f"policy.generation.colocated.resources: {problem}; give it fewer.")
    draft.count_gpus(nodes * per_node - apart)
    draft.put("system", gpus_per_node=per_node if nodes > 1 else None)
    return apart


def _read_algorithm(keys: Keys, draft: Draft) -> None:
    group, steps = keys.get("group", Degree), keys.get("steps", Count)
    skips_log_probs = not keys.has("log_prob_threshold") and keys.get("on_policy_ratio", bool)
    draft.put(
        "rl",
        algorithm="ppo" if keys.options.has_under("ppo.") else "grpo",
        rollouts=keys.get("prompts", Length) * group,
        group_size=group,
        steps=steps if steps and steps < NO_STEP_LIMIT else None,
        steps_off_policy=keys.get("lag", Degree) if keys.get("is_async", bool) else 0,
        update_epochs=keys.get("epochs", Degree),
        log_probs=not skips_log_probs,
        reference=not keys.get("skips_reference", bool) and keys.get("kl_penalty", Rate) > 0,
    )
    draft.put("train", global_batch=keys.get("global_batch", Length))
    if keys.is_on(keys.names("dynamic_sampling")):
        rl.put_dynamic_sampling(draft, keys.get("batch_multiplier", Rate) or 1)
    if (keys.get("turns", Count) or 1) > 1:
        rl.warn_of_turns(draft, keys.options.raw(keys.names("turns"))[0])


def _read_engine(keys: Keys, draft: Draft) -> None:
    draft.put("rl", engine=(engine := keys.choice("engine")))
    keys.use(engine)
    others = [other for other in (*keys.facts["variants"], "mcore") if other != engine]
    keys.options.pass_over(*(f"policy.generation.{other}_" for other in others))
    tp, ep = keys.get("engine_tp", Degree), keys.get("engine_ep", Degree) or 1
    rl.put_engine(keys, draft, tp, max(1, ep // tp), ep)


def _read_dtensor(keys: Keys, draft: Draft) -> None:
    tp, cp = (keys.get(f"fsdp_{axis}", Degree) or 1 for axis in ("tp", "cp"))
    dp = draft.split(tp=tp, pp=1, cp=cp)
    if (ep := keys.get("fsdp_ep", Degree) or 1) > 1:
        draft.put("plan", ep=ep, expert_tp=1)
    draft.put(
        "plan",
        zero=3,
        shard_group=dp and dp * cp,
        sequence_parallel=keys.get("fsdp_sequence_parallel", bool) and tp > 1,
        recompute="full" if keys.get("checkpointing", bool) else "none",
        offload="parameters" if keys.get("offload_policy", bool) else None,
    )


def _read_micro_batch(keys: Keys, draft: Draft, total_cap: int) -> None:
    """Packing and dynamic batching each have a budget of tokens, which by default follows the micro-batch."""
    micro_batch = keys.get("micro_batch", Length)
    kinds = [kind for kind in ("dynamic", "packing") if keys.get(kind, bool)]
    tokens = (keys.get(f"{kinds[0]}_tokens", Length) or micro_batch * total_cap) if kinds else None
    if not (draft.is_given("plan.micro_batch") or draft.is_given("rl.micro_batch_tokens")):
        draft.put("rl", micro_batch_tokens=tokens)
        draft.put("plan", micro_batch=None if tokens else micro_batch)
    draft.put("rl", padded=not kinds)
