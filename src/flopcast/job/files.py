"""Reading YAML, JSON, JSON Lines and TOML as people save them, and writing files whole or not at all."""

import codecs
import json
import os
import re
import sys
import tomllib
import warnings
from collections.abc import Callable
from contextvars import ContextVar
from pathlib import Path
from typing import Any, NamedTuple

from flopcast.errors import InputError, quoted

MAX_FILE_BYTES = 64 * 2**20
MAX_YAML_BYTES = 2**20  # the YAML parser reads about a megabyte in ten seconds
FILES_READ: ContextVar[set[Path] | None] = ContextVar("files read", default=None)  # where a command keeps track
_JSON_SLIPS = {
    **dict.fromkeys("/#", "; JSON allows no comments"),
    **dict.fromkeys("}]", "; JSON allows no comma before a closing bracket"),
    "`": "; remove the Markdown fence",
}


class Document(NamedTuple):
    """One job, config or chip of a file. A line that cannot be read holds its error, so the rest still run."""

    place: str
    content: Any


def read_documents(source: str) -> list[Document]:
    """Every document of a file, or of standard input for `-`."""
    name = "standard input" if source == "-" else source
    text = decode(read_bytes(source, name), name)
    found = parser_for(source, text)(text, name)
    if len(found) == 1 and isinstance(found[0].content, list):
        found = [Document(f"{name}, item {index}", item) for index, item in enumerate(found[0].content, 1)]
    if not found:
        raise InputError(f"{name}: the file is empty.")
    return found


def read_mapping(source: str) -> dict[str, Any]:
    """The one table of keys and values that a file must hold."""
    first, *others = read_documents(source)
    if isinstance(first.content, InputError):
        raise InputError(f"{first.place}: {first.content}")
    if others:
        raise InputError(f"{source}: expected one document but found {len(others) + 1}; give each its own file.")
    if not isinstance(first.content, dict):
        raise InputError(f"{first.place}: expected keys and values, not {quoted(first.content)}.")
    return first.content


def existing_path(name: str, folder: Path | None = None) -> Path | None:
    """The file or folder that a user's text names, if there is one."""
    try:
        path = (folder or Path()) / Path(name).expanduser()
        return path if name and path.exists() else None
    except (OSError, ValueError, RuntimeError):
        return None


def write_whole(target: Path, text: str) -> None:
    """Replace a file in one step, so that a failure leaves the old one as it was."""
    try:
        if target.exists() and not target.is_file():  # a device or a pipe cannot be replaced
            target.write_text(text, encoding="utf-8")
            return
        real = target.resolve()
        if real in (FILES_READ.get() or ()):
            raise InputError(f"-o: {target} is an input of this command; choose another path.")
        draft = real.with_name(f".{real.name}.{os.getpid()}.tmp")
        try:
            draft.write_text(text, encoding="utf-8")
            draft.replace(real)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise InputError(f"cannot write {target}: {error.strerror}; choose another path.") from None


def read_bytes(source: str, name: str) -> bytes:
    try:
        if source == "-":
            data = sys.stdin.buffer.read(MAX_FILE_BYTES + 1)
        else:
            if (read := FILES_READ.get()) is not None:
                read.add(Path(source).resolve())
            with Path(source).open("rb") as file:
                data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot read {name}: {error.strerror}; check the path.") from None
    if len(data) > MAX_FILE_BYTES:
        raise InputError(f"{name}: larger than the limit of {MAX_FILE_BYTES >> 20} MiB; split the file.")
    return data


def decode(data: bytes, name: str) -> str:
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encodings = ["utf-16"]
    elif b"\0" in data[:2]:
        encodings = ["utf-16-be" if data[0] == 0 else "utf-16-le"]
    else:
        encodings = ["utf-8-sig", "cp1252"]
    for encoding in encodings:
        try:
            text = data.decode(encoding)
        except UnicodeDecodeError:
            continue
        if "\0" not in text:
            return text.replace("\r\n", "\n").replace("\r", "\n").replace("\xa0", " ").rstrip("\x1a")
    raise InputError(f"{name}: not a text file; save it as UTF-8.")


def parser_for(source: str, text: str) -> Callable[[str, str], list[Document]]:
    by_suffix = {".json": _json, ".jsonl": _json, ".ndjson": _json, ".toml": _toml, ".yaml": _yaml, ".yml": _yaml}
    if parser := by_suffix.get(Path(source).suffix.lower()):
        return parser
    if re.match(r'[\s\[]*\{\s*"', text):
        return _json
    return _toml if re.search(r"^[\w.-]+ *=", text, re.MULTILINE) else _yaml


def _json(text: str, name: str) -> list[Document]:
    """One JSON value or, where lines are whole objects, JSON Lines."""
    whole = _json_value(text)
    if not isinstance(whole, InputError):
        return [Document(name, whole)]
    lines = [(number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    if any(line.startswith("{") and line.rstrip().endswith("}") for _, line in lines) or not lines:
        return [Document(f"{name}, line {number}", _json_value(line)) for number, line in lines]
    raise InputError(f"{name}: {whole}")


def _json_value(text: str) -> Any:
    try:
        return json.loads(text, object_pairs_hook=_without_duplicates)
    except InputError as error:
        return error
    except json.JSONDecodeError as error:
        line = f"line {error.lineno}, " if "\n" in text.strip() else ""
        slip = _JSON_SLIPS.get(text[error.pos : error.pos + 1], "")
        return InputError(f"not valid JSON at {line}column {error.colno}: {error.msg}{slip}.")
    except (RecursionError, ValueError):
        return InputError("the JSON is nested too deeply or holds too long a number.")


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    table: dict[str, Any] = {}
    for key, value in pairs:
        if key in table:
            raise InputError(f"the key {quoted(key)} is given twice; keep one.")
        table[key] = value
    return table


def _toml(text: str, name: str) -> list[Document]:
    try:
        return [Document(name, tomllib.loads(text))]
    except (ValueError, RecursionError) as error:
        raise InputError(f"{name}: not valid TOML: {error}.") from None


def _yaml(text: str, name: str) -> list[Document]:
    from ruamel.yaml import YAML
    from ruamel.yaml.error import YAMLError

    if len(text) > MAX_YAML_BYTES:
        raise InputError(f"{name}: YAML is limited to {MAX_YAML_BYTES >> 20} MiB; use JSON Lines for many jobs.")
    try:
        with warnings.catch_warnings(action="ignore"):
            found = [each for each in YAML(typ="safe", pure=True).load_all(text) if each is not None]
    except (YAMLError, ValueError, TypeError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        where = f" at line {mark.line + 1}" if mark else ""
        problem = str(getattr(error, "problem", None) or error).split("\n")[0][:160]
        raise InputError(f"{name}: not valid YAML{where}: {problem}.") from None
    if len(found) == 1:
        return [Document(name, found[0])]
    return [Document(f"{name}, document {index}", each) for index, each in enumerate(found, 1)]


def parse_value(text: str, field: str) -> Any:
    """A value typed on the command line. Lists and tables are YAML; the rest is left for its field to read."""
    if text.lstrip().startswith(("[", "{")):
        return _yaml(text, field)[0].content
    return None if text.strip().lower() in ("", "null") else text
