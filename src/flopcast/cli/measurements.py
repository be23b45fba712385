"""The commands that take measurements, and that compare forecasts with them."""

import json
from collections import defaultdict
from pathlib import Path
from typing import Any

import click

import flopcast as api
from flopcast.base.errors import BAD_INPUT, InputError
from flopcast.cli.options import JOB_FLAGS, F, job_from, job_options, model_option, set_option
from flopcast.cli.output import complain, emit, format_option, output_options, show, view_options, warn
from flopcast.interop.job_files import jobs_in, with_notes
from flopcast.io.files import FILES_READ, check_writable, existing_path, name_of
from flopcast.job.edit import settings_of
from flopcast.job.schema import Duration
from flopcast.job.validate import checked_value
from flopcast.report.machine import json_line
from flopcast.report.text import listing, paragraph

_CASE_FLAGS = ("gpu", "gpus", "instance", "examples", "lengths", "software", "calibration")
_MOST_ERRORS_SHOWN = 20


def case_options(command: F) -> F:
    """The flags that change the job of every case."""
    command = model_option(set_option(command))
    for flag in reversed(_CASE_FLAGS):
        _, form, text = JOB_FLAGS[flag]
        text = "Replaces the software of every case." if flag == "software" else text
        command = click.option(f"--{flag}", metavar=form, help=text)(command)
    return command


def case_fields(flags: dict[str, Any]) -> dict[str, Any]:
    given = {JOB_FLAGS[flag][0]: flags[flag] for flag in _CASE_FLAGS if flags[flag] is not None}
    return given | ({"model": flags["model"]} if flags["model"] else {}) | settings_of(flags["settings"])


def _sources(files: tuple[str, ...], fields: dict[str, Any]) -> list[Any]:
    """Training logs and traces make a run with the job that comes before them."""
    from flopcast.calibration.diagnosis.verdict import is_run_file

    sources: list[Any] = []
    for file in files:
        if not ((path := existing_path(file)) and path.is_file() and is_run_file(file)):
            sources.append(file)
            continue
        if not sources:
            raise InputError(f"{name_of(file)}: a training log or trace needs its job; give the job's file before it.")
        if isinstance(sources[-1], str):
            sources[-1] = _run_of(sources[-1], fields) | {"logs": []}
        sources[-1]["logs"].append(file)
    return sources


def _run_of(file: str, fields: dict[str, Any]) -> dict[str, Any]:
    """A run of the job or launch configuration in the file, as yet without measurements."""
    (place, job), *others = jobs_in((file,), fields)
    if isinstance(job, InputError):
        raise job
    if others:
        raise InputError(f"{name_of(file)}: has several jobs, but a measurement belongs to one; give that one.")
    return {"suite": Path(name_of(file)).stem, "place": place, "job": dict(job)}


@click.command()
@click.argument("job", metavar="JOB")
@click.argument("files", nargs=-1, required=True, metavar="LOG_OR_TRACE...")
@model_option
@job_options
@output_options
def diagnose(job: str, files: tuple[str, ...], form: str, output: Path | None, **flags: Any) -> None:
    """Is a training run normal and, if not, why?

    JOB is a job or a launch file, as for run. The other files are the run's logs (Megatron, NeMo, torchtitan, or the
    Trainer and its trainer_state.json) and traces of PyTorch's profiler from any ranks, plain or gzipped.
    """
    given = job_from(job, flags)
    found = with_notes(api.diagnose(dict(given), files), given)
    summary = {"measured_step_time_s": found.measured_step_time_s, "is_normal": found.is_normal}
    rows = [summary | cause.to_dict() for cause in found.causes] or [summary]
    show(found, rows, form, output)
    warn(found.warnings)


