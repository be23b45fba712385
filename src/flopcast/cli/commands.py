"""The group of commands. A command's module is loaded when that command runs."""

from importlib import import_module
from pathlib import Path
from typing import Any

import click

import flopcast as api
from flopcast.base.errors import BAD_INPUT, InputError
from flopcast.cli.other_names import unknown_command, unknown_flag
from flopcast.cli.output import complain
from flopcast.interop.job_files import without_recipe
from flopcast.io.files import existing_path, guarding_inputs
from flopcast.report.text import printable

# In the order of the help: each command's module in this package, and its name there.
_HOMES = {
    "train": "search.train",
    "serve": "search.serve",
    "plan": "budget.plan",
    "rl": "rl.rl",
    "run": "run.run",
    "search": "search.search",
    "import": "launch.import_command",
    "export": "launch.export",
    "web": "web.web",
    "fewest-gpus": "studies.fewest_gpus",
    "largest-batch": "studies.largest_batch",
    "longest-sequence": "studies.longest_sequence",
    "scaling": "studies.scaling",
    "gemm": "gemm.gemm",
    "trace": "trace.trace",
    "whatif": "studies.whatif",
    "sweep": "sweep.sweep",
    "chip": "chip.chip",
    "diagnose": "measurements.diagnose",
    "validate": "measurements.validate",
    "calibrate": "measurements.calibrate",
    "measure": "measurements.measure",
    "model": "builtins.model",
    "list": "builtins.list_command",
    "schema": "builtins.schema",
}


def _for_file(args: list[str]) -> list[str]:
    """The command that the file in the first argument calls for, which is also shown."""
    if not (existing_path(args[0]) or Path(without_recipe(args[0])).suffix.lstrip(".").isalpha()):
        raise unknown_command(args[0], list(_HOMES))
    import shlex

    from flopcast.cli.files import command_for

    args = command_for(args)
    click.echo(printable(f"Running: flopcast {shlex.join(args)}"), err=True)
    return args


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_HOMES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _HOMES:
            return None
        module, name = _HOMES[cmd_name].split(".")
        command: click.Command = getattr(import_module(f"flopcast.cli.{module}"), name)
        return command

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        if args[0] not in _HOMES and not args[0].startswith("-") and not ctx.resilient_parsing:
            args = _for_file(args)
        return super().resolve_command(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            with guarding_inputs():
                return super().invoke(ctx)
        except (InputError, click.NoSuchOption) as error:
            complain(unknown_flag(error) if isinstance(error, click.NoSuchOption) else error)
            ctx.exit(BAD_INPUT)


@click.group(
    cls=_Commands, subcommand_metavar="COMMAND|FILE [ARGS]...", context_settings={"help_option_names": ["-h", "--help"]}
)
@click.version_option(api.__version__, prog_name="flopcast")
def flopcast() -> None:
    """Forecast the speed, memory and cost of training or serving a neural network, and find its best layout.

    A FILE in place of a command gets the command that suits it: a job, a launch file, a config.json, a log and so on.

    \b
    Try:
      flopcast train llama-3.1-70b --gpu h100 --gpus 512 --seq-len 8k \\
          --batch-tokens 4M --tokens 15T --price 2.5
      flopcast serve llama-3.1-70b --gpu h200 --input-len 2k --output-len 256 \\
          --rate 50 --ttft 1s --tpot 30ms --price 3.5
    """
