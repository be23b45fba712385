"""Finding the launch among a script's commands."""

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import NamedTuple

from flopcast.base.errors import InputError
from flopcast.interop.launch.draft import Draft
from flopcast.interop.launch.finetuning import FINETUNERS, finetuner_commands, finetuner_of
from flopcast.interop.launch.launchers import slurm_variables
from flopcast.interop.launch.options import FLAG, flags_of, key_of
from flopcast.interop.launch.shell.script import Script
from flopcast.interop.launch.shell.values import is_known, shown
from flopcast.interop.launch.trainers import refuse_other_trainer, refuse_unread_command
from flopcast.io.files import parse_mapping

Reader = Callable[[str], str | None]
HYDRA_TOOLS = ("verl", "nemo_rl")
RL_TOOLS = (*HYDRA_TOOLS, "trl_grpo")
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
    "vllm": re.compile(r"vllm\.entrypoints\.(openai\.)?api_server|(.*/)?vllm serve|(.*/)?vllm-openai[\w-]*([:@]\S*)?"),
    "torchtitan": re.compile(r"torchtitan\.train|(.*/)?run_(llama_)?train\.sh"),
    "verl": re.compile(r"(.*/)?(verl|recipe)[./][\w./]*[./](main_ppo|main_dapo|fully_async_main)(\.py)?"),
    "nemo_rl": re.compile(r"(.*/)?examples/(\w+/)?run_(vlm_)?(grpo|ppo)(_math|_nemo_gym|_sliding_puzzle)?\.py"),
}
_ACCELERATE = ("--config", "--use_fsdp", "--use-fsdp", "--use_deepspeed", "--multi_gpu", "--multi-gpu")
_SETTINGS_FLAGS = ("config", "config_file", "config_path")
_POOL_ROLES = [re.compile(each) for each in ("tion.mode[ =]prefill|kv_producer", "tion.mode[ =]decode|kv_consumer")]
_ONLY_NAMES = {"pkill", "pgrep", "grep", "which", "pull", "FROM", "image:"}  # before a program, without starting it


class Launch(NamedTuple):
    tool: str
    launcher: list[str]  # the words before the tool's own
    arguments: list[str]
    is_own_script: bool = False  # so only its settings can say which of the Trainer's tools it uses


def engine_of(keys: set[str]) -> str | None:
    """By names of options."""
    if keys & _SGLANG:
        return "sglang"
    return "vllm" if keys & _VLLM else None


def script_of(text: str, environment: Mapping[str, str], read: Reader) -> Script:
    # Markdown's fences, and a terminal's prompts and colours.
    plain = re.sub(r"(?m)^```.*|(?<=\\\n)> (?=[ \t]*-)|\x1b\[[\d;]*m", "", text)
    return Script(plain, slurm_variables(text) | dict(environment), read)


def launch_in(script: Script, draft: Draft, read: Reader) -> Launch | None:
    commands: list[list[str]] = []
    for words in script.commands:
        if commands and FLAG.match(words[0]):  # flags on lines of their own
            if len(commands[-1]) > 2 and not FLAG.match(commands[-1][0]) and "/" not in commands[-1][0][1:]:
                draft.notes.assume("lines that start with a flag", "continue the command", "in bash they need a \\")
            commands[-1] += words
        else:
            commands.append(list(words))
    draft.notes.assumed = list(dict.fromkeys(draft.notes.assumed))
    launches = list(filter(None, (_launch(words, read) for words in commands)))
    launches = [each for each in launches if _is_rl(each)] or launches  # an engine that it starts first serves it
    if not launches:  # a file that only defines the flags, for another to use
        words = [word for items in script.values.values() for item in items for word in item.split()]
        launches = list(filter(None, [_launch(words, read)]))
    if not launches:
        for words in reversed(commands):  # a script prepares first, and trains last
            refuse_unread_command(words, flags_of(words)[1])
    elif launches[0].tool not in ("vllm", "sglang", *FINETUNERS, *HYDRA_TOOLS):
        refuse_other_trainer(launches[0].launcher, flags_of(launches[0].arguments)[1])
    prefill, decode = ([each for each in launches if role.search(" ".join(each.arguments))] for role in _POOL_ROLES)
    if prefill and decode:
        draft.prefill_flags = flags_of(prefill[0].arguments)[1]
        if len(launches) > 2:
            draft.notes.warn(
                "Only each pool's first command is read; give the replicas as plan.dp and plan.prefill.dp."
            )
        return decode[0]
    if len({tuple(launch.arguments) for launch in launches}) > 1:
        draft.notes.warn(f"The script has {len(launches)} launch commands; only the first is read.")
    return launches[0] if launches else None


