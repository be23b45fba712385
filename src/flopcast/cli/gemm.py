"""The `gemm` command."""

from itertools import product
from pathlib import Path
from typing import Any

import click

import flopcast as api
from flopcast.base.errors import InputError
from flopcast.cli.options import doubling_range, instance_option, set_option
from flopcast.cli.output import emit, output_options, warn, write_views
from flopcast.job.edit import settings_of, with_fields
from flopcast.job.kernels import Extent
from flopcast.report.machine import csv_text, json_line

MAX_SHAPES = 1000
USUAL_GPU = "h100-sxm"


@click.command()
@click.argument("m")
@click.argument("k", required=False)
@click.argument("n", required=False)
@click.option("--gpu", metavar="NAME|FILE", help="h100-sxm by default.")
@instance_option
@click.option("--model", metavar="MODEL", help="Take K and N from this model's linear layers.")
@click.option("--tp", metavar="N", help="Split the model's layers this many ways.")
@click.option("--recipe", "--precision", "recipes", multiple=True, metavar="NAME", help="Only these, as fp8,nvfp4.")
@click.option("--pass", "passes", metavar="NAME", help="forward (inference, the default) or forward+backward.")
@click.option("--before", metavar="OP", help="An op before the layer, such as relu or rms_norm, which casts may join.")
@click.option("--after", metavar="OP", help="An op after it.")
@click.option("--sustained", is_flag=True, default=None, help="Back to back, not in a short burst.")
@click.option("--software", metavar="NAME", help="Whose kernels; torch by default.")
@click.option("--calibration", metavar="FILE", help="Constants from `flopcast calibrate`.")
@click.option("--formula", is_flag=True, help="Print closed forms in M, K and N.")
@set_option
@output_options
def gemm(recipes: tuple[str, ...], formula: bool, form: str, output: Path | None, **flags: Any) -> None:
    """One linear layer: its time, limit and memory traffic, and every recipe against bf16.

    The input has M rows and K columns, and the output N columns. Each may be a range that doubles, as in 1k..32k.
    """
    from flopcast.report.recipes import comparison_text, shapes_text

    shapes, names = _shapes(flags), [name.strip() for given in recipes for name in given.split(",")]
    if formula and len(shapes) > 1 and form == "table":
        raise InputError("--formula: a table of several shapes has no room for it; give one shape, or --format json.")
    given = {"system.gpu": flags["gpu"], "software": flags["software"], "kernel.pass": flags["passes"]}
    given |= {"system.instance": flags["instance"], "calibration": flags["calibration"]}
    given |= {f"kernel.{key}": flags[key] for key in ("before", "after", "sustained")}
    fields = {field: value for field, value in given.items() if value is not None} | settings_of(flags["settings"])
    results: list[dict[str, Any]] = []
    for layer, shape in shapes:
        job = with_fields({"system": {"gpu": USUAL_GPU}, "kernel": {"op": "gemm", **shape}}, fields)
        result = api.compare_recipes(job, names, break_even=len(shapes) == 1 or bool(layer), formula=formula)
        if fields.keys().isdisjoint({"system.gpu", "system.gpu.base", "system.instance"}):
            result["assumed"].append(f"system.gpu: {USUAL_GPU}")
        results.append({**layer, **result})
    write_views(results)
    if form == "table":
        emit(comparison_text(results[0]) if len(results) == 1 else shapes_text(results), output)
    else:
        by_name = ({**result, "recipes": {row["recipe"]: row for row in result["recipes"]}} for result in results)
        emit(csv_text(by_name) if form == "csv" else "\n".join(map(json_line, results)), output)
    # One shape's table marks its weight-only rows itself.
    rows = results[0]["recipes"] if len(results) > 1 else []
    weight_only = [warning for row in rows for warning in row.get("warnings", ()) if "weight-only" in warning]
    warn([*(text for result in results for text in result["warnings"]), *weight_only])


def _shapes(flags: dict[str, Any]) -> list[tuple[dict[str, str], dict[str, int]]]:
    """Each shape, with the name of its layer if it comes from a model."""
    if flags["k"] is None and flags["m"].count("x") == 2:  # as 8kx8kx4k
        flags = flags | dict(zip("mkn", flags["m"].split("x"), strict=True))
    if flags["model"] and flags["k"] is None:
        linear_layers = api.linear_layers(flags["model"], flags["tp"] or 1)
        layers = [({"layer": layer["name"]}, layer["k"], layer["n"]) for layer in linear_layers]
    elif flags["n"] is not None and not flags["model"] and not flags["tp"]:
        ks, ns = doubling_range(flags["k"], Extent, "K"), doubling_range(flags["n"], Extent, "N")
        layers = [({}, k, n) for k, n in product(ks, ns)]
    else:
        raise InputError("gemm: give M, K and N, as 16k 8k 7k, or only M with --model and, if you like, --tp.")
    shapes = [
        (layer, {"m": m, "k": k, "n": n}) for m in doubling_range(flags["m"], Extent, "M") for layer, k, n in layers
    ]
    if len(shapes) > MAX_SHAPES:
        raise InputError(f"gemm: {len(shapes):,} shapes are past the limit of {MAX_SHAPES:,}; narrow a range.")
    return shapes
