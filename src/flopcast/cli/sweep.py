"""The command that sweeps a job over a grid or a list of points."""

from __future__ import annotations

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from msgspec import structs

import flopcast as api
from flopcast.base.errors import BAD_INPUT, InputError, quoted
from flopcast.cli import INTERRUPTED
from flopcast.cli.options import field_named, is_model, job_from, job_of_model, job_options, model_option
from flopcast.cli.output import complain, output_options, show, warn, write_views
from flopcast.cli.progress import progress_bar
from flopcast.interop.job_files import with_notes
from flopcast.io.files import parse_value

if TYPE_CHECKING:
    from flopcast.studies.sweeps.dispatch import Progress

LOG_EVERY_S = 10.0


@click.command()
@click.argument("file", metavar="FILE|MODEL")
@click.option("--vary", multiple=True, metavar="FIELD=A,B,...", help="An axis of the grid; a range A..B doubles.")
@click.option("--minimize", metavar="COLUMN,...", help="Objectives of the Pareto set, as days,cost_usd.")
@click.option("--maximize", metavar="COLUMN,...", help="Likewise, as tokens_per_s.")
@click.option("--search/--no-search", default=None, help="Search the plan at each point (the default), or run it.")
@click.option("--workers", metavar="N", help="Local processes; one a core by default.")
@click.option("--scheduler", metavar="ADDRESS", help="Run on this Dask cluster; its scheduler file also works.")
@click.option("--restart", is_flag=True, help="Drop the rows of an interrupted sweep.")
@output_options
@model_option
@job_options
def sweep(file: str, vary: tuple[str, ...], form: str, output: Path | None, **flags: Any) -> None:
    """A job at every point of a grid or a list, each with its best layout.

    The file's `sweep` section, or --vary, gives the points. A FIELD is as for --set, or is the name of a flag or of a
    GPU's figure. MODEL takes the flags of train or serve. -o rows.csv or -o rows.parquet gets a row for each point.
    After an interruption, the same command resumes.

    \b
      flopcast sweep job.yaml --vary memory_gb=80,141,192 --vary gpus=256..2k
    """
    options = {name: flags.pop(name) for name in ("minimize", "maximize", "search", "workers", "scheduler", "restart")}
    job = job_of_model(file, flags) if is_model(file) else job_from(file, flags)
    rows_file, meter = _rows_file(output, form), _Meter()
    with _resumable(meter):
        found = api.sweep(job, _grid(vary), output=rows_file, folder=Path(file).parent, progress=meter.show, **options)
    found = with_notes(found, job)
    write_views(found)
    if rows_file:
        found, output = structs.replace(found, rows=None), None
    if not (rows_file and form == "csv"):
        show(found, found.rows or (), form, output)
    warn(found.warnings)
    if found.outcomes.keys() == {"failed"}:
        complain("every point failed, so the job itself may be at fault; see the reason above.")
        raise SystemExit(BAD_INPUT)


def _grid(vary: tuple[str, ...]) -> dict[str, Any]:
    grid = {}
    for axis in vary:
        field, _, values = (each.strip() for each in axis.partition("="))
        if (field := field_named(field)) in grid or not values:
            problem = "names a field twice" if values else "is not FIELD=VALUES"
            raise InputError(f"--vary: {quoted(axis)} {problem}; give each field once, as system.gpus=64,128.")
        grid[field] = parse_value(values, field)
    return grid


def _rows_file(output: Path | None, form: str) -> Path | None:
    """With any other name, --format json writes there what it would print."""
    if output is None or str(output) == "-":
        return None
    if output.suffix.lower() in (".csv", ".parquet") or form == "csv":
        return output
    if form == "table":
        raise InputError(f"-o: cannot tell the format of {output}; end it in .csv or .parquet, or give --format.")
    return None


class _Meter(ExitStack):
    """A bar on a terminal, and now and then a line in a log."""

    last: Progress | None = None
    _next_line_s = 0.0

    def show(self, now: Progress) -> None:
        if self.last is None:
            self._bar = self.enter_context(progress_bar(now.points - now.done))
            self._next_line_s = time.monotonic() + LOG_EVERY_S if now.workers else 0.0
        text = f"{now.done:,} of {now.points:,} points"
        if now.done < now.points and not now.workers:
            text += ", waiting for workers"
        elif now.resumed:
            text += f", {now.resumed:,} from the last run"
        self._bar.update(now.done - (self.last or now).done, text)
        self.last = now
        if self._bar.hidden and (time.monotonic() >= self._next_line_s or now.done == now.points):
            self._next_line_s, eta = time.monotonic() + LOG_EVERY_S, self._bar.format_eta()
            click.echo(f"sweep: {text}, {eta} left" if eta and now.done < now.points else f"sweep: {text}", err=True)


@contextmanager
def _resumable(meter: _Meter) -> Iterator[None]:
    """A batch system's SIGTERM ends the sweep as Ctrl-C does."""
    is_main = threading.current_thread() is threading.main_thread()
    before = signal.signal(signal.SIGTERM, signal.default_int_handler) if is_main else None
    try:
        with meter:
            yield
    except KeyboardInterrupt:
        done = f" after {meter.last.done:,} of {meter.last.points:,} points" if meter.last else ""
        click.echo(f"Interrupted{done}; the same command resumes.", err=True)
        raise SystemExit(INTERRUPTED) from None
    finally:
        if before is not None:
            signal.signal(signal.SIGTERM, before)
