"""Telling which tool a text is for, and gathering its options."""

import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, TypeGuard

from flopcast.base.errors import InputError, quoted
from flopcast.interop.launch.commands import HYDRA_TOOLS, Reader, engine_of, launch_in, script_of
from flopcast.interop.launch.containers import container_script
from flopcast.interop.launch.draft import Draft
from flopcast.interop.launch.finetuning import FINETUNERS, finetuner_of
from flopcast.interop.launch.hydra import interpolated
from flopcast.interop.launch.launchers import count_devices, count_gpus
from flopcast.interop.launch.named_files import engine_keys, options_of
from flopcast.interop.launch.options import Options, flattened, key_of
from flopcast.interop.launch.read.recipes import recipe_options
from flopcast.interop.launch.rl_files import rl_tool_of, server_flags, settings_in, settings_of
from flopcast.interop.launch.settings_files import SettingsFiles
from flopcast.interop.launch.shell.script import Script
from flopcast.interop.launch.shell.values import MARK, OPAQUE, shown
from flopcast.interop.launch.trainers import (
    is_grpo,
    objective_of,
    refuse_other_trainer,
    refuse_unread_table,
    warn_of_path,
)
from flopcast.io.files import existing_path, parse_documents, read_text, sent_file
from flopcast.job.schema import Job

MAX_LAUNCH_CHARS, MAX_NAMED_CHARS = 2**18, 2**20
COVERED = (
    "Megatron-LM, NeMo, torchtitan, nanotron, DeepSpeed, Accelerate, the Trainer, TRL, Axolotl, LLaMA-Factory, "
    "ms-swift, verl, NeMo-RL, vLLM or SGLang"
)
_DEEPSPEED = {"zero_optimization", "train_batch_size", "train_micro_batch_size_per_gpu"}
_PYTHON = re.compile(r"^from torchtitan[\w.]* import", re.MULTILINE)
_SHELL = re.compile(
    r"(?<![\w-])--[A-Za-z]|vllm serve|sglang|run_train\.sh|\bsource |\A#!"
    r"|\.py\b| -m |\b(trl|llamafactory-cli|lmf|axolotl|tune|swift) "
)
_TABLE_SUFFIXES = (".yaml", ".yml", ".json", ".toml")
# Variables that choose kernels or links. Scripts also use these prefixes for paths and ports of their own.
_TUNING = re.compile(
    r"NVTE_\w*(ATTN|FP8|OFFLOAD|DETERMINISTIC)\w*=|VLLM_(USE|ATTENTION|ALL2ALL|ROCM)_\w+=|SGL(ANG)?_(ENABLE|USE)_\w+="
    r"|NCCL_(ALGO|PROTO)=|(NCCL_(P2P|IB|SHM)_DISABLE|CUDA_LAUNCH_BLOCKING)=1"
)
_RENDEZVOUS = ("MASTER_ADDR", "MASTER_PORT", "NODE_RANK", "RANK")  # they have no bearing on a forecast
_NEARLY_A_FLAG = re.compile(r"\s*(--[\w.-]+\s|-?[\u2010-\u2015\u2212]+-?[A-Za-z])")  # or with a word processor's dash
_LIKE_OPTIONS = re.compile(r"ARGS|OPT|FLAGS|PARAMS", re.IGNORECASE)


class UnknownFormatError(InputError):
    """The text may still be a job."""


class Source(NamedTuple):
    format: str
    values: dict[str, Any]  # by option, as written


