"""Where results, warnings and errors go."""

import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

import click

from flopcast.cli.options import F
from flopcast.errors import InputError
from flopcast.job.files import write_whole
from flopcast.report.machine import csv_text, json_line
from flopcast.report.text import paragraph, printable

BAD_INPUT = 2

format_option = click.option(
    "--format",
    "form",
    type=click.Choice(["table", "json", "csv"], case_sensitive=False),
    default="table",
    help="table by default.",
)


def output_options(command: F) -> F:
    to_file = click.Path(dir_okay=False, path_type=Path)
    return format_option(click.option("-o", "--output", type=to_file, help="Write the result to this file.")(command))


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


def merged_warnings(by_label: Mapping[str, Iterable[str]]) -> list[str]:
    """The warnings of several results. One that recurs with other figures is given once, with where it recurs."""
    alike: dict[str, dict[str, str]] = {}
    for label, warnings in by_label.items():
        for warning in warnings:
            alike.setdefault(re.sub(r"\d+\.\d+", "", warning), {})[label] = warning
    texts = []
    for (label, warning), *others in (list(each.items()) for each in alike.values()):
        likewise = f" Likewise for {', '.join(other for other, _ in others)}." if others else ""
        texts.append(f"{label}: {warning}{likewise}")
    return texts


def complain(error: object) -> None:
    click.echo(f"error: {printable(str(error))}", err=True)
