"""The `run` command."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import click

import flopcast as api
from flopcast.base.errors import BAD_INPUT, InputError
from flopcast.cli.options import job_options, model_option, overrides
from flopcast.cli.output import complain, emit, output_options, warn, write_views
from flopcast.interop.job_files import jobs_in, under, with_notes
from flopcast.io.files import check_writable, write_whole
from flopcast.job.schema import Duration
from flopcast.job.validate import checked_value
from flopcast.report.machine import csv_text, json_line
from flopcast.report.terminal import text_of
from flopcast.report.text import duration, joined, listing, paragraph, stacked

_FILE, _SCOPE = click.Path(dir_okay=False, path_type=Path), click.Choice(["block", "step"], case_sensitive=False)
# Flags that mean something only beside another.
_NEEDS = {"layer": "layer_graph", "astra_sim_scope": "astra_sim", "astra_sim_limit": "astra_sim"}


class _Answer(NamedTuple):
    result: Any
    astra_sim: Any = None

    @property
    def record(self) -> Any:
        return self.result.to_dict() | {"astra_sim": self.astra_sim} if self.astra_sim else self.result

    @property
    def text(self) -> str:
        return joined(text_of(self.result), _astra_sim_text(self.astra_sim) if self.astra_sim else "")

    @property
    def warnings(self) -> list[str]:
        return [*self.result.warnings, *(self.astra_sim.warnings if self.astra_sim else ())]


@click.command()
@click.argument("files", nargs=-1, required=True)
@model_option
@job_options
@output_options
@click.option("--layer-graph", type=_FILE, help="Write one layer's graph for Graphviz, as out.dot.")
@click.option("--layer", type=int, metavar="N", help="Which, from 0; a typical one by default.")
@click.option("--astra-sim", metavar="PATH", help="Also time the network with this ASTRA-sim binary.")
@click.option("--astra-sim-scope", type=_SCOPE, help="What it times; block by default.")
@click.option("--astra-sim-limit", metavar="TIME", help="Give up on it after this long; 10min by default.")
def run(files: tuple[str, ...], form: str, output: Path | None, **flags: Any) -> None:
    """Forecast exactly the jobs in these files.

    Files are YAML, JSON, JSON Lines or TOML; - is standard input. A degree that a plan leaves out is 1, but dp fills
    the GPUs. A switch that it leaves out is off. Flags override every job, and those of serve work too. A bad job
    does not stop the others.
    """
    for flag, other in _NEEDS.items():
        if flags[flag] is not None and flags[other] is None:
            raise InputError(f"--{flag}: has no effect without --{other}; give both.".replace("_", "-"))
    fields, simulate = overrides(flags), _astra_sim(flags)
    jobs = list(jobs_in(files, fields))
    if flags["layer_graph"] is not None:
        _check_graph_path(flags["layer_graph"], output, len(jobs))
    outcomes = [(place, _outcome(job, fields, simulate)) for place, job in jobs]
    answers = [(place, outcome) for place, outcome in outcomes if not isinstance(outcome, InputError)]
    text = _text(outcomes, form)
    write_views([answer.result for _, answer in answers])
    if answers and flags["layer_graph"] is not None:
        write_whole(flags["layer_graph"], api.layer_graph(answers[0][1].result, flags["layer"]))
    if answers or output is None:  # if every job failed, an earlier output file stays as it is
        emit(text, output)
    warn(warning for _, answer in answers for warning in answer.warnings)
    for place, outcome in outcomes:
        if isinstance(outcome, InputError):
            complain(f"{place}: {outcome}" if place else outcome)
    if len(answers) < len(outcomes):
        raise SystemExit(BAD_INPUT)


def _text(outcomes: list[tuple[str, _Answer | InputError]], form: str) -> str:
    """JSON and CSV keep a row for each job that failed. A table leaves those to standard error."""
    if form != "table":
        records = [{"error": str(each)} if isinstance(each, InputError) else each.record for _, each in outcomes]
        return csv_text(records) if form == "csv" else "\n".join(map(json_line, records))
    sections = []
    for place, outcome in outcomes:
        if isinstance(outcome, _Answer):
            title = paragraph(f"== {place} ==") if len(outcomes) > 1 else ""
            sections.append(stacked(title, outcome.text))
    return joined(*sections)


def _check_graph_path(path: Path, output: Path | None, jobs: int) -> None:
    if jobs > 1:
        raise InputError(f"--layer-graph: shows one job, but there are {jobs:,}; run one at a time.")
    if str(path) == "-":
        raise InputError("--layer-graph: '-' is not a file; name one, as in --layer-graph out.dot.")
    if output is not None and check_writable(path).resolve() == output.resolve():
        raise InputError("--layer-graph: two outputs would go to the same file; give each its own.")


def _astra_sim(flags: dict[str, Any]) -> Callable[[Any], Any]:
    """What to do with each forecast. A wrong path is refused before any job runs."""
    if flags["astra_sim"] is None:
        return lambda _: None
    from flopcast.interop.timeline.chakra import TIME_LIMIT_S, checked_binary, run_astra_sim

    limit_s = checked_value(flags["astra_sim_limit"] or TIME_LIMIT_S, Duration, "--astra-sim-limit")
    binary, scope = checked_binary(flags["astra_sim"], limit_s), flags["astra_sim_scope"]
    return lambda result: run_astra_sim(result, binary, scope=scope or "block", time_limit_s=limit_s)


def _outcome(job: Any, fields: dict[str, Any], simulate: Callable[[Any], Any]) -> _Answer | InputError:
    if isinstance(job, InputError):
        return job
    try:
        result = with_notes(api.predict(checked_value(under(job, fields), dict, "job")), job)
        return _Answer(result, simulate(result))
    except InputError as error:
        return error


def _astra_sim_text(other: Any) -> str:
    work = "one block" if other.scope == "block" else "the whole step"
    title = f"ASTRA-sim, {work} on {other.ranks:,} ranks" + (" (cached)" if other.cached else "")
    times = f"{duration(other.time_s)}, beside {duration(other.forecast_s)} from flopcast ({other.ratio - 1:+.1%})"
    return f"{title}\n  {times}\n{listing(other.assumed, '; ', '  Assumed:', 11)}"
