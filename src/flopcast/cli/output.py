"""Where results, warnings and errors go."""

import sys
import textwrap
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import click

import flopcast as api
from flopcast.base.errors import InputError
from flopcast.cli.options import F
from flopcast.io.files import check_writable, write_whole
from flopcast.report.machine import csv_text, json_line
from flopcast.report.terminal import text_of
from flopcast.report.text import brief, printable, warnings_text

_VIEWS = "flopcast.views"  # in click's context: the file that each of --report and --timeline names
_DETAILS = "flopcast.details"  # likewise, whether --details was given
_WITHOUT_REPORT = ("list", "import", "export", "schema", "measure")
_WITH_TIMELINE = ("train", "serve", "rl", "plan", "run", "search", "fewest-gpus", "largest-batch", "longest-sequence")

_FORMS = {".csv": "csv", ".json": "json", ".jsonl": "json"}  # by the ending of -o
_NOT_YAML = "no result is written as YAML; name a .json file, which keeps a forecast's job, or .txt for the table"
_NO_FORM = {".yaml": _NOT_YAML, ".yml": _NOT_YAML, ".html": "writes no page; use --report for that"}

_format_option = partial(
    click.option, "--format", "form", type=click.Choice(["table", "json", "csv"], case_sensitive=False)
)
format_option = _format_option(default="table", help="table by default.")


def output_options(command: F) -> F:
    to_file, command = click.Path(dir_okay=False, path_type=Path), view_options(command)
    command = click.option("-o", "--output", type=to_file, help="Write the result to this file.")(command)
    return _format_option(callback=_form, help="table, unless -o names a .csv or .json file.")(command)


def _form(ctx: click.Context, _: click.Parameter, given: str | None) -> str:
    """Click handles the flags that were given before those that were not, so -o is known when it is needed."""
    output = ctx.params.get("output")
    suffix = output.suffix.lower() if isinstance(output, Path) else ""
    if suffix in _NO_FORM and not given:
        raise InputError(f"-o: {_NO_FORM[suffix]}.")
    form = _FORMS.get(suffix, "table")
    is_summary = (ctx.command.name, form) == ("sweep", "csv")  # the rows go to the file, and the form is the summary's
    return given or ("table" if is_summary else form)


class _ViewOption(click.Option):
    """Where it makes no sense it is left out of the help, and refused before any work."""

    def refusal(self, ctx: click.Context) -> str | None:
        command = ctx.command.name
        if self.name == "report" and command in _WITHOUT_REPORT:
            return f"`{command}` has nothing to chart; leave the flag out"
        if self.name == "timeline" and command not in _WITH_TIMELINE:
            return f"`{command}` simulates no single deployment; use it with train, serve, rl, search or run"
        return None

    def get_help_record(self, ctx: click.Context) -> tuple[str, str] | None:
        return None if self.refusal(ctx) else super().get_help_record(ctx)


def view_options(command: F) -> F:
    """--details, --report and --timeline. The command does not see them: `emit` and `write_views` act on them."""
    helps = {
        "--timeline": "Write the simulated steps for Perfetto, as out.pftrace.",
        "--report": "Write a page with charts, as out.html; or only the charts, as .svg or .png.",
    }
    for flag, text in helps.items():
        option = click.option(flag, cls=_ViewOption, metavar="FILE", expose_value=False, callback=_note_view, help=text)
        command = option(command)
    text = "Also show the breakdowns, and every default taken."
    return click.option("--details", is_flag=True, expose_value=False, callback=_note_details, help=text)(command)


def _note_details(ctx: click.Context, _: click.Parameter, is_given: bool) -> None:
    ctx.meta[_DETAILS] = is_given


def _note_view(ctx: click.Context, option: click.Parameter, value: str | None) -> None:
    if value is None:
        return
    assert isinstance(option, _ViewOption)
    flag, views = f"--{option.name}", ctx.meta.setdefault(_VIEWS, {})
    if refusal := option.refusal(ctx):
        raise InputError(f"{flag}: {refusal}.")
    if value == "-":
        raise InputError(f"{flag}: cannot go to standard output; name a file.")
    if flag == "--report":
        from flopcast.report.html import check_report_path

        views[flag] = check_report_path(value, flag)
    else:
        views[flag] = check_writable(value)


def write_views(result: Any) -> None:
    """Write the report and the timeline, if they were asked for. A list is the results of several jobs."""
    ctx = click.get_current_context()
    views: dict[str, Path] = ctx.meta.pop(_VIEWS, {})
    paths = [path.resolve() for path in (*views.values(), ctx.params.get("output")) if isinstance(path, Path)]
    if len(set(paths)) < len(paths):
        raise InputError(f"{min(views)}: two outputs would go to the same file; give each its own.")
    if not views or (isinstance(result, list) and not result):
        return
    if isinstance(result, list) and len(result) == 1:
        result = result[0]
    if "--timeline" in views:
        if isinstance(result, list):
            raise InputError(f"--timeline: shows one job, but there are {len(result):,}; run one at a time.")
        if simulated := _simulated(result):
            api.write_timeline(simulated, views["--timeline"])
        else:  # not fitting is an answer, which is still shown
            warn(["No timeline is written: nothing fits, or nothing meets the limits."])
    if "--report" in views:
        api.write_report(result, views["--report"])


def _simulated(result: Any) -> Any:
    """What a timeline would show: of a sizing, the plan that it found. None where there is no such thing."""
    if hasattr(result, "phases"):
        raise InputError("--timeline: shows one job, but this has phases; run one as a job of its own.")
    if hasattr(result, "tried"):
        return result.best
    is_idle = getattr(result, "plans", None) == [] or (hasattr(result, "kv_cache_tokens") and not result.fits)
    return None if is_idle else result


def show(
    result: Any, rows: Iterable[object], form: str, output: Path | None, text: Callable[[Any], str] = text_of
) -> None:
    write_views(result)
    if form == "json":
        emit(json_line(result), output)
    elif form == "csv":
        emit(csv_text(rows), output)
    else:
        emit(text(result), output)


def emit(text: str, output: Path | None) -> None:
    if brief(text) != text and not click.get_current_context().meta.get(_DETAILS):
        text = f"{brief(text)}\n--details adds the breakdowns and every default."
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
    if text := warnings_text(warnings):
        click.echo(text, err=True)


def complain(error: object) -> None:
    """One line for scripts and logs. For people it is wrapped, without cutting a path."""
    line = f"error: {printable(str(error))}"
    if sys.stderr and sys.stderr.isatty():
        import shutil  # slow to load

        width = min(shutil.get_terminal_size().columns, 100)
        line = textwrap.fill(line, width, subsequent_indent=" " * 7, break_long_words=False, break_on_hyphens=False)
    click.echo(line, err=True)
