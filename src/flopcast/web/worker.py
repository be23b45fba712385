"""The inside of a worker process. Every request is parsed and answered here, and none in the server's process."""

import math
import re
import signal
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from typing import NamedTuple

import msgspec

from flopcast.base.errors import InputError
from flopcast.io.files import without_files
from flopcast.web.form import Flags as Flags
from flopcast.web.wording import worded

MAX_MEMORY_BYTES = 2 * 2**30
_FIELD = re.compile(r"[a-z_]+(?:\.\w+|\[\d+\])*(?=: )")
# Ways out that hold only on the command line.
_OFFERS_A_FILE = re.compile(r"there is no file|of your own.* also works|hub id \(owner/name\)")
_NO_FILES = " But this server opens no files and downloads nothing: give the content itself."
_OUTSIDE = {"socket.connect", "socket.getaddrinfo", "subprocess.Popen", "os.system", "os.exec", "os.posix_spawn"}


class Reply(NamedTuple):
    status: int
    body: bytes


def reply_to(question: str, body: bytes, flags: Flags, limit_s: float) -> Reply:
    from flopcast.web.warm import answer

    _die_after(math.ceil(limit_s) + 1)  # a call that holds the GIL would keep the pool from stopping this process
    with without_files():
        reply = _reply(answer, question, body, flags)
    _die_after(0)
    return reply


def start() -> None:
    import_module("flopcast.web.warm")
    _confine()


def _reply(answer: Callable[[str, bytes, Flags], object], question: str, body: bytes, flags: Flags) -> Reply:
    def reply(status: int, content: object) -> Reply:
        return Reply(status, msgspec.json.encode(worded(content) if question.startswith("/page/") else content))

    try:
        return reply(200, answer(question, body, flags))
    except InputError as error:
        return reply(400, _refusal(f"{error}{_NO_FILES if _OFFERS_A_FILE.search(str(error)) else ''}"))
    except (RecursionError, UnicodeEncodeError):
        return reply(400, _refusal("request: is nested too deeply, or holds text that is not Unicode."))
    except MemoryError:
        limit = f"this server's limit of {MAX_MEMORY_BYTES >> 30} GiB"
        return reply(400, _refusal(f"request: needs more memory than {limit}; use the command line."))
    except Exception:
        traceback.print_exc()
        failure = "flopcast failed on this request. The server's output has the details; please report it."
        return reply(500, _refusal(failure))


def _refusal(message: str) -> dict[str, str]:
    field = _FIELD.match(message)
    return {"error": message.encode(errors="replace").decode()} | ({"field": field[0]} if field else {})


def _confine() -> None:
    """For the rest of this process: no network, no other program, and bounded memory."""
    sys.addaudithook(_refuse_outside)
    if sys.platform == "linux":
        import resource

        with suppress(ValueError):  # the limit is lower already
            resource.setrlimit(resource.RLIMIT_DATA, (MAX_MEMORY_BYTES, MAX_MEMORY_BYTES))


def _refuse_outside(event: str, _: object) -> None:
    """The second line of defence, for code that forgets to call `require_files`."""
    if event in _OUTSIDE:
        raise InputError("request: this server downloads nothing and runs no other program.")


def _die_after(seconds: int) -> None:
    if sys.platform != "win32":
        signal.alarm(seconds)
