"""The `rl` command."""

from pathlib import Path
from typing import Any

import click

from flopcast.cli.options import JOB_FLAGS, RESPONSE_FLAGS, Flags, flag_options, is_file_of_job, overrides, top_option
from flopcast.cli.output import output_options
from flopcast.cli.search import search_file, show_search
from flopcast.job.edit import with_fields

_MACHINE = ("gpu", "gpus", "megawatts", "instance", "nodes", "gpus-per-node", "scale-out", "price", "purchase")
_TRAINER = ("precision", "lora-rank", "dp", "tp", "pp", "cp", "ep", "zero", "recompute")
RL_FLAGS: Flags = {
    **{name: JOB_FLAGS[name] for name in (*_MACHINE, "headroom", "calibration")},
    "software": ("software", "NAME|FILE", "verl@0.9 (the default), verl for 0.6 and 0.7, nemo-rl, trl or a profile."),
    "algorithm": ("rl.algorithm", "NAME", "grpo (the default; also for GSPO or RLOO), dapo or ppo."),
    "rollouts": ("rl.rollouts", "N", "Responses in a step: prompts times the group size."),
    "group-size": ("rl.group_size", "N", "Responses to each prompt."),
    **RESPONSE_FLAGS,
    "turns": ("rl.turns", "N", "Turns of the model in a rollout, with a tool call between each two."),
    "tool-time": ("rl.tool_time_s", "TIME", "Of one tool call, as 2s."),
    "reward-time": ("rl.reward_time_s", "TIME", "Of a step's rewards."),
    "steps": ("rl.steps", "N", "Steps in the whole run; 1,000 by default."),
    "global-batch": ("train.global_batch", "N", "Sequences in one optimizer step."),
    "seq-len": ("train.seq_len", "N", "A cap on a prompt and its response together."),
    "steps-off-policy": (
        "rl.steps_off_policy",
        "N",
        "Asynchronous RL: how far the generating weights may lag; 0 by default.",
    ),
    "colocated": ("rl.colocated", None, "Generation and training take turns on the same GPUs."),
    "generation-gpus": ("rl.generation_gpus", "N", "Or so many GPUs only generate."),
    "engine": ("rl.engine", "NAME", "vllm (the default), sglang or trtllm."),
    "generation-tp": ("rl.generation_tp", "N", "The GPUs of one replica of the engine."),
    "generation-weights": ("rl.generation_weights", "NAME", "The engine's format, such as fp8."),
    "trainer": ("rl.trainer", "NAME", "fsdp or megatron."),
    "micro-batch-tokens": ("rl.micro_batch_tokens", "N", "The most tokens in a packed micro-batch."),
    **{name: JOB_FLAGS[name] for name in _TRAINER},
}


@click.command()
@click.argument("model")
@flag_options(RL_FLAGS)
@top_option
@output_options
def rl(top: Any, form: str, output: Path | None, **flags: Any) -> None:
    """The best arrangements for RL, with each phase's time, hours and dollars.

    MODEL is a preset, a config.json or its folder, or a Hugging Face id. --gpu, --gpus, --rollouts and the two lengths
    are needed. The split of the GPUs and the layouts of the engine and the trainer are searched, unless you give them.
    A file of verl, NeMo-RL or TRL in place of MODEL gets the settings to change.
    """
    fields = overrides(flags, RL_FLAGS)
    if is_file_of_job(flags["model"]):
        return search_file(fields.pop("model"), fields, top, form, output)
    return show_search(with_fields({"rl": {}}, fields), top, form, output)
