"""The `plan` command."""

from pathlib import Path
from typing import Any

import click

import flopcast as api
from flopcast.base.errors import InputError
from flopcast.cli.options import JOB_FLAGS, flag_options, overrides, top_option
from flopcast.cli.output import output_options, show, warn
from flopcast.cli.progress import showing_progress
from flopcast.job.edit import with_fields

_MACHINE = ("gpu", "gpus", "megawatts", "instance", "nodes", "gpus-per-node", "scale-out", "price", "purchase")
_SHARED = (*_MACHINE, "software", "calibration", "seq-len", "batch-tokens", "precision")
PLAN_FLAGS = {name: JOB_FLAGS[name] for name in _SHARED} | {
    "tokens": ("train.tokens", "N", "The most tokens that you have; 15T is 15e12."),
    "vocab": ("model.vocab_size", "N", "The size of the vocabulary; 32k by default."),
}


@click.command()
@click.option("--days", metavar="DAYS", help="How long the GPUs are yours.")
@click.option("--dollars", "--budget", metavar="USD", help="Or what you can spend, as 2M or 250k; needs --price.")
@click.option("--law", metavar="LAW", help="besiroglu-2024, hoffmann-2022, a file, or E=..,A=..,B=..,alpha=..,beta=..")
@click.option("--served-tokens", metavar="N", help="Tokens to serve afterwards: minimise the cost over its life.")
@flag_options(PLAN_FLAGS)
@top_option
@output_options
def plan(top: Any, form: str, output: Path | None, **flags: Any) -> None:
    """Which model, and how many tokens, for a budget.

    Give --gpu, and either --gpus and --days, or --dollars and --price. Each shape gets its best layout, and the loss
    that a published scaling law claims for it.
    """
    if not any(flags[name] for name in ("gpu", "instance", "days", "dollars", "settings")):
        raise InputError("system.gpu, budget: missing; give --gpu, with --gpus and --days or --dollars and --price.")
    job = with_fields({}, overrides(flags | {"model": None}, PLAN_FLAGS))
    budget = {name: flags[name] for name in ("days", "dollars", "law", "served_tokens")}
    with showing_progress():
        found = api.plan_budget(job, top=top, **budget)
    show(found, found.plans, form, output)
    warn([*found.warnings, *found.plans[0].warnings])
