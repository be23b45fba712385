"""Reading files as people save them, and writing files whole or not at all."""

import errno
import os
import sys
from codecs import BOM_UTF8
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from os import PathLike
from pathlib import Path
from threading import get_ident
from typing import Any

from flopcast.base.errors import InputError, quoted
from flopcast.io.limits import MAX_DOCUMENTS, MAX_FILE_BYTES
from flopcast.io.syntax import Document as Document
from flopcast.io.syntax import parse
from flopcast.io.syntax import parse_value as parse_value

FILES_READ: ContextVar[set[Path] | None] = ContextVar("files read", default=None)  # where a command keeps track
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]
_PIPED_IN = ContextVar("standard input", default=b"")
_SENT: ContextVar[Mapping[str, bytes] | None] = ContextVar("files in place of the disk", default=None)


def parse_documents(text: str, name: str) -> list[Document]:
    """Every document of a text. The suffix of its name, or else its look, tells the format."""
    found = parse(text, name)
    if len(found) == 1 and isinstance(found[0].content, list):
        if len(found[0].content) > MAX_DOCUMENTS:
            raise InputError(f"{name}: past the limit of {MAX_DOCUMENTS:,} items; split the file.")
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
def guarding_inputs() -> Iterator[None]:
    """Inside, nothing that has been read can be written over."""
    files, piped = FILES_READ.set(set()), _PIPED_IN.set(b"")
    try:
        yield
    finally:
        FILES_READ.reset(files)
        _PIPED_IN.reset(piped)


@contextmanager
def without_files(sent: Mapping[str, bytes] | None = None) -> Iterator[None]:
    """For jobs that come from someone else: inside, no name is a path, and nothing is read or downloaded.

    `sent` has the contents of the files that came with the job, by name. Those alone can be read.
    """
    token = _SENT.set(sent or {})
    try:
        yield
    finally:
        _SENT.reset(token)


def sent_file(name: str) -> bytes | None:
    return (_SENT.get() or {}).get(name)


def require_files(name: str) -> None:
    """Called before anything is opened or downloaded."""
    if _SENT.get() is not None:
        raise InputError(f"{quoted(name)} cannot be opened from here; give a built-in name, or its content inline.")


def existing_path(name: str, folder: Path | None = None) -> Path | None:
    """The file or folder that a user's text names, if there is one."""
    try:
        path = (folder or Path()) / Path(name).expanduser()
        return path if name and _SENT.get() is None and path.exists() else None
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
        elif path.is_file() and _is_input(path):
            problem = "it is an input of this command"
        else:
            return path
    except (OSError, ValueError, RuntimeError) as error:
        problem = getattr(error, "strerror", None) or str(error)
    raise InputError(f"cannot write {target}: {problem}; choose another path.")


def _is_input(path: Path) -> bool:
    """Of the running command. Standard input may be a pipe, so the files behind it are known by their content."""
    if (read := FILES_READ.get()) is None:
        return False
    if any(each.exists() and path.samefile(each) for each in read):
        return True
    piped = _PIPED_IN.get()
    return 0 < path.stat().st_size <= len(piped) and path.read_bytes() in piped


def note_input(path: Path) -> None:
    """No output of the running command may replace this file."""
    if (read := FILES_READ.get()) is not None:
        read.add(path.resolve())


def read_text(source: str) -> str:
    """A user's file, or standard input for `-`, in any usual encoding and with plain line ends."""
    return decode(read_bytes(source, name_of(source)), name_of(source))


def name_of(source: str) -> str:
    """For messages and results, which cannot hold the bytes of a path that is not UTF-8."""
    return "standard input" if source == "-" else source.encode(errors="replace").decode()


def read_bytes(source: str, name: str) -> bytes:
    if (sent := sent_file(source)) is not None:
        return sent
    require_files(name)
    try:
        if source == "-":
            data = sys.stdin.buffer.read(MAX_FILE_BYTES + 1) if sys.stdin else b""
            _PIPED_IN.set(_PIPED_IN.get() + data)
        else:
            note_input(path := Path(source).expanduser())
            with path.open("rb") as file:
                data = file.read(MAX_FILE_BYTES + 1)
    except (OSError, ValueError, RuntimeError) as error:
        raise InputError(f"cannot read {name}: {getattr(error, 'strerror', error)}; check the path.") from None
    if len(data) > MAX_FILE_BYTES:
        raise InputError(f"{name}: larger than the limit of {MAX_FILE_BYTES >> 20} MiB; split the file.")
    return data


def decode(data: bytes, name: str) -> str:
    """Unicode or Windows-1252, with plain line ends."""
    from charset_normalizer import from_bytes

    # With no sample to weigh (chunk_size=0), valid Unicode always wins. Statistics misread some short files.
    match = from_bytes(
        data.removeprefix(BOM_UTF8), steps=1, chunk_size=0, cp_isolation=_ENCODINGS, preemptive_behaviour=False
    ).best()
    if match is None or "\0" in (text := str(match)):
        raise InputError(f"{name}: not a text file; unzip or export it, and save it as UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n").replace("\xa0", " ").rstrip("\x1a")


def cache_folder() -> Path:
    """For what can be computed again. It may not exist yet; with no home, it is a folder that cannot be made."""
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111 (Path's may raise)
    return Path(os.devnull if home.startswith("~") else home, "flopcast")
