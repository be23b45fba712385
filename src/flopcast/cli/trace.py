"""The `trace` command: the only one that runs the user's code."""

from pathlib import Path
from typing import Any

import click

from flopcast.base.errors import InputError
from flopcast.cli.options import instance_option, set_option
from flopcast.cli.output import output_options, show, warn
from flopcast.job.edit import settings_of, with_fields


@click.command()
@click.argument("target", metavar="FILE.py:NAME")
@click.argument("shapes", nargs=-1)
@click.option("--gpu", metavar="NAME|FILE", help="h100-sxm by default.")
@instance_option
@click.option("--backward", is_flag=True, help="Count both passes.")
@click.option("--compiled/--eager", default=None, help="Which of the two the tables show; compiled by default.")
@click.option("--dtype", metavar="TYPE", help="Of shapes that name none, and of a module's weights.")
@click.option("--autocast", metavar="TYPE", help="PyTorch: run under autocast to bf16 or fp16.")
@click.option("--recipe", "--precision", metavar="NAME", help="Of the linear layers; see `flopcast list recipes`.")
@click.option("--keep", multiple=True, metavar="WORD", help="Leave scopes with this word out of the recipe.")
@click.option("--while-trips", metavar="N", help="JAX: how often each while loop runs.")
@click.option("--framework", type=click.Choice(["jax", "torch"]), help="If the file imports both.")
@click.option("--depth", metavar="N", help="Shorten scopes to this many levels.")
@click.option("--top", type=click.IntRange(1), default=12, show_default=True, metavar="N", help="Rows of each table.")
@click.option("--software", metavar="NAME", help="Whose kernels; torch or xla by default.")
@click.option("--calibration", metavar="FILE", help="Constants from `flopcast calibrate`.")
@set_option
@output_options
def trace(target: str, shapes: tuple[str, ...], top: int, form: str, output: Path | None, **flags: Any) -> None:
    """The cost of a JAX function or a PyTorch module. This runs FILE.py.

    NAME is a function, a module, or what makes one: Net, or "Net(width=512)" with its arguments. Give a shape for each
    argument: 8x4k, 8x4k:int64, or labels=8x4k:int64 for a keyword. A function without arguments may instead return
    the program followed by its arguments.

    \b
    Try:
      flopcast trace examples/tracing/torch_model.py:Model 8x2k:int64 --backward
    """
    from flopcast.cli.programs import traced
    from flopcast.report.traced import trace_text

    settings = settings_of(flags["settings"])
    if others := [setting for setting in settings if not setting.startswith("system.") and setting != "sustained"]:
        raise InputError(f"--set: {others[0]} has no bearing on a trace; set only system.KEY or sustained.")
    options = {name: flags[name] for name in ("compiled", "recipe", "software", "depth", "calibration", "keep")}
    settings = {f"system.{name}": flags[name] for name in ("gpu", "instance") if flags[name]} | settings
    options = with_fields(options | {"system": {"gpu": "h100-sxm"}}, settings)
    result = traced(target, shapes, flags).predict(**options)
    if settings.keys().isdisjoint({"system.gpu", "system.instance"}):
        result.assumed.append("system.gpu: h100-sxm")
    show(result, result.by_scope, form, output, lambda _: trace_text(result, top))
    warn(result.warnings)
