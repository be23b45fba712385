"""`flopcast chip`: a chip from technology and budgets, and the best budgets for a set of jobs."""

from pathlib import Path
from typing import Any

import click

import flopcast as api
from flopcast.base.errors import InputError
from flopcast.cli.output import output_options, show, warn
from flopcast.cli.progress import progress_bar
from flopcast.interop.job_files import jobs_in
from flopcast.io.files import existing_path, read_mapping, write_whole
from flopcast.job.edit import settings_of, with_fields, with_paths_from

_GPU = "system.gpu."


@click.command()
@click.argument("file")
@click.option("--set", "settings", multiple=True, metavar="FIELD=VALUE", help="Set a figure, as in hbm.power=20%.")
@click.option("--optimize", "job_files", multiple=True, metavar="JOB", help="Find the best budgets for these jobs.")
@click.option("--weights", metavar="W,W,...", help="One for each job; equal by default.")
@click.option("--objective", metavar="NAME", help="time (the default), energy or cost.")
@click.option("--hold", multiple=True, metavar="BUDGET", help="Keep a budget (hbm.area), a part or a resource.")
@click.option("--trials", metavar="N", help="Splits to try; 300 by default.")
@click.option("--seed", metavar="N", help="Of the optimiser; 0 by default.")
@click.option("--save", type=click.Path(dir_okay=False, path_type=Path), help="Write the chip, as .yaml or .json.")
@click.option("--calibration", metavar="FILE", help="Constants from `flopcast calibrate`, for the jobs.")
@output_options
def chip(
    file: str,
    settings: tuple[str, ...],
    job_files: tuple[str, ...],
    save: Path | None,
    calibration: str | None,
    form: str,
    output: Path | None,
    **flags: Any,
) -> None:
    """A chip from technology and budgets of area, power and die edge.

    FILE is a chip file, which also works as --gpu in any job, or a job that has one. Try examples/chips/starter.yaml.
    With --optimize, the budgets are shared out anew, and each split gets its own best layout of each job.
    """
    from flopcast.report.chip import chip_file_text, chip_rows

    options = {name: value for name, value in flags.items() if value not in (None, ())}
    if options and not job_files:
        raise InputError(f"--{min(options)}: is for an optimisation; name its jobs with --optimize JOB.")
    if save:
        _check_target(save, output)
    source = _source(file, settings)
    if job_files:
        result = _optimized(source, _jobs(job_files, calibration), options)
        design = result.best
    else:
        result = design = api.derive_chip(source)
    if save:
        write_whole(save, chip_file_text(design, save.suffix))
    show(result, chip_rows(design), form, output)
    warn(result.warnings)


def _check_target(save: Path, output: Path | None) -> None:
    """Before the work, which may take minutes."""
    if save.suffix.lower() not in (".yaml", ".yml", ".json"):
        raise InputError(f"--save: cannot tell the format of {save}; end its name in .yaml or .json.")
    if not save.parent.is_dir():
        raise InputError(f"--save: there is no folder {save.parent}; choose another path.")
    if output and save.resolve() == output.resolve():
        raise InputError("--save: -o names the same file; give each its own.")


def _source(file: str, settings: tuple[str, ...]) -> Any:
    if file != "-" and not Path(file).suffix and not existing_path(file):
        return file  # a GPU's name, which is refused with the way to use it
    table = with_paths_from(read_mapping(file), Path(file).parent)
    if "chip" in table and "parts" in table:  # this command's own JSON
        job = {"system": {"gpu": table["chip"]}}
    elif "system" in table:
        job = table
    else:
        named = {} if file == "-" else {"name": Path(file).stem}
        job = with_paths_from({"system": {"gpu": named | table}}, Path(file).parent)
    fields = {_GPU + field.removeprefix(_GPU): value for field, value in settings_of(settings).items()}
    system = with_fields(job, fields)["system"]
    return system.get("gpu") if isinstance(system, dict) else system


def _jobs(files: tuple[str, ...], calibration: str | None) -> list[Any]:
    jobs = []
    for place, job in jobs_in(files):
        if isinstance(job, InputError):
            raise InputError(f"{place}: {job}" if place else str(job))
        jobs.append(with_fields(job, {"calibration": calibration}) if calibration else job)
    return jobs


def _optimized(source: Any, jobs: list[Any], options: dict[str, Any]) -> Any:
    from flopcast.studies.chips.search import USUAL_TRIALS, checked_trials

    options["hold"] = [name for names in options.get("hold", ()) for name in names.split(",")]
    trials = checked_trials(options.get("trials", USUAL_TRIALS))
    with progress_bar(trials, "Splits") as bar:
        return api.optimize_chip(source, jobs, progress=bar.update, **options)
