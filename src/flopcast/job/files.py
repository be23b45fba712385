"""Reading YAML, JSON, JSON Lines and TOML as people save them, and writing files whole or not at all."""

import codecs
import errno
import json
import os
import re
import sys
import tomllib
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from os import PathLike
from pathlib import Path
from threading import get_ident
from typing import Any, NamedTuple

from flopcast.errors import InputError, quoted

MAX_FILE_BYTES = 64 * 2**20
MAX_YAML_BYTES = 2**20  # the YAML parser reads about a megabyte in ten seconds
FILES_READ: ContextVar[set[Path] | None] = ContextVar("files read", default=None)  # where a command keeps track
_FILES_ALLOWED = ContextVar("files allowed", default=True)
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
    return parse_documents(read_text(source), name_of(source))


def parse_documents(text: str, name: str) -> list[Document]:
    """Every document of a text. The suffix of its name, or else its look, tells the format."""
    found = parser_for(name, text)(text, name)
    if len(found) == 1 and isinstance(found[0].content, list):
        found = [Document(f"{name}, item {index}", item) for index, item in enumerate(found[0].content, 1)]
    if not found:
        raise InputError(f"{name}: the file is empty.")
    return found


def read_mapping(source: str) -> dict[str, Any]:
    """The one table of keys and values that a file must hold."""
    return parse_mapping(read_text(source), name_of(source))


def parse_mapping(text: str, name: str) -> dict[str, Any]:
    first, *others = parse_documents(text, name)
    if isinstance(first.content, InputError):
        raise InputError(f"{first.place}: {first.content}")
    if others:
        raise InputError(f"{name}: expected one document but found {len(others) + 1}; give each its own file.")
    if not isinstance(first.content, dict):
        raise InputError(f"{first.place}: expected keys and values, not {quoted(first.content)}.")
    return first.content


@contextmanager
def without_files() -> Iterator[None]:
    """For jobs that come from someone else: inside, no name is a path, and nothing is read or downloaded."""
    token = _FILES_ALLOWED.set(False)
    try:
        yield
    finally:
        _FILES_ALLOWED.reset(token)


def require_files(name: str) -> None:
    """Called before anything is opened or downloaded."""
    if not _FILES_ALLOWED.get():
        raise InputError(f"{quoted(name)} cannot be opened from here; give a built-in name, or its content inline.")


def existing_path(name: str, folder: Path | None = None) -> Path | None:
    """The file or folder that a user's text names, if there is one."""
    try:
        path = (folder or Path()) / Path(name).expanduser()
        return path if name and _FILES_ALLOWED.get() and path.exists() else None
    except (OSError, ValueError, RuntimeError):
        return None


def write_whole(target: str | PathLike[str], content: str | bytes) -> None:
    """Replace a file in one step, so that a failure leaves the old one as it was. Text is written as UTF-8."""
    data = content.encode(errors="replace") if isinstance(content, str) else content
    with drafted(target) as draft:
        draft.write_bytes(data)


@contextmanager
def drafted(target: str | PathLike[str]) -> Iterator[Path]:
    """A path to write to, which takes the target's place only if the block ends well."""
    path = check_writable(target)
    try:
        if path.exists() and not path.is_file():  # a device or a pipe cannot be replaced
            yield path
            return
        real = path.resolve()
        draft = real.with_name(f".{os.getpid()}-{get_ident()}.{real.name[-50:]}")
        try:
            yield draft
            if real.exists():
                draft.chmod(real.stat().st_mode)
            draft.replace(real)
        finally:
            draft.unlink(missing_ok=True)
    except BrokenPipeError:
        raise  # the reader has gone, which is no error
    except OSError as error:
        way_out = "free some space, or choose" if error.errno in (errno.ENOSPC, errno.EDQUOT) else "choose"
        raise InputError(f"cannot write {target}: {error.strerror or error}; {way_out} another path.") from None


def check_writable(target: str | PathLike[str]) -> Path:
    """What can be known before the work that fills the file."""
    try:
        path = Path(target).expanduser()
        if path.is_dir():
            problem = "it is a folder"
        elif not path.parent.is_dir():
            problem = f"there is no folder {path.parent}"
        elif path.is_file() and path.resolve() in (FILES_READ.get() or ()):
            problem = "it is an input of this command"
        else:
            return path
    except (OSError, ValueError, RuntimeError) as error:
        problem = getattr(error, "strerror", None) or str(error)
    raise InputError(f"cannot write {target}: {problem}; choose another path.")


def read_text(source: str) -> str:
    """A user's file, or standard input for `-`, in any usual encoding and with plain line ends."""
    return decode(read_bytes(source, name_of(source)), name_of(source))


def name_of(source: str) -> str:
    return "standard input" if source == "-" else source


def read_bytes(source: str, name: str) -> bytes:
    require_files(name)
    try:
        if source == "-":
            data = sys.stdin.buffer.read(MAX_FILE_BYTES + 1) if sys.stdin else b""
        else:
            path = Path(source).expanduser()
            if (read := FILES_READ.get()) is not None:
                read.add(path.resolve())
            with path.open("rb") as file:
                data = file.read(MAX_FILE_BYTES + 1)
    except (OSError, ValueError, RuntimeError) as error:
        raise InputError(f"cannot read {name}: {getattr(error, 'strerror', error)}; check the path.") from None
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
