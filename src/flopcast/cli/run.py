"""The `run` command."""

from pathlib import Path
from typing import Any

import click

import flopcast as api
from flopcast.cli.jobs import jobs_in
from flopcast.cli.options import job_options, model_option, overrides
from flopcast.cli.output import BAD_INPUT, complain, emit, output_options, warn
from flopcast.errors import InputError
from flopcast.job.edit import with_fields
from flopcast.report.machine import csv_text, json_line
from flopcast.report.text import paragraph


@click.command()
@click.argument("files", nargs=-1, required=True)
@model_option
@job_options
@output_options
def run(files: tuple[str, ...], form: str, output: Path | None, **flags: Any) -> None:
    """Forecast exactly the jobs in these files.

    Files are YAML, JSON, JSON Lines or TOML; - is standard input. A degree that a plan leaves out is 1, but dp fills
    the GPUs. A switch that it leaves out is off. Flags override every job. A bad job does not stop the others.
    """
    fields = overrides(flags)
    outcomes = [(place, _outcome(job, fields)) for place, job in jobs_in(files)]
    answers = [(place, each) for place, each in outcomes if not isinstance(each, InputError)]
    records = [{"error": str(each)} if isinstance(each, InputError) else each for _, each in outcomes]
    if form == "table":
        titles = [paragraph(f"== {place} ==") + "\n" if len(outcomes) > 1 else "" for place, _ in answers]
        text = "\n\n".join(title + _text(each) for title, (_, each) in zip(titles, answers, strict=True))
    else:
        text = csv_text(records) if form == "csv" else "\n".join(map(json_line, records))
    if answers or output is None:  # errors alone are not worth an earlier result
        emit(text, output)
    warn(warning for _, each in answers for warning in each.warnings)
    for place, each in outcomes:
        if isinstance(each, InputError):
            complain(f"{place}: {each}" if place else each)
    if len(answers) < len(outcomes):
        raise SystemExit(BAD_INPUT)


def _text(result: Any) -> str:
    if result.job.kernel is not None:
        from flopcast.report.kernel import kernel_text

        return kernel_text(result.to_dict())
    if result.job.serve is not None:
        from flopcast.report.serving import serving_text

        return serving_text(result.to_dict())
    from flopcast.report.training import prediction_text

    return prediction_text(result)


def _outcome(job: Any, fields: dict[str, Any]) -> Any:
    try:
        return job if isinstance(job, InputError) else api.predict(with_fields(job, fields))
    except InputError as error:
        return error
