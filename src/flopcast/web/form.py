"""Between the page's form and a job. A control is named after the flag that sets its field, or else after the field."""

import json
import shlex
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import unquote

from flopcast.base.errors import InputError, quoted
from flopcast.base.notes import Notes
from flopcast.interop.launch.importing import Configuration
from flopcast.interop.launch.rl_search import SEARCHED
from flopcast.io.files import parse_mapping, parse_value, read_text, sent_file
from flopcast.job.edit import settings_of, with_fields
from flopcast.job.quantities import BINARY, DECIMAL, PLAIN, parse_quantity
from flopcast.job.schema import NO_CAP, Job
from flopcast.models.configs import preset_named
from flopcast.models.names import preset_of
from flopcast.models.sources import load_model
from flopcast.web.api import bounded

Flags = Mapping[str, Mapping[str, str]]  # for each command, the flag that sets a field of the job
JOB_FILE = "job.yaml"
_LINE_WIDTH = 96
_TABLES = ("system", "train", "train.lengths", "serve", "rl", "plan")  # whose keys are fields of their own
_FILE_FIELDS = ("serve.trace", "train.lengths")


class Form:
    def __init__(self, values: Mapping[str, Any], flags: Flags) -> None:
        self._values = {name: text for name, value in values.items() if (text := str(value).strip())}
        self.is_comparison = self._values.get("view") == "compare"
        tab = self._values.get("load" if self.is_comparison else "view")
        self._kind, self._flags = tab if tab in ("serve", "rl") else "train", flags
        own = {field: self._values.get(flag) for field, flag in flags[self._kind].items()}
        own |= {name: text for name, text in self._values.items() if "." in name}
        self._controls = {field: text for field, text in own.items() if text}
        self._settings = [line.strip() for line in self._values.get("set", "").splitlines() if line.strip()]
        self.offers = [_offer(piece) for piece in self._values.get("offers", "").split(",") if piece]
        launch = self._values.get("launch", "")  # a link names the file, but does not hold it
        self.launch = launch if sent_file(launch) and not self.is_comparison else ""

    def job(self) -> dict[str, Any]:
        fields = {field: _number(text) for field, text in self._controls.items()}
        for field in _FILE_FIELDS:
            if (name := self._controls.get(field)) and sent_file(name) is None:
                raise InputError(f"{field}: {quoted(name)} is not here; drop it on the page again.")
        if self.is_comparison:
            if not self.offers:
                raise InputError("gpus: none is chosen; add the GPUs to compare.")
            fields["system.gpu"] = self.offers[0].partition("=")[0]
        job = with_fields({"model": self._model(), "system": {}, self._kind: {}}, fields)
        settings = (line for line in self._settings if not (self.launch and line.startswith("env.")))
        return dict(with_fields(job, settings_of(settings)))

    def _model(self) -> Any:
        config = self._values.get("config")
        if config:
            return parse_mapping(config, "config.json")
        if (name := self._values.get("model")) and not (preset_named(name, Notes()) or preset_of(name)):
            raise InputError(f"model: {quoted(name)} is not built in; drop its config.json on the page.")
        return name

    def typed(self) -> dict[str, str]:
        """The text of each field that has a control or a line."""
        lines = (line.partition("=") for line in self._settings)
        return self._controls | {field.strip(): value.strip() for field, _, value in lines}

    def launch_fields(self) -> dict[str, Any]:
        """The user's answers about the launch file, and all that they have since changed in the form."""
        answers = parse_mapping(self._values.get("answers", "{}"), "answers.json")
        job = Configuration(read_text(self.launch), answers, self.launch).imported().complete()
        before, now = searched_fields(job), self.typed()
        edits: dict[str, Any] = dict.fromkeys(before.keys() - now.keys())
        edits |= {field: parse_value(text, field) for field, text in now.items() if text != before.get(field)}
        if load_model(job["model"], Notes()).resolved != self._model():
            edits["model"] = self._model()
        return answers | edits

    def command(self) -> str:
        if self.is_comparison:
            return f"flopcast whatif {JOB_FILE} --compare {shlex.quote(','.join(self.offers))}"
        if "config" in self._values:
            return f"flopcast search {JOB_FILE}"
        start = f"flopcast {self._kind} {shlex.quote(self._values.get('model', ''))}"
        return _command(start, self._controls, self._flags[self._kind], self._settings)

    def launch_command(self, fields: Mapping[str, Any]) -> str:
        typed = dict.fromkeys(fields, "null") | dict(typed_fields(fields))
        return _command(f"flopcast search {shlex.quote(self.launch)}", typed, self._flags["train"], [])


def _command(start: str, fields: Mapping[str, str], flags: Mapping[str, str], settings: list[str]) -> str:
    given = [
        (flags[field], text) if field in flags and text != "null" else ("set", f"{field}={text}")
        for field, text in fields.items()
    ]
    lines = [start]
    for part in (f"--{flag} {shlex.quote(value)}" for flag, value in [*given, *(("set", line) for line in settings)]):
        if len(lines[-1]) + len(part) < _LINE_WIDTH:
            lines[-1] += f" {part}"
        else:
            lines.append(f"    {part}")
    return " \\\n".join(lines)


def _offer(piece: str) -> str:
    """Commas part the offers, so a price's own comes encoded, and leaves as a point."""
    name, _, price = unquote(piece).partition("=")
    number = parse_quantity(price, PLAIN) if "," in price else None
    return f"{name}={price if number is None else number}".removesuffix("=")


def _number(text: str) -> Any:
    """A plain number or a switch as one, so that the job file does not quote it."""
    try:
        number = json.loads(text) if text[0].isdigit() or text in ("true", "false") else text
    except ValueError:
        return text
    return number if json.dumps(number) == text else text


def job_fields(job: Mapping[str, Any]) -> dict[str, str]:
    """All but the model, which has controls of its own."""
    return dict(typed_fields({key: value for key, value in job.items() if key != "model"}))


def searched_fields(job: Mapping[str, Any]) -> dict[str, str]:
    """Of a launch file's job, those that the form shows: all but what a search chooses."""
    chosen = ["system.gpus"] if "serve" in job else SEARCHED if "rl" in job else []
    return job_fields(with_fields(job, dict.fromkeys(["plan", *chosen])))


def typed_fields(table: Mapping[str, Any], path: str = "") -> Iterator[tuple[str, str]]:
    """Each field of a job by its dotted name, as a user would type it."""
    for key, value in table.items():
        field = f"{path}{key}"
        if isinstance(value, Mapping) and field in _TABLES:
            yield from typed_fields(value, f"{field}.")
        elif type(value) is int and (field, value) != ("train.seq_len", NO_CAP):
            yield field, _suffixed(value, field)
        elif value is not None and type(value) is not int:
            yield field, value if isinstance(value, str) else json.dumps(value, default=str).removesuffix(".0")


def _suffixed(number: int, field: str) -> str:
    suffixes = DECIMAL if field == "train.tokens" else BINARY if field.endswith(("_len", "_tokens")) else {"": 1}
    suffix = max(
        (each for each in suffixes if number and number % suffixes[each] == 0), key=suffixes.__getitem__, default=""
    )
    return f"{number // suffixes[suffix]}{suffix.upper().replace('K', 'k')}"


def shown_job(raw: object) -> Job:
    job = bounded(raw)
    if job.kernel:
        raise InputError("kernel: the page shows whole jobs; run this one on the command line.")
    return job
