"""Finding the launch among a script's commands, and the GPUs that it starts."""

import re
from collections.abc import Callable, Mapping
from typing import NamedTuple

from flopcast.launch.draft import Draft
from flopcast.launch.options import FLAG, flags_of, key_of
from flopcast.launch.shell.script import Script
from flopcast.launch.shell.values import whole_number

Reader = Callable[[str], str | None]
_MEGATRON = {"num_layers", "tensor_model_parallel_size", "pipeline_model_parallel_size", "num_attention_heads"}
_MEGATRON |= {"use_mcore_models", "use_distributed_optimizer", "ffn_hidden_size"}
_SGLANG = {"model_path", "tp_size", "tp", "dp_size", "mem_fraction_static", "chunked_prefill_size", "context_length"}
_SGLANG |= {"ep_size", "enable_dp_attention", "max_running_requests"}
_VLLM = {"tensor_parallel_size", "data_parallel_size", "max_model_len", "gpu_memory_utilization", "max_num_seqs"}
_VLLM |= {"max_num_batched_tokens", "enable_expert_parallel", "kv_cache_dtype", "served_model_name", "enforce_eager"}
_TORCHTITAN = ("training.", "parallelism.", "job.config_file", "activation_checkpoint.")
# The word after which a tool's own arguments start.
_PROGRAMS = {
    "sglang": re.compile(r"sglang\.launch_server|sglang_router\.launch_server|(.*/)?sglang serve"),
    "vllm": re.compile(r"vllm\.entrypoints\.(openai\.)?api_server|(.*/)?vllm serve|(.*/)?vllm-openai(:.*)?"),
    "torchtitan": re.compile(r"torchtitan\.train|(.*/)?run_(llama_)?train\.sh"),
}
_SBATCH = re.compile(r"^#SBATCH[ \t]+(-[\w-]+)[= \t]+(?:[\w-]+:)*(\d{1,7})\b", re.MULTILINE)
_SLURM = {"--nodes": "NNODES JOB_NUM_NODES", "-N": "NNODES JOB_NUM_NODES", "--ntasks-per-node": "NTASKS_PER_NODE"}
_SLURM |= dict.fromkeys(("--gpus-per-node", "--gres"), "GPUS_PER_NODE GPUS_ON_NODE")


class Launch(NamedTuple):
    tool: str
    launcher: list[str]  # the words before the tool's own
    arguments: list[str]


def engine_of(keys: set[str]) -> str | None:
    """By names of options."""
    return "sglang" if keys & _SGLANG else "vllm" if keys & _VLLM else None


def script_of(text: str, environment: Mapping[str, str], read: Reader) -> Script:
    slurm = {f"SLURM_{name}": n for flag, n in _SBATCH.findall(text) for name in _SLURM.get(flag, "").split()}
    return Script(re.sub(r"^```.*", "", text, flags=re.MULTILINE), slurm | dict(environment), read)


def launch_in(script: Script, draft: Draft) -> Launch | None:
    commands: list[list[str]] = []
    for words in script.commands:
        if commands and FLAG.match(words[0]):  # flags on lines of their own
            if len(commands[-1]) > 2 and not FLAG.match(commands[-1][0]) and "/" not in commands[-1][0][1:]:
                draft.notes.assume("lines that start with a flag", "continue the command", "in bash they need a \\")
            commands[-1] += words
        else:
            commands.append(list(words))
    draft.notes.assumed = list(dict.fromkeys(draft.notes.assumed))
    launches = list(filter(None, map(_launch, commands)))
    if not launches:  # a file that only defines the flags, for another to use
        words = [word for items in script.values.values() for item in items for word in item.split()]
        launches = list(filter(None, [_launch(words)]))
    if len({tuple(each.arguments) for each in launches}) > 1:
        draft.notes.warn(f"The script has {len(launches)} launch commands; only the first is read.")
    return launches[0] if launches else None


def _launch(words: list[str]) -> Launch | None:
    for tool, program in _PROGRAMS.items():
        found = [
            index + 1
            for index, word in enumerate(words)
            if program.fullmatch(word[-200:]) or (index and program.fullmatch(f"{words[index - 1][-200:]} {word[:9]}"))
        ]
        if found and words[0] not in ("pkill", "pgrep", "grep", "which") and "pull" not in words[:2]:
            return Launch(tool, words[: found[-1]], words[found[-1] :])
    start = next((index + 1 for index, word in enumerate(words) if re.search(r"\.py$", word)), 0)
    if not start and not FLAG.match("".join(words[:1])):  # the program's name may be a variable that is not set
        after_launcher = (index for index, word in enumerate(words) if FLAG.match(word) and not _is_launchers(word))
        start = next(after_launcher, 0) if any(map(_is_launchers, words)) else 0
    keys = {key_of(name) for name in flags_of(words[start:])[1]}
    if keys & _MEGATRON:
        return Launch("megatron", words[:start], words[start:])
    if any(key.startswith(_TORCHTITAN) for key in keys):
        return Launch("torchtitan", words[:start], words[start:])
    if "accelerate" in words[:start] and any(word.startswith("--config") for word in words[:start]):
        return Launch("accelerate", words[:start], words[start:])
    if keys & {"deepspeed", "deepspeed_config"}:
        return Launch("deepspeed", words[:start], words[start:])
    is_bare = not start and any(FLAG.match(word) for word in words[:2])
    return Launch(engine, [], words) if is_bare and (engine := engine_of(keys)) else None


def _is_launchers(word: str) -> bool:
    return bool(re.match(r"--(nproc|nnodes|node.rank|master|rdzv|standalone|max.restarts|tee|role)", word))


def count_gpus(launch: Launch, script: Script, draft: Draft) -> None:
    """From torchrun's, DeepSpeed's or Slurm's flags. A count that only the machine knows is left to the user."""
    flags = {key_of(name): value[:1] for name, value in flags_of(launch.launcher)[1].items()}
    flags |= {name: list(items[:1]) for name, items in script.values.items() if name.startswith(("SLURM_", "NGPU"))}

    def count(names: str) -> int | None:
        """0 where it is stated but not known."""
        stated = next((flags[name] for name in names.split() if flags.get(name)), None)
        return max(0, whole_number(stated[0]) or 0) if stated else None

    if launch.tool == "torchtitan" and launch.launcher and launch.launcher[-1].endswith(".sh"):
        flags["nproc_per_node"] = flags.get("NGPU") or [
            draft.notes.default("NGPU", None, "8", "run_train.sh's default")
        ]
    under_slurm = " SLURM_NNODES" * ("srun" in launch.launcher)
    per_node = count("nproc_per_node num_gpus" + " ntasks_per_node SLURM_NTASKS_PER_NODE" * bool(under_slurm))
    nodes = count(f"nnodes num_nodes{' nodes' * bool(under_slurm)}{under_slurm}")
    if per_node == 1 and count("nproc_per_node") is None:  # one task a node, which starts the others itself
        per_node = None
    if per_node and nodes != 0:
        draft.count_gpus(per_node * (nodes or 1), per_node)
