"""The commands."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

import flopcast as api
from flopcast.cli.gemm import gemm
from flopcast.cli.measurements import calibrate, measure, validate
from flopcast.cli.options import job_from, job_options, model_option, output_options, overrides, settings_of, top_option
from flopcast.cli.output import complain, emit, merged_warnings, show, warn
from flopcast.cli.serve import serve, show_fleet
from flopcast.cli.sizing import fewest_gpus, largest_batch, longest_sequence, scaling
from flopcast.errors import InputError
from flopcast.job.edit import with_fields, with_paths_from
from flopcast.job.files import FILES_READ, Document, read_documents
from flopcast.report.machine import csv_text, json_line
from flopcast.report.text import paragraph

BAD_INPUT = 2


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        tracking = FILES_READ.set(set())
        try:
            return super().invoke(ctx)
        except InputError as error:
            complain(error)
            ctx.exit(BAD_INPUT)
        finally:
            FILES_READ.reset(tracking)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(api.__version__, prog_name="flopcast")
def flopcast() -> None:
    """Forecast the speed, memory and cost of training or serving a neural network, and find its best layout.

    \b
    Try:
      flopcast train llama-3.1-70b --gpu h100 --gpus 512 --seq-len 8k \\
          --batch-tokens 4M --tokens 15T --price 2.5
      flopcast serve llama-3.1-70b --gpu h200 --input-len 2k --output-len 256 \\
          --rate 50 --ttft 1s --tpot 30ms --price 3.5
    """


for command in (serve, gemm, fewest_gpus, largest_batch, longest_sequence, scaling, validate, calibrate, measure):
    flopcast.add_command(command)


@flopcast.command()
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


@flopcast.command()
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


@flopcast.command()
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
    outcomes = [(place, _outcome(job, fields)) for place, job in _jobs(files)]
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


def _jobs(files: tuple[str, ...]) -> Iterator[Document]:
    for file in files:
        try:
            documents = read_documents(file)
        except InputError as error:
            documents = [Document("", error)]
        yield from (Document(place, with_paths_from(job, Path(file).parent)) for place, job in documents)


def _outcome(job: Any, fields: dict[str, Any]) -> Any:
    try:
        return job if isinstance(job, InputError) else api.predict(with_fields(job, fields))
    except InputError as error:
        return error


@flopcast.command()
@click.argument("model")
@click.option("--seq-len", metavar="N", help="The length at which attention's FLOPs are counted.")
@click.option("--set", "settings", multiple=True, metavar="model.KEY=VALUE", help="Change a key of the config.")
@click.option("--calibration", hidden=True, expose_value=False)  # counts need none, but scripts may pass it to all
@output_options
def model(model: str, seq_len: str | None, settings: tuple[str, ...], form: str, output: Path | None) -> None:
    """Parameters, FLOPs and KV bytes of a model.

    MODEL is a preset, a config.json or its folder, or a Hugging Face id.
    """
    from flopcast.report.builtins import model_text

    changed = with_fields({"model": model}, settings_of(settings))
    if others := changed.keys() - {"model"}:
        raise InputError(f"--set: {min(others)} has no bearing on a model's counts; set only model.KEY.")
    facts = api.describe_model(changed["model"], seq_len)
    show(facts, [facts], lambda: model_text(facts), form, output)
    warn(facts["warnings"])


@flopcast.command("list")
@click.argument("kind", required=False, type=click.Choice(["models", "gpus", "stacks", "recipes"]))
@click.option("--calibration", hidden=True, expose_value=False)
@output_options
def list_command(kind: str | None, form: str, output: Path | None) -> None:
    """The built-in models, GPUs, stacks and number formats."""
    from flopcast.report.builtins import builtins_text

    listed = {each: rows for each, rows in api.list_builtins().items() if kind in (None, each)}
    rows = ({"kind": each, **row} for each, members in listed.items() for row in members)
    show(listed, rows, lambda: builtins_text(listed), form, output)