def source_of(text: str, name: str, folder: Path | None, draft: Draft) -> Source:
    if len(text) > MAX_LAUNCH_CHARS:
        raise UnknownFormatError(f"a launch configuration is limited to {MAX_LAUNCH_CHARS >> 10} KiB; shorten it.")
    if _PYTHON.search(text):
        function = found[1] if (found := re.search(r"\.py:(\w+)$", name)) else None
        keys = recipe_options(text, function, draft.notes)
        if launcher := re.search(r"^.*torchrun.*$", text[:10_000], re.MULTILINE):  # as an exported recipe notes it
            with suppress(InputError):
                script = script_of(launcher[0].lstrip("# "), {}, lambda path: None)
                if launch := launch_in(script, draft, lambda path: None):
                    count_gpus(launch.launcher, script, draft)
        return Source("torchtitan-python", keys)
    try:
        documents = [document.content for document in parse_documents(text, name or "the text")]
    except InputError as error:
        if name.lower().endswith(_TABLE_SUFFIXES) or not _SHELL.search(text):
            raise UnknownFormatError(str(error)) from None
        documents = []
    read = _named_files(folder)
    draft.path = str((folder or Path()) / Path(name).name)
    table = documents[0] if len(documents) == 1 else None
    form = table_format(table) if isinstance(table, Mapping) else None
    if not form and _is_table(table, text, name) and not _is_job(table) and (tool := rl_tool_of(table)):
        return Source(f"{tool}-yaml", settings_in(tool, table, "", read, draft))
    # Fine-tuning tools borrow keys of Accelerate and of the engines.
    if (
        form in (None, "accelerate-yaml", "vllm-yaml", "sglang-yaml")
        and _is_table(table, text, name)
        and not _is_job(table)
    ):
        refuse_unread_table(table)
        if finetuner := finetuner_of(map(str, table), is_table=True):
            values = SettingsFiles(Script("", {}, read), read, draft).of_table(finetuner, table)
            return _with_warning_of_path(_as_grpo(Source(f"{finetuner}-yaml", values), {}, draft), draft)
    if form and isinstance(table, Mapping):
        tool = form.partition("-")[0]
        table = table["training"] if tool == "nemo" and "model" not in table else table
        refuse_other_trainer([], flattened(table))
        keys = engine_keys(table) if tool in ("vllm", "sglang") else flattened(table)
        return Source(form, interpolated(keys, "training.") if tool == "nemo" else keys)
    if (started := container_script(documents, draft)) is not None:
        if source := _from_script(started, folder, draft):
            return source
        raise InputError(f"no container in it starts {COVERED} by a command that can be seen; give that command.")
    if _is_table(table, text, name):  # its strings may well hold flags, but it is no script
        text = table["run"] if isinstance(table.get("run"), str) else ""  # as in a SkyPilot task
    if _SHELL.search(text) and (source := _from_script(text, folder, draft)):
        return _with_warning_of_path(source, draft)
    raise UnknownFormatError(f"this is no launch configuration of {COVERED}; check the file.")


def _as_grpo(source: Source, server: Mapping[str, Any], draft: Draft) -> Source:
    """TRL's GRPO is told from its other trainers only once its settings are gathered."""
    tool, _, form = source.format.partition("-")
    if tool in ("trl", "transformers") and is_grpo(draft.launcher, source.values):
        return Source(f"trl_grpo-{form}", {**server, **source.values})
    return source


def _with_warning_of_path(source: Source, draft: Draft) -> Source:
    is_open = source.format.partition("-")[0] in ("deepspeed", "accelerate", "transformers", "trl")
    if is_open and not draft.is_given("train.objective") and objective_of(draft.launcher, source.values) == "causal":
        warn_of_path(draft.path, draft.notes)
    return source


def _is_table(table: Any, text: str, name: str) -> TypeGuard[Mapping[Any, Any]]:
    """A short script can be valid YAML too, but then it has commands for keys."""
    if not isinstance(table, Mapping):
        return False
    has_plain_keys = len(table) > 1 and not any(" " in str(key) for key in table)
    return name.lower().endswith(_TABLE_SUFFIXES) or text.lstrip().startswith("{") or has_plain_keys


def _is_job(table: Mapping[Any, Any]) -> bool:
    shared = ("model", "system") if "dataset" in table else ("model",)  # ms-swift's `system` is a prompt
    keys = {key_of(str(key)) for key in table} - set(shared)
    return bool(keys & set(Job.__struct_fields__)) and "base_model" not in keys  # Axolotl has a key `rl`


def table_format(table: Mapping[Any, Any]) -> str | None:
    keys = {key_of(str(key)) for key in table}
    inner = table.get("training") if "model" not in table else table
    model = inner.get("model") if isinstance(inner, Mapping) else None
    of_model = set(model) if isinstance(model, Mapping) else set()
    if _is_job(table):
        return None
    if keys & _DEEPSPEED:
        return "deepspeed-json"
    if keys & {"distributed_type", "fsdp_config", "compute_environment"}:
        return "accelerate-yaml"
    if "model_config" in of_model or {"parallelism", "tokens"} <= keys:
        return "nanotron-yaml"
    if of_model & {"tensor_model_parallel_size", "encoder_seq_length", "mcore_gpt", "micro_batch_size"}:
        return "nemo-yaml"
    if "flavor" in of_model or {"training", "parallelism"} <= keys:
        return "torchtitan-toml"
    return f"{engine}-yaml" if (engine := engine_of(keys)) else None


def launch_format(text: str) -> str | None:
    """The format's name, such as `megatron-flags`, or None for a job or for text that cannot be read."""
    try:
        return source_of(text, "", None, Draft({})).format
    except InputError:
        return None


