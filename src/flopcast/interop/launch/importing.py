"""From a launch configuration to a job."""

from collections.abc import Callable, Mapping
from copy import deepcopy
from pathlib import Path
from typing import Any

from msgspec import to_builtins

from flopcast.base.errors import InputError
from flopcast.interop.job_files import with_import_notes
from flopcast.interop.launch.commands import HYDRA_TOOLS
from flopcast.interop.launch.draft import Draft
from flopcast.interop.launch.finetuning import FINETUNERS, built_in
from flopcast.interop.launch.formats import MAX_LAUNCH_CHARS, source_of
from flopcast.interop.launch.hydra import interpolated
from flopcast.interop.launch.options import Options
from flopcast.interop.launch.read.accelerate import read_accelerate
from flopcast.interop.launch.read.deepspeed import read_deepspeed
from flopcast.interop.launch.read.engines import read_sglang, read_vllm
from flopcast.interop.launch.read.finetuning import read_finetuning
from flopcast.interop.launch.read.grpo import read_grpo
from flopcast.interop.launch.read.megatron import read_megatron
from flopcast.interop.launch.read.nanotron import read_nanotron
from flopcast.interop.launch.read.nemo import read_nemo
from flopcast.interop.launch.read.nemo_rl import read_nemo_rl
from flopcast.interop.launch.read.pools import read_pools
from flopcast.interop.launch.read.torchtitan import read_torchtitan
from flopcast.interop.launch.read.verl import read_verl
from flopcast.io.files import decode
from flopcast.job.validate import checked_job
from flopcast.results.result import Result
from flopcast.workloads.dispatch import predict

MOST_LISTED = 40
_READERS: dict[str, Callable[[Options, Draft], None]] = {
    "megatron": read_megatron,
    "nemo": read_nemo,
    "torchtitan": read_torchtitan,
    "nanotron": read_nanotron,
    "deepspeed": read_deepspeed,
    "accelerate": read_accelerate,
    "vllm": read_vllm,
    "sglang": read_sglang,
    "verl": read_verl,
    "nemo_rl": read_nemo_rl,
    "trl_grpo": read_grpo,
    **dict.fromkeys(FINETUNERS, read_finetuning),
}


class Imported(Result, frozen=True, kw_only=True):
    format: str
    job: dict[str, Any]  # as far as it is known
    missing: dict[str, str]  # how to give each field that the file cannot say
    assumed: list[str]
    warnings: list[str]
    routine: tuple[str, ...] = ()  # a forecast's warnings that start so are left out

    def complete(self) -> dict[str, Any]:
        """The job, or an InputError that names all that is missing."""
        if self.missing:
            asked = "; ".join(f"{field} ({way})" for field, way in self.missing.items())
            raise InputError(f"the file does not say all that a job needs; give {asked}.")
        return self.job

    def forecast(self) -> Any:
        return self.with_notes(predict(self.complete()))

    def with_notes(self, result: Any) -> Any:
        return with_import_notes(result, self)


def import_launch(
    text: str, fields: Mapping[str, Any] | None = None, *, name: str = "", folder: Path | None = None
) -> Imported:
    """The job in the text of a launch configuration. A script is parsed, and never run.

    `fields` are dotted, as `system.gpus`. They supply what the text cannot say, and override what it does; `env.NAME`
    sets a script's variable. `name` is the file's. Files that the text names are read only if there is a `folder`.
    Raises InputError for text that cannot be read, and for a complete job whose plan is impossible.
    """
    imported = Configuration(text, fields or {}, name, folder).imported()
    if not imported.missing:
        predict(imported.job)
    return imported


class Configuration:
    """A launch configuration's options, which may be read again with changes."""

    def __init__(self, text: str, fields: Mapping[str, Any], name: str = "", folder: Path | None = None) -> None:
        self._start, self._source = Draft(fields), (text, name, folder)
        text = decode(text[: 2 * MAX_LAUNCH_CHARS + 1].encode(errors="replace"), name or "the text")
        self.format, self.values = source_of(text, name, folder, self._start)
        self.tool, self.fields = self.format.partition("-")[0], self._start.fields

    def with_fields(self, fields: Mapping[str, Any]) -> "Configuration":
        """The same file and environment, under other fields of the user's."""
        text, name, folder = self._source
        environment = {f"env.{variable}": value for variable, value in self._start.environment.items()}
        return Configuration(text, {**environment, **fields}, name, folder)

    def read(self, changes: Mapping[str, Any] | None = None) -> Draft:
        """A change to None removes an option."""
        draft = deepcopy(self._start)
        values = {**self.values, **(changes or {})}
        values = interpolated(values) if self.tool in HYDRA_TOOLS else values
        options = Options(self.tool, values | built_in(self.tool, values), draft.notes)
        draft.need("system.gpu", None)
        left: list[str] = []
        try:
            if draft.prefill_flags:
                left = read_pools(_READERS[self.tool], options, draft)
            else:
                _READERS[self.tool](options, draft)
        except InputError as error:
            absent = next((note for note in draft.notes.assumed if note.startswith("not set: ")), "")
            hint = f" These are {absent.partition(' (')[0]}." if absent and "env." in str(error) else ""
            raise InputError(f"{error}{hint}") from None
        if left := list(dict.fromkeys([*options.unmodelled(), *left])):
            more = f", and {len(left) - MOST_LISTED} more" if len(left) > MOST_LISTED else ""
            draft.notes.warn(f"Not modelled, and may affect speed or memory: {', '.join(left[:MOST_LISTED])}{more}.")
        return draft

    def imported(self, changes: Mapping[str, Any] | None = None, fields: Mapping[str, Any] | None = None) -> Imported:
        """Under all of the user's fields, or only these."""
        draft = self.read(changes)
        assumed, warnings = (list(dict.fromkeys(lines)) for lines in (draft.notes.assumed, draft.notes.warnings))
        job = draft.finished(self.fields if fields is None else fields)
        job = job if draft.missing else to_builtins(checked_job(job))
        notes: dict[str, Any] = {"assumed": assumed, "warnings": warnings, "routine": tuple(draft.routine)}
        return Imported(format=self.format, job=job, missing=draft.missing, **notes)
