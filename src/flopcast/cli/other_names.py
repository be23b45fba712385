"""What other tools call our flags and commands. An error names ours, so that each thing keeps one name."""

import click

from flopcast.base.errors import InputError, unknown

# Our flags, with any value that they need, and their names elsewhere.
_FLAGS = {
    "--gpus": "--num-gpus",
    "--nodes": "--nnodes --num-nodes",
    "--software": "--framework --backend --engine",
    "--tp": "--tensor-parallel-size --tp-size --tensor-model-parallel-size",
    "--pp": "--pipeline-parallel-size --pp-size --pipeline-model-parallel-size",
    "--dp": "--data-parallel-size --dp-size --replicas",
    "--cp": "--context-parallel-size",
    "--ep": "--enable-expert-parallel --ep-size --expert-model-parallel-size",
    "--attention-dp": "--enable-dp-attention",
    "--seq-len": "--seq-length --max-length --max-seq-length --cutoff-len --sequence-len",
    "--global-batch": "--global-batch-size --gbs --batch-size",
    "--micro-batch": "--micro-batch-size --mbs --per-device-train-batch-size",
    "--tokens": "--train-tokens",
    "--examples": "--samples --dataset-size",
    "--epochs": "--num-epochs --num-train-epochs",
    "--weights": "--quantization --dtype --precision",
    "--precision": "--fp8 --bf16 --dtype",
    "--recompute full": "--gradient-checkpointing",
    "--lora-rank": "--lora --lora-r --rank",
    "--lora-rank 16 --frozen-dtype nf4": "--qlora --load-in-4bit --4bit",
    "--input-len": "--isl --random-input-len --prompt-len",
    "--output-len": "--osl --random-output-len --response-len --max-tokens",
    "--rate": "--request-rate --qps --rps",
    "--concurrency": "--max-concurrency --users --batch-size",
    "--requests": "--num-prompts",
    "--tpot": "--itl --tbt",
    "--kv-cache": "--kv-cache-dtype",
    "--max-batch-size": "--max-num-seqs --max-running-requests",
    "--max-batch-tokens": "--max-num-batched-tokens --chunked-prefill-size --max-num-tokens",
    "--max-model-len": "--context-length",
    "--gpu-memory-utilization": "--mem-fraction-static",
    "--set serve.cuda_graphs=false": "--enforce-eager",
    "--rollouts": "--prompts",
    "--group-size": "--n --num-generations",
    "--longest-response": "--max-response-length --max-completion-length",
    "--steps-off-policy": "--async --staleness",
}
_FROM_A_FILE = "Save your command in a file, and run `flopcast FILE --gpu NAME`."
_FINE_TUNING = "Run `flopcast FILE --gpu NAME` on your tool's file, or `flopcast train MODEL --lora-rank 16`."
_COMMANDS = {
    **dict.fromkeys(("vllm", "sglang", "python", "torchrun", "deepspeed", "accelerate"), _FROM_A_FILE),
    **dict.fromkeys(("finetune", "fine-tune", "sft", "lora"), _FINE_TUNING),
    **dict.fromkeys(("grpo", "dapo", "ppo", "rlhf"), "Run `flopcast rl MODEL --algorithm NAME`."),
}


def unknown_flag(error: click.NoSuchOption) -> InputError:
    assert error.ctx is not None
    flag, command = error.option_name, error.ctx.command
    known = [name for parameter in command.params for name in parameter.opts if name.startswith("--")]
    for ours, others in _FLAGS.items():
        if flag.replace("_", "-") in others.split() and ours.split()[0] in known:
            return InputError(f"{flag}: write {ours} instead.")
    nearest = f"nearest: {', '.join(error.possibilities)}. " if error.possibilities else ""
    return InputError(f"{flag}: unknown flag; {nearest}`flopcast {command.name} --help` lists them.")


def unknown_command(name: str, known: list[str]) -> InputError:
    if name in _COMMANDS:
        return InputError(f"flopcast: {name} is no command. {_COMMANDS[name]}")
    return unknown("flopcast", "command", name, known, "`flopcast --help` lists them.")
