"""The command that prints the JSON Schema of a job."""

import json
from pathlib import Path

import click

import flopcast as api
from flopcast.cli.output import emit


@click.command()
@click.option("-o", "--output", type=click.Path(dir_okay=False, path_type=Path), help="Write it to this file.")
@click.option("--format", type=click.Choice(["json"], case_sensitive=False), hidden=True, expose_value=False)
@click.option("--calibration", hidden=True, expose_value=False)  # scripts may pass both to every command
def schema(output: Path | None) -> None:
    """The JSON Schema of a job, for your editor.

    Save it with -o job.schema.json. A JSON job then names it as "$schema", and a YAML job in its first line:

    \b
      # yaml-language-server: $schema=job.schema.json
    """
    emit(json.dumps(api.job_schema(), indent=1), output)