@click.command()
@click.argument("files", nargs=-1, metavar="[CASES]...")
@click.option("--case", metavar="ID", help="Show where this one case and its forecast part.")
@click.option("--worst", default="5", metavar="N", show_default=True, help="How many of the worst cases to list.")
@case_options
@output_options
def validate(
    files: tuple[str, ...], case: str | None, worst: Any, form: str, output: Path | None, **flags: Any
) -> None:
    """Error against measured runs.

    CASES are files of measured runs, a job followed by its training logs or traces, logs of nccl-tests, or GEMM
    timings in CSV; - is standard input. Without any, the published runs that ship with flopcast are scored. A case that
    gets no answer counts as wrong, and the exit status is 2.
    """
    fields = case_fields(flags)
    found = api.validate(_sources(files, fields) or None, fields, case=case, worst=worst)
    rows = (len(found.cases) == 1 and found.cases[0].comparisons) or found.scores
    if len(found.unanswered) < len(found.cases) or output is None:  # errors alone are not worth an earlier result
        show(found, rows, form, output)
    warn(found.warnings)
    places = defaultdict(list)
    for outcome in found.cases:
        if outcome.error:
            places[outcome.error].append(f"{outcome.place} ({outcome.id})")
    for error, (first, *others) in list(places.items())[:_MOST_ERRORS_SHOWN]:
        complain(f"{first}{f' and {len(others):,} more' if others else ''}: {error}")
    if len(places) > _MOST_ERRORS_SHOWN:
        complain(f"{len(places) - _MOST_ERRORS_SHOWN:,} more errors; --format json lists them all.")
    if places:
        raise SystemExit(BAD_INPUT)


@click.command()
@click.argument("files", nargs=-1, required=True, metavar="FILE...")
@click.option("--step-time", metavar="SECONDS", help="FILE is one job or launch file, whose steps took this long.")
@click.option(
    "--force", is_flag=True, help="Fit runs that look too slow to be healthy, whatever that does to the chip."
)
@case_options
@format_option
@view_options
@click.option("-o", "--output", type=click.Path(dir_okay=False, path_type=Path), help="Write the calibration here.")
def calibrate(
    files: tuple[str, ...], step_time: str | None, force: bool, form: str, output: Path | None, **flags: Any
) -> None:
    """Fit constants to your own measurements, for --calibration.

    FILEs are measured runs, a job followed by its training logs or traces, logs of nccl-tests, GEMM timings in CSV, or
    what `flopcast measure` wrote. Constants move only as far as the evidence warrants. With --calibration, the fit
    starts from that one.
    """
    from flopcast.report.calibration import calibration_text

    if output is not None:
        check_writable(output)
    if step_time is not None and len(files) > 1:
        raise InputError(f"--step-time: belongs to one job, but there are {len(files)} files; give one.")
    sources = _sources(files, case_fields(flags))
    if step_time is not None:
        measured = {"step_time_s": checked_value(step_time, Duration, "--step-time")}
        sources = [_run_of(files[0], case_fields(flags)) | {"measured": measured}]
    found = api.calibrate(sources, case_fields(flags), force=force)
    if flags["calibration"]:  # the new one has all of it, and so may take its place
        (FILES_READ.get() or set()).discard(Path(flags["calibration"]).resolve())
    if output is not None:
        emit(json.dumps(found.calibration, indent=2), output)
    if str(output) != "-":
        saved = f"Wrote {output}; forecasts take it as --calibration."
        where = saved if output else "Nothing is saved; -o FILE does that."
        show(found, found.moves, form, None, lambda _: calibration_text(found, where))
    warn(found.warnings)


@click.command()
@click.option("--device", metavar="NAME", help="cpu, cuda or cuda:1; by default the first GPU, or else the CPU.")
@click.option("--gpu", metavar="NAME|FILE", help="The part that the device is, if its name does not tell.")
@click.option("-o", "--output", type=click.Path(dir_okay=False, path_type=Path), help="Write the timings to this file.")
def measure(device: str | None, gpu: str | None, output: Path | None) -> None:
    """Time GEMMs, attention and copies on this machine.

    Needs PyTorch. Writes JSON Lines that validate and calibrate read.
    """
    if output is not None:
        check_writable(output)
    found = api.measure(device, gpu, progress=lambda line: click.echo(paragraph(line), err=True))
    emit("\n".join(map(json_line, found.runs)), output)
    if found.assumed:
        click.echo(listing(found.assumed, "; ", "Assumed", 9), err=True)
    warn(found.warnings)
