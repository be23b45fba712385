"""The commands that search: `serve`, `train` and `search`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

import flopcast as api
from flopcast.base.errors import InputError
from flopcast.cli.missing import naming_all_missing
from flopcast.cli.options import (
    SERVE_FLAGS,
    flag_options,
    is_file_of_job,
    job_from,
    job_options,
    model_option,
    overrides,
    top_option,
)
from flopcast.cli.output import output_options, show, warn
from flopcast.cli.progress import showing_progress
from flopcast.interop.job_files import read_job
from flopcast.job.edit import has_section, settings_of, with_fields
from flopcast.report.text import with_warnings_of


@click.command()
@click.argument("model")
@flag_options(SERVE_FLAGS)
@top_option
@output_options
def serve(top: Any, form: str, output: Path | None, **flags: Any) -> None:
    """The cheapest fleets that serve a load within its limits.

    MODEL is a preset, a config.json or its folder, a Hugging Face id, or a file with your vLLM or SGLang command. --gpu
    and the lengths, or a --trace, are needed. Plan flags that you give are fixed, and the rest searched. With
    --concurrency, a plan and no limits: that deployment's speed. With no load: the frontier of speed against cost.
    """
    fields = overrides(flags, SERVE_FLAGS) | _offers(flags["gpu"], flags["price"]) | settings_of(flags["settings"])
    if is_file_of_job(flags["model"]):
        return search_file(fields.pop("model"), fields, top, form, output)
    return show_search(with_fields({"serve": {}}, fields), top, form, output)


def _offers(gpus: str | None, prices: str | None) -> dict[str, Any]:
    """Several GPUs, as --gpu h100,h200 --price 2.5,3.5 or as --price h100=2.5,h200=3.5."""
    dollars = prices.split(",") if prices else []
    if any("=" in price for price in dollars):
        if gpus or not all("=" in price for price in dollars):
            raise InputError("--price: write GPU=USD for each GPU, as h100=2.5,h200=3.5, and leave --gpu out.")
        pairs = [price.split("=", 1) for price in dollars]
        names, dollars = [name.strip() for name, _ in pairs], [price.strip() for _, price in pairs]
    elif gpus and "," in gpus:
        names = gpus.split(",")
    else:
        return {}
    if len(dollars) != len(names):
        way_out = "give one for each, as --price 2.5,3.5"
        raise InputError(f"--price: the {len(names)} GPUs are compared by price; {way_out}.")
    first, *others = ({"gpu": name, "usd_per_gpu_hour": price} for name, price in zip(names, dollars, strict=True))
    return {f"system.{key}": value for key, value in first.items()} | {"serve.other_gpus": others or None}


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
    if is_file_of_job(flags["model"]):
        return search_file(flags["model"], overrides(flags | {"model": None}), top, form, output)
    return show_search(job_from(None, flags), top, form, output)


@click.command()
@click.argument("file")
@model_option
@job_options
@top_option
@output_options
def search(file: str, top: Any, form: str, output: Path | None, **flags: Any) -> None:
    """As train, serve or rl, from a job file or a launch configuration.

    Plan fields that a job leaves out are searched. A launch configuration's whole plan is searched, and shown beside
    the best, with the settings to change. Flags override the file, and those of serve work too; - is standard input.
    """
    search_file(file, overrides(flags), top, form, output)


def search_file(file: str, fields: dict[str, Any], top: Any, form: str, output: Path | None) -> None:
    if isinstance(source := read_job(file, fields), dict):
        return show_search(source, top, form, output)
    from flopcast.interop.launch.improving import improve

    with showing_progress():
        found = improve(source, top)
    return _show(found, form, output)


def show_search(job: Any, top: Any, form: str, output: Path | None) -> None:
    is_training = not any(has_section(job, section) for section in ("phases", "rl", "serve"))
    with naming_all_missing(job):
        said = _launch_warnings(job) if is_training else []
        warn(said)
        with showing_progress():
            found: Any = api.search(job, top)
    if has_section(job, "phases"):
        show(found, found.phases, form, output)
        return warn(found.warnings)
    return _show(found, form, output, said)


def _launch_warnings(job: Any) -> list[str]:
    """If the software cannot run the job under any plan, that is said before the search, which may be long."""
    from flopcast.base.notes import Notes
    from flopcast.workloads.training.launch import job_warnings
    from flopcast.workloads.training.resolve import set_up
    from flopcast.workloads.training.search.best import gpus_of
    from flopcast.workloads.training.search.variants import training_job

    checked, notes = training_job(job), Notes()
    return job_warnings(set_up(checked, gpus_of(checked, notes), notes).work)


def _show(found: Any, form: str, output: Path | None, said: Sequence[str] = ()) -> None:
    """`said` are the warnings that were shown before the search."""
    fixes = found.fixes or []
    results = [found.closest, *fixes] if found.closest else found.plans
    if hasattr(found, "frontier") and not hasattr(found, "present"):
        show(found, found.frontier or results, form, output)
        is_in_text = form == "table" and output is None  # a fleet's text has the search's own warnings
        warn([*([] if is_in_text else found.warnings), *_further_warnings(found, results[0])])
        return
    show(found, results, form, output)
    others = {f"fix {rank}": fix for rank, fix in enumerate(fixes, 1)} | {"Your plan": getattr(found, "present", None)}
    warnings = [*found.warnings, *with_warnings_of(results[0].warnings, others)]
    warn(warning for warning in warnings if warning not in said)


def _further_warnings(fleets: Any, best: Any) -> list[str]:
    """Those of the best fleet that neither the search's warnings nor its verdict have given."""
    reasons = {warning.partition(": ")[2] for warning in fleets.warnings} - {""}
    further = [warning for warning in best.warnings if warning.partition(": ")[2] not in reasons]
    if fleets.unmet:
        return [each for each in further if fleets.unmet.field not in each and not each.startswith("Overloaded")]
    return further
