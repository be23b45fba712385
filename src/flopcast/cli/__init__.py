"""The command line. Each command is a thin call of a public function, which it imports when it runs."""

import io
import os
import sys
from contextlib import suppress

# As shells report a process that SIGINT or SIGPIPE has ended.
INTERRUPTED, READER_GONE = 130, 141


def main() -> None:
    # Starting a pool of BLAS threads takes longer than any product that flopcast computes.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    try:
        _run()
    except (KeyboardInterrupt, SystemExit, OSError, MemoryError) as ending:
        sys.exit(_status_of(ending))


def _run() -> None:
    from flopcast.cli.commands import flopcast

    if "_FLOPCAST_COMPLETE" in os.environ:
        from flopcast.cli.completion import complete_values

        complete_values(flopcast)
    flopcast(prog_name="flopcast")


def _status_of(ending: BaseException) -> int | str | None:
    """click turns both Ctrl-C and a closed pipe into status 1, which would read as a failure of flopcast's own."""
    cause: BaseException | None = ending
    while cause and not isinstance(cause, KeyboardInterrupt | BrokenPipeError):
        cause = cause.__context__
    if isinstance(ending, SystemExit) and (ending.code != 1 or cause is None):
        status = ending.code
    elif cause:
        status = INTERRUPTED if isinstance(cause, KeyboardInterrupt) else READER_GONE
    else:
        status = 2
        with suppress(OSError):
            print(f"error: {_problem(ending)}", file=sys.stderr)
    _drop_unwritten()
    return status


def _problem(error: BaseException) -> str:
    if isinstance(error, OSError):
        return f"{error.filename or 'the output'}: {error.strerror or error}."
    return "out of memory; make the job smaller, or free some."


def _drop_unwritten() -> None:
    """Python would try it again on its way out, and print a complaint of its own."""
    for stream in filter(None, (sys.stdout, sys.stderr)):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
