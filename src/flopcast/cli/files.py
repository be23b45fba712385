"""`flopcast FILE`: which command a file calls for."""

import re
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from flopcast.base.errors import InputError
from flopcast.base.notes import Notes
from flopcast.calibration.cases import is_measurements
from flopcast.calibration.diagnosis.verdict import is_run_file
from flopcast.calibration.nccl_logs import is_nccl_log
from flopcast.calibration.spreadsheets import spreadsheet_runs
from flopcast.hardware.catalogue import is_design
from flopcast.interop.job_files import is_job, text_of
from flopcast.interop.launch.draft import Draft
from flopcast.interop.launch.formats import UnknownFormatError, source_of
from flopcast.io.files import existing_path, name_of, parse_documents
from flopcast.io.limits import MAX_TOKENS
from flopcast.job.edit import field_of, has_phases, has_section, phase_jobs
from flopcast.job.values import plain_key
from flopcast.models.hub import QUANT_CONFIG
from flopcast.workloads.serving.request_traces import is_request_trace
from flopcast.workloads.training.lengths_file import read_lengths

_SERVING_FLAGS = {"--input-len", "--trace"}
_RL_FLAGS = {"--rollouts"}
_MACHINE_FLAGS = {"--gpu", "--instance"}
# Files that are only a part of a job, by keys that mark them: what each is, and the flag that takes it.
_PARTS = {
    "flopcast_calibration": ("a calibration", "--calibration"),
    "architecture memory_gb memory_gb_s bf16_flops": ("a GPU", "--gpu"),
    "kernels launch overlap defaults scheduling costs": ("the profile of a stack or an engine", "--software"),
}


def command_for(arguments: list[str]) -> list[str]:
    """The whole command, for arguments that start with a file. Raises InputError to ask for what is missing."""
    file, *rest = arguments
    if (path := existing_path(file)) and path.is_dir():
        return _on_model(file, rest)
    if path and path.name == QUANT_CONFIG:  # it is read with the config beside it
        return _on_model(str(path.parent), rest)
    second = rest[0] if rest and (path := existing_path(rest[0])) and path.is_file() else None
    if existing_path(file) and is_run_file(file):
        if second and not is_run_file(second):
            return ["diagnose", second, file, *rest[1:]]
        raise _needs(file, "a training log or trace", "its job or launch file", "diagnose JOB {}")
    if second and is_run_file(second):
        return ["diagnose", *arguments]
    text = text_of(file)
    if file.endswith(".py") and "torchtitan" not in text:  # other Python could pass for a shell script
        return _on_data(text, file, rest)
    tables = _tables(text, file)
    if tables and is_measurements(tables[0]):
        return ["validate", *arguments]
    if any(map(is_job, tables)):
        return ["run" if second else _for_jobs(tables), *arguments]
    keys = {plain_key(key) for table in tables[:1] for key in table}
    if keys & {"flopcast_chip", "chip"}:
        return ["chip", *arguments]
    if "architectures" not in keys and _is_launch(text, file):  # a config may share a key with an engine
        return ["search", *arguments]
    if keys & {"model_type", "architectures", "_class_name"}:
        return _on_model(file, rest)
    if is_design(dict.fromkeys(keys)):
        return ["chip", *arguments]
    for marks, (what, flag) in _PARTS.items():
        if keys & set(marks.split()):
            raise _needs(file, what, "a job", f"JOB {flag} {{}}")
    return _on_data(text, file, rest)


def command_of(file: str) -> str | None:
    """The command that the file alone calls for, which tells a job from a model."""
    try:
        return command_for([file])[0]
    except InputError:  # the command's own reader says what is wrong
        return None


def _tables(text: str, file: str) -> list[Mapping[Any, Any]]:
    """A file that is named as a table must be one, so that a slip in its syntax is reported as that."""
    try:
        documents = parse_documents(text, name_of(file))
        if isinstance(problem := documents[0].content, InputError):
            raise InputError(f"{documents[0].place}: {problem}")
    except InputError:
        is_table = Path(file).suffix.lower() in (".yaml", ".yml", ".json", ".toml") and not is_request_trace(text)
        if is_table or not text.strip():
            raise
        return []
    return [document.content for document in documents if isinstance(document.content, Mapping)]


