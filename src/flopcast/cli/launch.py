"""The commands that read and write launch configurations."""

from pathlib import Path
from typing import Any

import click

import flopcast as api
from flopcast.base.errors import InputError
from flopcast.cli.missing import naming_all_missing
from flopcast.cli.options import job_from, job_options, model_option, overrides
from flopcast.cli.output import emit, format_option, warn
from flopcast.interop.job_files import LaunchJob, read_job, text_of
from flopcast.io.files import existing_path, name_of
from flopcast.job.schema import Job
from flopcast.job.validate import checked_job
from flopcast.report.machine import csv_text, json_line
from flopcast.report.text import paragraph, printable, software_name

_FINETUNERS = ("transformers", "trl", "swift", "llamafactory", "axolotl")
TOOLS = ("megatron", "torchtitan", "deepspeed", "nanotron", *_FINETUNERS, "vllm", "sglang", "chakra")
_force_option = click.option("--force", is_flag=True, help="Replace what -o names, if it exists.")


@click.command("import")
@click.argument("file")
@model_option
@job_options
@format_option
@click.option("-o", "--output", type=click.Path(dir_okay=False, path_type=Path), help="Write the job to this file.")
@_force_option
def import_command(file: str, form: str, output: Path | None, force: bool, **flags: Any) -> None:
    """The job in a launch configuration.

    FILE is for Megatron-LM, NeMo, torchtitan, nanotron, DeepSpeed, Accelerate, the Hugging Face Trainer, TRL, Axolotl,
    LLaMA-Factory, ms-swift, verl, NeMo-RL, vLLM or SGLang; - is standard input. A script is parsed, and never run.
    Flags give what the file cannot say, such as --gpu, and override what it does;
    --set env.NAME=VALUE sets a script's variable. run, search and whatif also take these files.
    """
    from flopcast.interop.launch.text import yaml_text

    _check_free(output, force)
    imported = api.import_launch(text_of(file), overrides(flags), name=name_of(file), folder=Path(file).parent)
    job = imported.complete()
    if form == "table" and not (output and output.suffix.lower() == ".json"):
        assumed = [f"#   {printable(note)}" for note in imported.assumed]
        heading = f"# Imported from {imported.format}." + ("\n# Assumed:" if assumed else "")
        text = "\n".join([heading, *assumed, yaml_text(job)])
    else:
        text = csv_text([job]) if form == "csv" else json_line(job)
    emit(text, output)
    warn(imported.warnings)


@click.command()
@click.argument("file", metavar="FILE|MODEL")
@click.option("--to", type=click.Choice(TOOLS, case_sensitive=False), help="The tool; by default the job's own.")
@click.option("--best", is_flag=True, help="Write the plan that a search under that tool names.")
@click.option(
    "--scope", type=click.Choice(["step", "block"]), help="For chakra: a whole step (the default) or one block."
)
@model_option
@job_options
@click.option("-o", "--output", type=click.Path(path_type=Path), help="Write to this file; for chakra, this folder.")
@_force_option
def export(file: str, to: str | None, best: bool, scope: Any, output: Path | None, force: bool, **flags: Any) -> None:
    """A job's plan as a launch configuration, or as Chakra traces.

    FILE is a job or a launch configuration. A MODEL takes the flags of train, and gets the best plan. A plan that the
    tool cannot run is refused, with the reason.
    """
    if to == "chakra" and output is None:
        raise InputError("-o: missing; Chakra traces are a file for each GPU, so name a folder.")
    if scope and to != "chakra":
        raise InputError("--scope: is for --to chakra; leave it out.")
    _check_free(output, force)
    if file == "-" or existing_path(file) or Path(file).suffix[1:].isalpha():
        source = read_job(file, overrides(flags))
    else:
        source, best = job_from(None, flags | {"model": file}), True
        with naming_all_missing(source):
            checked_job(source)
    job: Any = source if isinstance(source, dict) else LaunchJob(source)
    warn(getattr(job, "warnings", ()))
    if to == "chakra" and output:
        traces = api.export_chakra(_best(source, job, flags, None) if best else job, output, scope=scope or "step")
        wrote = f"Wrote {traces.ranks:,} traces ({traces.nodes:,} nodes) to {traces.directory}. To simulate them:"
        emit(f"{paragraph(wrote)}\n{traces.command}", None)
        warn(traces.warnings)
        return
    from flopcast.interop.launch.exporting import export_or_advise, is_for

    to = to or _own_tool(source, checked_job(job), best=best)
    if best:
        given = checked_job(job)
        if given.research or (given.software and not is_for(given, to)):
            warn([f"--best searches what {to} can launch, so its plan may differ from that of `flopcast search`."])
        exported = api.export_launch(_best(source, job, flags, to), to)
    else:
        exported = export_or_advise(checked_job(job), to, lambda: _best(source, job, flags, to))
    emit(exported.text.removesuffix("\n"), output)
    warn(exported.warnings)


def _own_tool(source: Any, job: Job, *, best: bool) -> str:
    """The tool of a launch configuration, or else the one that runs the job's software."""
    from flopcast.interop.launch.exporting import best_for, for_tool, is_for

    if getattr(source, "tool", None) in TOOLS:
        return str(source.tool)
    if job.rl or job.kernel:
        for_tool(job, TOOLS[0])  # it says why these have no launch file
    if job.software is None:
        job = best_for(job, None) if best else checked_job(api.predict(job).job)
    if tool := next((tool for tool in TOOLS if is_for(job, tool)), None):
        return tool
    raise InputError(f"--to: missing, and no file is written for {software_name(job.software)}; name another tool.")


def _best(source: Any, job: Any, flags: dict[str, Any], to: str | None) -> Any:
    """The winner of `flopcast search` on the same file, or under another tool than the file's, that tool's own."""
    from flopcast.interop.launch.exporting import best_for, winner_of
    from flopcast.interop.launch.improving import improve

    if isinstance(source, dict):
        return best_for(job, to)
    if to in (None, str(job["software"]).partition("@")[0]):
        return winner_of(improve(source))
    fixed = {name.removeprefix("plan."): value for name, value in overrides(flags).items() if name.startswith("plan.")}
    return best_for({**job, "plan": fixed}, to)


def _check_free(output: Path | None, force: bool) -> None:
    try:
        is_taken = output is not None and (output.is_file() or (output.is_dir() and any(output.iterdir())))
    except OSError as error:
        raise InputError(f"cannot write {output}: {error.strerror}; choose another path.") from None
    if is_taken and not force and str(output) != "-":
        raise InputError(f"-o: {output} exists; choose another path, or add --force to replace it.")