def _is_rl(launch: Launch) -> bool:
    words = " ".join([*launch.launcher[-1:], *launch.arguments])
    return launch.tool in HYDRA_TOOLS or (launch.tool in FINETUNERS and bool(re.search(r"grpo|use.vllm", words)))


def _launch(words: list[str], read: Reader) -> Launch | None:
    for tool, program in (_PROGRAMS | finetuner_commands()).items():
        found = [
            index + 1
            for index, word in enumerate(words)
            if program.fullmatch(word[-200:]) or (index and program.fullmatch(f"{words[index - 1][-200:]} {word[:9]}"))
        ]
        if found and not _ONLY_NAMES & set(words[:2]) and "--help" not in words:
            return Launch(tool, words[: found[-1]], words[found[-1] :])
    start = next((index + 1 for index, word in enumerate(words) if word.endswith(".py") and "=" not in word), 0)
    modules = [index + 2 for index, word in enumerate(words[:-1]) if word == "-m" and "torch." not in words[index + 1]]
    start = start or next(iter(modules), 0)
    if not start and not FLAG.match("".join(words[:1])):  # the program's name may be a variable that is not set
        after_launcher = (index for index, word in enumerate(words) if FLAG.match(word) and not _is_launchers(word))
        start = next(after_launcher, 0) if any(map(_is_launchers, words)) else 0
    if start and any(word.lstrip("+").startswith("actor_rollout_ref.") for word in words[start:]):
        return Launch("verl", words[:start], words[start:])
    keys = {key_of(name) for name in flags_of(words[start:])[1]}
    if keys & _MEGATRON and "per_device_train_batch_size" not in keys:
        return Launch("megatron", words[:start], words[start:])
    if any(key.startswith(_TORCHTITAN) for key in keys):
        return Launch("torchtitan", words[:start], words[start:])
    is_sharded = bool(keys & {"deepspeed", "deepspeed_config"}) or "accelerate" in words[:start]
    has_settings = "per_device_train_batch_size" in keys or {"output_dir", "do_train"} <= keys
    if has_settings or (is_sharded and finetuner_of(keys)) or _names_settings(words[start:], read, is_sharded):
        return Launch("transformers", words[:start], words[start:], is_own_script=True)
    if keys & {"deepspeed", "deepspeed_config"}:
        return Launch("deepspeed", words[:start], words[start:])
    if "accelerate" in words[:start] and any(word.startswith(_ACCELERATE) for word in words[:start]):
        return Launch("accelerate", words[:start], words[start:])
    is_bare = not start and any(FLAG.match(word) for word in words[:2])
    return Launch(engine, [], words) if is_bare and (engine := engine_of(keys)) else None


def settings_path(arguments: list[str]) -> str | None:
    """The Trainer also takes its settings from a file, which is its first argument or follows --config."""
    leading, flags = flags_of(arguments)
    named = (word for name in flags if key_of(name) in _SETTINGS_FLAGS for word in flags[name][:1])
    return next((word for word in (*leading[:1], *named) if word.endswith((".yaml", ".yml", ".json"))), None)


def _names_settings(arguments: list[str], read: Reader, is_sharded: bool) -> bool:
    """A file that is out of reach counts only in a command that shards, and so trains."""
    with suppress(InputError):
        if path := settings_path(arguments):
            text = read(path) if is_known(path) else None
            return bool(finetuner_of(map(str, parse_mapping(shown(text), path)), is_table=True)) if text else is_sharded
    return False


def _is_launchers(word: str) -> bool:
    return bool(re.match(r"--(nproc|nnodes|node.rank|master|rdzv|standalone|max.restarts|tee|role)", word))