def _for_jobs(jobs: list[Mapping[Any, Any]]) -> str:
    """A job that leaves its plan open, or that has limits to meet, asks for a search."""
    job, *others = jobs
    if has_section(job, "sweep"):
        return "sweep"
    if has_section(job, "chip"):  # as `chip` stores it
        return "chip"
    if others or any(has_section(job, key) for key in ("kernel", "assumed", "plans")):
        return "run"
    has_limits = field_of(job, "serve.max_ttft_s") or field_of(job, "serve.max_tpot_s")
    return "search" if has_limits or any(map(_is_open, phase_jobs(job) if has_phases(job) else jobs)) else "run"


def _is_open(job: Mapping[Any, Any]) -> bool:
    """It has no plan, or only fixes some of the degrees into which its GPUs are split."""
    if not isinstance(plan := field_of(job, "plan"), Mapping) or not plan:
        return True
    has_count = field_of(job, "system.gpus") or field_of(job, "system.nodes")
    return bool(has_count) and set(map(plain_key, plan)) <= {"tp", "pp", "cp", "ep"}


def _is_launch(text: str, file: str) -> bool:
    """One with a fault counts, so that its command reports the fault."""
    try:
        source_of(text, name_of(file), Path(file).parent, Draft({}))
    except InputError as error:
        return not isinstance(error, UnknownFormatError)
    return True


def _on_model(model: str, rest: list[str]) -> list[str]:
    flags = {word.partition("=")[0] for word in rest}
    asked = (("serve", _SERVING_FLAGS), ("rl", _RL_FLAGS), ("train", _MACHINE_FLAGS))
    return [next((command for command, marks in asked if flags & marks), "model"), model, *rest]


def _on_data(text: str, file: str, rest: list[str]) -> list[str]:
    if re.search(r"\.py(:\w+)?$", file):
        if re.search(r"^\s*(from|import) (unsloth|trl|peft)\b|^from transformers .*Trainer", text, re.MULTILINE):
            example = "flopcast train MODEL --lora-rank 16 --frozen-dtype nf4 ..."
            way_out = f"give its launch command, or its settings as in `{example}`"
            raise InputError(f"{name_of(file)}: is a training script, whose code is not read; {way_out}.")
        if existing_path(file):  # a file's code runs only when the user asks for that by name
            raise _needs(file, "Python", "the function or module to trace, which runs the file", "trace {}:NAME SHAPE")
        raise InputError(f"{name_of(file)}: is no recipe of torchtitan; to run and cost it, use `flopcast trace`.")
    is_json = text.lstrip("[ \t\n").startswith("{")
    if not is_json and (is_nccl_log(text) or spreadsheet_runs(text, name_of(file), {}, Notes())):
        return ["validate", file, *rest]
    if is_request_trace(text):
        words = [part for word in rest for part in (word.split("=", 1) if word.startswith("--model=") else [word])]
        if "--model" not in words[:-1]:
            raise _needs(file, "a request trace", "a model and a GPU", "{} --model llama-3.1-8b --gpu h100")
        at = words.index("--model")
        return ["serve", words[at + 1], "--trace", file, *words[:at], *words[at + 2 :]]
    try:
        read_lengths(file, MAX_TOKENS, Notes())
    except InputError:
        if Path(file).suffix.lower() in (".csv", ".tsv"):
            columns = "arrival_s, input_len and output_len for requests, or m, k, n and time_ms for GEMM timings"
            raise InputError(f"{name_of(file)}: lacks the columns that tell what it is, such as {columns}.") from None
        kinds = "a job, a launch file, a model's config, a chip, a request trace, measurements or a training log"
        raise InputError(f"{name_of(file)}: is not {kinds}; name a command from `flopcast --help`.") from None
    raise _needs(file, "a dataset's lengths", "a job", "JOB --lengths {}")


def _needs(file: str, what: str, missing: str, command: str) -> InputError:
    name = name_of(file)
    return InputError(f"{name}: is {what}; give {missing} too, as in `flopcast {command.format(shlex.quote(name))}`.")