def _named_files(folder: Path | None) -> Reader:
    """A file counts towards the limit each time that it is read, as in a loop."""
    total = 0

    def read(name: str) -> str | None:
        nonlocal total
        if total > MAX_NAMED_CHARS:
            raise InputError(f"the files that it names are past the limit of {MAX_NAMED_CHARS >> 20} MiB; name fewer.")
        total += len((text := _read_named(folder, name)) or "")
        return text

    return read


def _read_named(folder: Path | None, name: str) -> str | None:
    """Scripts name files from their own folder, from the one that they are started in, or from one above."""
    name = MARK.sub(".", name, count=1) if MARK.match(name) else name  # $(dirname "$0")/flags.sh
    paths = (existing_path(name, place) for place in (folder, Path(), *folder.resolve().parents[:3])) if folder else ()
    sent = None if sent_file(name) is None else read_text(name)  # it came with the launch file, from the web page
    text = next((read_text(str(path)) for path in paths if path and path.is_file()), sent)
    if text and len(text) > MAX_LAUNCH_CHARS:
        raise InputError(f"{name}: past the limit of {MAX_LAUNCH_CHARS >> 10} KiB; shorten it.")
    return text


def _from_script(text: str, folder: Path | None, draft: Draft) -> Source | None:
    read = _named_files(folder)
    script = script_of(text, draft.environment, read)
    if "POOL" in script.absent:  # as in an exported script, which starts the pool that it names
        prefill, script = (script_of(text, draft.environment | {"POOL": pool}, read) for pool in ("prefill", "decode"))
        script.commands += prefill.commands
    if "DEVICE" in script.absent and "torch_npu" in text:  # verl's examples ask the machine if it has Ascend NPUs
        script = script_of(text, draft.environment | {"DEVICE": draft.notes.default("env.DEVICE", None, "gpu")}, read)
    if (launch := launch_in(script, draft, lambda path: script.files.get(path) or read(path))) is None:
        return None
    draft.launcher = launch.launcher
    if launch.tool not in ("vllm", "sglang", *HYDRA_TOOLS):
        count_gpus(launch.launcher, script, draft)
    _note_unknowns(script, launch.arguments, Options(launch.tool, {}, draft.notes), draft)
    if launch.tool in FINETUNERS:
        source = Source(*SettingsFiles(script, read, draft).of_launch(launch))
        if "num_processes" not in source.values:
            count_devices(source.format.partition("-")[0], launch.launcher + launch.arguments, script, draft)
        return _as_grpo(source, server_flags(script), draft)
    gather = settings_of if launch.tool in HYDRA_TOOLS else options_of
    return Source(f"{launch.tool}-flags", gather(launch, script, read, draft))


def _note_unknowns(script: Script, arguments: list[str], options: Options, draft: Draft) -> None:
    if absent := [f"${name}" if name.isdigit() else name for name in script.absent if name not in _RENDEZVOUS]:
        draft.notes.assume("not set", ", ".join(absent[:20]), "--set env.NAME=VALUE sets a variable")
    for path in script.unread[:5]:
        draft.notes.warn(f"The script sources {path[:100]}, which is out of reach; what that sets is not read.")
    for name in (variable for variable in script.overruled if variable in draft.environment):
        draft.notes.warn(f"env.{name} has no effect, since the script sets ${name} itself; change it there.")
    for word in list(filter(_NEARLY_A_FLAG.match, arguments))[:5]:
        draft.notes.warn(f"{quoted(shown(word))} is not read as an option; check its dashes and its quotes.")
    settings = (shown(f"{name}={''.join(items[:1])}")[:80] for name, items in script.values.items())
    if tuning := list(filter(_TUNING.match, settings)):
        draft.notes.warn(f"Variables that are not modelled, and may affect speed or memory: {', '.join(tuning[:12])}.")
    marks = dict.fromkeys(mark.groups() for word in arguments for mark in MARK.finditer(word))
    for kind, name, flags in list(marks)[:50]:
        if at_stake := [piece for piece in flags.split(",") if piece and not options.is_harmless(piece)]:
            left_out = f"Left out, since only running the script would show if they apply: {' '.join(at_stake[:12])}"
            draft.notes.warn(f"{left_out}. They are in ${name}; give that with --set env.{name}=VALUE.")
        elif _LIKE_OPTIONS.search(name) and not flags:
            cause = "comes from a command" if kind == OPAQUE else "is not set"
            draft.notes.warn(f"${name} {cause}, so it adds no options; give any with --set env.{name}=VALUE.")
