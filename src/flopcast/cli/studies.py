"""The commands that take many searches: sizing a job, strong scaling, and changes of hardware."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import click

import flopcast as api
from flopcast.base.errors import InputError
from flopcast.cli.options import (
    F,
    doubling_range,
    is_file_of_job,
    is_model,
    job_from,
    job_of_model,
    job_options,
    model_option,
    overrides,
)
from flopcast.cli.output import output_options, show, warn
from flopcast.cli.progress import showing_progress
from flopcast.interop.job_files import LaunchJob, read_job, with_notes
from flopcast.job.schema import Degree
from flopcast.report.text import with_warnings_of

NODE_GPUS = 8  # a launch file's batch is for each GPU, so one that does not count them is read as on a node


def _job_input(command: F) -> F:
    job_option = click.option("--job", "file", metavar="FILE", help="Start from this job or launch file.")
    return click.argument("model", required=False)(job_option(job_options(output_options(command))))


def _job(flags: dict[str, Any], *, finds_gpus: bool = False) -> Any:
    """A job or a launch configuration may stand in MODEL's place."""
    if flags["model"] is None and flags["file"] is None:
        raise InputError("model: missing; name one, such as llama-3.1-8b, or a job or a launch file.")
    if flags["file"] is None and is_file_of_job(flags["model"]):
        flags = flags | {"file": flags["model"], "model": None}
    if flags["file"] is None:
        return job_from(None, flags)
    job = _open_job(flags["file"], flags, {"system.gpus": NODE_GPUS} if finds_gpus else {})
    if finds_gpus and isinstance(job, LaunchJob) and flags["gpus"] is None:
        del job["system"]["gpus"]
    return job


def _open_job(file: str, flags: dict[str, Any], stand_ins: dict[str, Any]) -> Any:
    """A launch configuration's plan is left to the search. `stand_ins` fill fields that it lacks and the study sets."""
    if isinstance(source := read_job(file, overrides(flags)), dict):
        return source
    from flopcast.interop.launch.improving import with_open_plan

    lacking = {field: stand_ins[field] for field in stand_ins.keys() & source.read().missing.keys()}
    return with_open_plan(source.with_fields({**source.fields, **lacking}))


def _show(size: Callable[[Any], api.Sizing], job: Any, form: str, output: Path | None) -> None:
    with showing_progress():
        sizing = with_notes(size(job), job)
    show(sizing, [sizing], form, output)
    warn(sizing.warnings)


@click.command("fewest-gpus")
@click.option(
    "--days",
    "--deadline-days",
    "deadline_days",
    metavar="DAYS",
    help="The run must finish in this time; needs --tokens.",
)
@click.option("--max-gpus", metavar="N", help="The most to try; 64k by default.")
@_job_input
def fewest_gpus(deadline_days: str | None, max_gpus: str | None, form: str, output: Path | None, **flags: Any) -> None:
    """The fewest GPUs that fit, or that meet a deadline.

    It takes the flags of train, without --gpus, and tries 1, 2, 4, then whole nodes.
    """
    job = _job(flags, finds_gpus=True)
    _show(partial(api.fewest_gpus, deadline_days=deadline_days, max_gpus=max_gpus), job, form, output)


@click.command("largest-batch")
@_job_input
def largest_batch(form: str, output: Path | None, **flags: Any) -> None:
    """The largest batch without gradient accumulation.

    That is dp x micro-batch; with accumulation, memory sets no limit. It takes the flags of train, without a batch.
    """
    _show(api.largest_batch, _job(flags), form, output)


@click.command("longest-sequence")
@_job_input
def longest_sequence(form: str, output: Path | None, **flags: Any) -> None:
    """The longest sequence that fits.

    It takes the flags of train, without --seq-len. The batch is one sequence for each GPU, unless you give one.
    """
    _show(api.longest_sequence, _job(flags), form, output)


@click.command()
@click.option("--counts", metavar="N,N,...", help="The GPU counts; a range such as 64..4k doubles.")
@_job_input
def scaling(counts: str | None, form: str, output: Path | None, **flags: Any) -> None:
    """The best layout and its efficiency at each GPU count.

    The batch stays the same (strong scaling). It takes the flags of train; the counts double up to --gpus.
    """
    ranges = [] if counts is None else [doubling_range(text, Degree, "counts") for text in counts.split(",")]
    job = _job(flags)
    with showing_progress():
        found = with_notes(api.strong_scaling(job, [gpus for span in ranges for gpus in span] or None), job)
    show(found, found.points, form, output)
    results = {f"{point.gpus} GPUs": with_notes(point.best, job) for point in found.points}
    warn(with_warnings_of(found.warnings, results))


@click.command()
@click.argument("file", metavar="FILE|MODEL")
@click.option("--factor", metavar="X", help="How many times better each resource gets; 2 by default.")
@click.option("--changes", metavar="NAME,...", help="Only these, as compute,memory-size; all nine by default.")
@click.option("--compare", metavar="GPU[=USD],...", help="Compare these GPUs instead, as h100=2.5,b200=5.")
@click.option("--workers", metavar="N", help="Local processes; one a core by default.")
@output_options
@model_option
@job_options
def whatif(
    file: str, factor: Any, changes: Any, compare: Any, workers: Any, form: str, output: Path | None, **flags: Any
) -> None:
    """Which hardware change pays most, or which GPU.

    It doubles in turn compute, memory bandwidth, memory size, caches, link bandwidth, NIC bandwidth, domain size and
    the power limit, and halves latency. For each it searches again the plan fields that the job leaves out. MODEL takes
    the flags of train or serve.
    """
    if compare is not None and (factor is not None or changes is not None):
        raise InputError("--compare: takes whole GPUs, so --factor and --changes have no use; leave them out.")
    if is_model(file):
        job = job_of_model(file, flags)
    elif compare is None:
        job = job_from(file, flags)
    else:  # a layout that was written for one GPU would be unfair to the others
        job = _open_job(file, flags, {"system.gpu": compare.partition(",")[0].partition("=")[0]})
    with showing_progress():
        if compare is None:
            found = with_notes(api.whatif(job, factor=factor, changes=changes, workers=workers), job)
            rows, results = found.changes, {change.change: change.result for change in found.changes}
        else:
            found = with_notes(api.compare_gpus(job, compare, workers=workers), job)
            rows, results = found.gpus, {row.gpu: row.result for row in found.gpus}
    flat = ({key: value for key, value in row.to_dict().items() if key not in ("result", "fields")} for row in rows)
    show(found, flat, form, output)
    warn(with_warnings_of(found.warnings, {label: with_notes(result, job) for label, result in results.items()}))
