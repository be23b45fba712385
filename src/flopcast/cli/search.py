"""The commands that search: `train` and `search`."""

from pathlib import Path
from typing import Any

import click

import flopcast as api
from flopcast.cli.jobs import job_from
from flopcast.cli.options import job_options, model_option, top_option
from flopcast.cli.output import merged_warnings, output_options, show, warn
from flopcast.cli.serve import show_fleet


@click.command()
@click.argument("model")
@job_options
@top_option
@output_options
def train(top: Any, form: str, output: Path | None, **flags: Any) -> None:
    """The best layouts for a model, with memory, days and dollars.

    MODEL is a preset, a config.json or its folder, or a Hugging Face id. --gpu, --gpus, --seq-len and a batch are
    needed. Plan flags that you give, such as --tp 8, are fixed; the rest are searched.
    """
    _search(job_from(None, flags), top, form, output)


@click.command()
@click.argument("file")
@model_option
@job_options
@top_option
@output_options
def search(file: str, top: Any, form: str, output: Path | None, **flags: Any) -> None:
    """As train or serve, from a job file.

    Plan fields that the job leaves out are searched. Flags override the file; - is standard input.
    """
    _search(job_from(file, flags), top, form, output)


def _search(job: Any, top: Any, form: str, output: Path | None) -> None:
    from flopcast.report.training import search_text

    found = api.search(job, top)
    if hasattr(found, "frontier"):
        show_fleet(found, form, output)
        return
    fixes = found.fixes or []
    results = [found.closest, *fixes] if found.closest else found.plans
    show(found, results, lambda: search_text(found), form, output)
    warn([*found.warnings, *results[0].warnings])
    new = ([each for each in fix.warnings if each not in results[0].warnings] for fix in fixes)
    warn(merged_warnings({f"fix {rank}": warnings for rank, warnings in enumerate(new, 1)}))
