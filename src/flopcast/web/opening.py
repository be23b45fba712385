"""What a dropped or pasted file is, and the values that it gives the form."""

import json
import re
from collections.abc import Mapping
from typing import Any

import msgspec

from flopcast.base.errors import InputError
from flopcast.base.notes import Notes
from flopcast.calibration.diagnosis.verdict import is_run_file
from flopcast.interop.launch.formats import UnknownFormatError, launch_format
from flopcast.interop.launch.importing import import_launch
from flopcast.io.files import parse_documents, parse_mapping, read_mapping, read_text, sent_file
from flopcast.io.limits import MAX_HANDWRITTEN_BYTES, MAX_TOKENS
from flopcast.job.validate import plain_key
from flopcast.models.hub import CONFIG, QUANT_CONFIG
from flopcast.models.sources import load_model
from flopcast.report.field_names import name_of
from flopcast.report.visual.page import capitalized
from flopcast.web.form import job_fields, searched_fields, shown_job
from flopcast.workloads.serving.request_traces import is_request_trace, read_trace
from flopcast.workloads.training.lengths_file import read_lengths

_TABLE_SUFFIXES = (".csv", ".tsv", ".jsonl", ".ndjson")
_NO_TRACE = "a trace of requests has columns for the arrival time and for both lengths"
# The fields that a refusal tells a user of the command line to give.
_ADVISED = re.compile(r"--set ((?!env\.NAME)[\w.]+)=|(?:with|give|check) --(model|gpus)\b")
_WAY_OUT = re.compile(r"[;.] |(?:^|: )--")  # it follows the cause, and the page has a field in its place
_UNSET = re.compile(r"These are not set: ([\w, ]+)")


def opened(name: str, answers: Mapping[str, Any]) -> dict[str, Any]:
    """`answers` are the fields that a launch configuration could not say. A refusal comes with the text, to mend."""
    if is_run_file(name):
        return {"attach": "log"}
    text = read_text(name)
    try:
        return _own_file(text, name) or _launch_or_data(text, name, answers)
    except InputError as error:
        advised = [field or {"gpus": "system.gpus"}.get(flag, flag) for field, flag in _ADVISED.findall(str(error))]
        advised += [f"env.{variable}" for names in _UNSET.findall(str(error)) for variable in names.split(", ")]
        return {
            "error": str(error),
            "missing": _asked(dict.fromkeys(advised, "")),
            "text": text[:MAX_HANDWRITTEN_BYTES],
        }


def _asked(hints: dict[str, str]) -> dict[str, dict[str, str]]:
    """The name of each field to ask for, and what to know about it."""
    if "model.vocab_size" in hints:  # either will do
        hints = hints | {"model": hints.get("model", "")}
    return {field: {"name": capitalized(name_of(field)), "hint": hint} for field, hint in hints.items()}


def _own_file(text: str, name: str) -> dict[str, Any] | None:
    """A job, a stored result or a model's config."""
    if launch_format(text) or is_request_trace(text):
        return None
    try:
        table = parse_documents(text, name)[0].content
    except InputError:
        if text.lstrip().startswith("{") and not name.lower().endswith(_TABLE_SUFFIXES):
            raise
        return None
    keys = set(map(plain_key, table if isinstance(table, Mapping) else ()))
    # `job` and `plans` are stored results', and Axolotl's files have an `rl` of their own.
    if keys & {"train", "serve", "rl", "kernel", "phases", "job", "plans"} and "base_model" not in keys:
        job = msgspec.to_builtins(shown_job(parse_mapping(text, name)))
        return _values(job, job_fields(job))
    if keys & {"model_type", "architectures", "hidden_size"}:
        config = {key: value for key, value in parse_mapping(text, name).items() if value != ""}
        if name == CONFIG and not config.get("quantization_config") and sent_file(QUANT_CONFIG):
            config["quantization_config"] = read_mapping(QUANT_CONFIG)
        return _model_values({"_name_or_path": name} | config)
    return None


def _launch_or_data(text: str, name: str, answers: Mapping[str, Any]) -> dict[str, Any]:
    try:
        return _launch(text, name, answers)
    except UnknownFormatError as unknown:
        if is_request_trace(text):
            read_trace(name)
            return {"attach": "trace"}
        try:
            read_lengths(name, MAX_TOKENS, Notes())
        except InputError as error:
            as_lengths = InputError(f"{error} It was read as lengths, since {_NO_TRACE}.")
            raise as_lengths if name.lower().endswith(_TABLE_SUFFIXES) else unknown from None
        return {"attach": "train.lengths"}


def _launch(text: str, name: str, answers: Mapping[str, Any]) -> dict[str, Any]:
    imported = import_launch(text, answers, name=name)
    missing = {field: _WAY_OUT.split(way)[0] for field, way in imported.missing.items()}
    job, serve = imported.job, imported.job.get("serve")
    if serve is not None and not serve.keys() & {"rate", "concurrency", "trace"}:
        missing["serve.rate"] = "the workload"
    if missing:
        return {"missing": _asked(missing), "text": text}
    if "prefill" in job.get("plan", {}):  # no search names the settings to change in a script of two pools
        values = _values(job, job_fields(job))
        values["warnings"] += imported.warnings
    else:  # its warnings come with each answer
        values = _values(job, searched_fields(job)) | {"attach": "launch"}
    return values | {"format": imported.format, "assumed": [*imported.assumed, *values["assumed"]]}


def _values(job: Mapping[str, Any], fields: dict[str, str]) -> dict[str, Any]:
    is_tuning = fields.get("software", "").startswith("transformers") or "train.lora_rank" in fields
    tab = next((section for section in ("serve", "rl") if section in job), "finetune" if is_tuning else "train")
    return _model_values(job["model"]) | {"load": tab, "fields": fields}


def _model_values(source: Any) -> dict[str, Any]:
    """Only the keys that shape the model, so that a link can hold them, and the notes on the rest."""
    notes = Notes()
    model = load_model(source, notes).resolved
    chosen = {"model": model} if isinstance(model, str) else {"config": json.dumps(model, separators=(",", ":"))}
    return chosen | {"assumed": notes.assumed, "warnings": notes.warnings}
