"""Where results, warnings and errors go."""

from collections.abc import Callable, Iterable
from pathlib import Path

import click

from flopcast.errors import InputError
from flopcast.job.files import write_whole
from flopcast.report.machine import csv_text, json_line
from flopcast.report.text import paragraph, printable


def show(result: object, rows: Iterable[object], text: Callable[[], str], form: str, output: Path | None) -> None:
    emit(json_line(result) if form == "json" else csv_text(rows) if form == "csv" else text(), output)


def emit(text: str, output: Path | None) -> None:
    if output is not None and str(output) != "-":
        write_whole(output, text + "\n")
    elif text:
        try:
            click.echo(text)
        except BrokenPipeError:
            raise  # click ends quietly when the reader has gone
        except OSError as error:
            raise InputError(f"cannot write to standard output: {error.strerror}.") from None


def warn(warnings: Iterable[str]) -> None:
    for warning in dict.fromkeys(warnings):
        click.echo(paragraph(warning, "warning:", 9), err=True)


def complain(error: object) -> None:
    click.echo(f"error: {printable(str(error))}", err=True)
