"""Each number format against 16 bits, on one linear layer or over many shapes: text, pages and charts."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from msgspec import structs

from flopcast.precision.recipe import load_recipe
from flopcast.report.field_names import op_name
from flopcast.report.kernel import NO_RANGE, Plain, kernel_page, kernel_plots, kernel_text, limit_word
from flopcast.report.text import (
    assumed_text,
    counted,
    detail,
    duration,
    is_too_wide,
    joined,
    keyed_table,
    listing,
    paragraph,
    software_name,
    table,
)
from flopcast.report.visual.bars import MOST_CELLS_ACROSS, Bands, Bar, Cell, bar_chart, heat_maps, thinned
from flopcast.report.visual.chart import Chart, Plot
from flopcast.report.visual.page import Figure, Page, tables_of, times
from flopcast.results.likely import is_within_error
from flopcast.workloads.kernels.recipes import quantising_recipes, speedups

_MAIN_RECIPES = ("fp8-tensorwise", "fp8-rowwise", "fp8-blockwise", "mxfp8", "nvfp4")
MOST_MAPS = 6
_CASTS = {"casts": "cast_s", "ideal": "ideal_cast_s"}
_WINS = {"wins for M": "faster_for_m", "for M=K=N": "faster_for_cubes"}
_IDEAL_CASTS = (
    "Ideal casts move bytes at the memory's full rate, as in torchao's roofline; "
    "real kernels also start, find scales and transpose."
)
_SPEEDUP = Bands(
    (0.8, 0.98, 1.02, 1.2, 1.5, 2, 3),
    {"< 0.8×": "warm3", "slower": "warm2", "even": "rule", "faster": "cool1"}
    | {"> 1.2×": "cool2", "> 1.5×": "cool3", "> 2×": "cool4", "> 3×": "cool6"},
)
_MAP_ROWS_OF_M = [16 * 4**power for power in range(7)]
_MAP_SCALES = (4, 2, 1, 1 / 2, 1 / 4, 1 / 8)  # of K and N together


def _is_weight_only(row: Plain) -> bool:
    return any("weight-only" in warning for warning in row["warnings"])


def comparison_text(result: Plain) -> str:
    """One shape, and a row for each recipe."""
    rows = []
    for recipe in _running(result):
        name = f"{recipe['recipe']}*" if _is_weight_only(recipe) else recipe["recipe"]
        row = {"recipe": name, "time": duration(recipe["time_s"]), "gain": f"{recipe['speedup_over_bf16']:.2f}x"}
        row |= {column: duration(recipe[key]) if recipe["cast_s"] else "" for column, key in _CASTS.items()}
        row |= {column: _stretch_text(recipe[key]) for column, key in _WINS.items()}
        rows.append(row | {"limit": limit_word(recipe)})
    title = "Recipes against 16 bits, with their break-even sizes"
    lines = [title, keyed_table(rows, "recipe", "limit")] if rows else []
    if any(row["casts"] for row in rows):
        lines.append(paragraph(_IDEAL_CASTS, indent=2))
    if any(row["recipe"].endswith("*") for row in rows):
        lines.append("  * this GPU lacks the format, so it runs weight-only")
    lines += [paragraph(f"{names}: {reason}", indent=2) for names, reason in _refusals(result)]
    return kernel_text(result, "\n".join(lines), detail(_casts(result)), _formulas(result), verdict=_fastest(result))


def _refusals(result: Plain) -> list[tuple[str, str]]:
    """The recipes that cannot run for one reason, and that reason."""
    refused = defaultdict(list)
    for recipe in result["recipes"]:
        if "refused" in recipe:
            refused[recipe["refused"].partition(";")[0]].append(recipe["recipe"])
    return [(", ".join(names), reason) for reason, names in refused.items()]


def _real(result: Plain) -> list[Plain]:
    """The recipes that may be recommended, fastest first."""
    rows = (row for row in _running(result) if not load_recipe(row["recipe"]).description.startswith("hypothetical"))
    return sorted(rows, key=lambda row: row["time_s"])


def _fastest(result: Plain) -> str:
    """The best recipe of each format."""
    best: dict[str, str] = {}
    for row in _real(result):
        recipe = load_recipe(row["recipe"])
        kind = "weight-only" if recipe.gemm == "weight-only" or _is_weight_only(row) else recipe.unit
        best.setdefault(kind, f"{kind} {row['speedup_over_bf16']:.2f}x ({row['recipe']})")
    return listing(list(best.values()), ", ", "Speed-up", 9)


def _casts(result: Plain) -> str:
    rows = [["recipe", "ideal", "tuned", "forecast", "gain if ideal"]]
    for recipe in (recipe for recipe in _running(result) if recipe["cast_s"]):
        times_s = [recipe[key] for key in ("ideal_cast_s", "tuned_cast_s", "cast_s")]
        gain = recipe["speedup_over_bf16"] * recipe["time_s"] / (recipe["time_s"] - times_s[-1] + times_s[0])
        rows.append([recipe["recipe"], *map(duration, times_s), f"{gain:.2f}x"])
    why = f"Tuned is the best kernels timed. The forecast is for {software_name(result['job']['software'])}'s own."
    return "\n".join(["The casts alone", table(rows, "<>>>>"), paragraph(why, indent=2)]) if len(rows) > 1 else ""


def shapes_text(results: Sequence[Plain]) -> str:
    """A row for each shape, with the speed-up of the main recipes or of those asked for."""
    first = results[0]
    running = [row["recipe"] for row in _running(first)]
    is_everything = len(running) > len(_MAIN_RECIPES) and len(first["recipes"]) == len(quantising_recipes())
    shown = [name for name in running if name in _MAIN_RECIPES] if is_everything else running
    job = first["job"]
    software = software_name(job["software"])
    title = f"gemm on {first['gpu_name']}, {software}, {job['kernel']['pass']}: time, and speed-up by recipe"
    sections = [paragraph(title), *_speedups(results, shown)]
    if "layer" in first and shown:
        sections += _break_even(results, shown)
    if len(shown) < len(running):
        sections.append("--recipe chooses the columns; --format csv has every recipe.")
    return joined(*sections, assumed_text(first["assumed"]))


def _speedups(results: Sequence[Plain], names: list[str]) -> list[str]:
    rows = [["M", "K", "N", "time", "limit", *map(_column_name, names)]]
    for result in results:
        shape = (str(result["job"]["kernel"][key]) for key in "mkn")
        speedups = (f"{row['speedup_over_bf16']:.2f}" for row in _chosen(result, names))
        rows.append([*shape, duration(result["time_s"]), limit_word(result), *speedups])
    return _narrow_tables(rows, ">>>><")


def _break_even(results: Sequence[Plain], names: list[str]) -> list[str]:
    layers = {(row["layer"], row["job"]["kernel"]["k"], row["job"]["kernel"]["n"]): row for row in results}
    rows = [["wins for M", "K", "N", *map(_column_name, names)]]
    for (layer, k, n), result in layers.items():
        stretches = (_stretch_text(row["faster_for_m"]) for row in _chosen(result, names))
        rows.append([layer.replace(" head_dim", "")[:16], str(k), str(n), *stretches])
    return _narrow_tables(rows, "<>>")


def _narrow_tables(rows: list[list[str]], align: str) -> list[str]:
    """As few as fit the screen. Each repeats the first columns, which `align` describes."""
    columns = list(zip(*rows, strict=True))
    first = columns[: len(align)]
    tables = [first.copy()]
    for column in columns[len(align) :]:
        if is_too_wide([*tables[-1], column]):
            tables.append(first.copy())
        tables[-1].append(column)
    return [table(list(zip(*own, strict=True)), align.ljust(len(own), ">")) for own in tables]


def _chosen(result: Plain, names: list[str]) -> list[Plain]:
    return [row for row in result["recipes"] if row["recipe"] in names]


def _column_name(recipe: str) -> str:
    return recipe.removeprefix("fp8-").removesuffix("-weight-only")


def _formulas(result: Plain) -> str:
    if "formula_s" not in result:
        return ""
    kernel = result["job"]["kernel"]
    forms = {kernel.get("recipe") or kernel["dtype"]: result["formula_s"]}
    forms |= {row["recipe"]: row["formula_s"] for row in result["recipes"] if "formula_s" in row}
    lines = (f"  {name}\n{listing(form.split(' + '), ' + ', indent=4)}" for name, form in forms.items())
    return "\n".join(["Seconds: exact at this shape, and close while the same tile and limits apply", *lines])


def _stretch_text(ends: Sequence[int | None] | None) -> str:
    match ends:
        case None:
            return "never"
        case [None, None]:
            return "always"
        case [None, high]:
            return f"<= {high}"
        case [low, None]:
            return f">= {low}"
    return "{}-{}".format(*ends)


def _running(result: Plain) -> list[Plain]:
    return [row for row in result["recipes"] if "refused" not in row]


def _mapped(*results: Plain) -> list[str]:
    """The recipes that get a map: all of a few, or else the fastest anywhere and the usual ones."""
    rows = [row for result in results for row in _running(result)]
    fastest = [row["recipe"] for row in sorted(rows, key=lambda row: -row["speedup_over_bf16"])]
    usual = [name for name in _MAIN_RECIPES if name in fastest]
    chosen = list(dict.fromkeys([*fastest[:1], *usual, *fastest]))[:MOST_MAPS]
    return [name for name in dict.fromkeys(row["recipe"] for row in rows) if name in chosen]


def _recipe_row(row: Plain) -> dict[str, str]:
    return {
        "recipe": f"{row['recipe']} (runs weight-only)" if _is_weight_only(row) else row["recipe"],
        "time": duration(row["time_s"]),
        "speed-up": times(row["speedup_over_bf16"]),
        "casts": f"{row['cast_s'] / row['time_s']:.0%}",
        "limit": row["bound"],
        **{name: _stretch_text(row[key]) for name, key in _WINS.items() if key in row},
    }


def recipes_page(result: Plain) -> Page:
    page = kernel_page(result)
    rows, ranked = [_recipe_row(row) for row in sorted(_running(result), key=lambda row: row["time_s"])], _real(result)
    best = next(iter(ranked), None)
    refused = [{"recipes": names, "why not": reason} for names, reason in _refusals(result)]
    verdict, figures = f"{page.verdict} No recipe is faster than 16 bits.", page.figures
    if best and best["speedup_over_bf16"] > 1:
        gain = times(best["speedup_over_bf16"])
        verdict = f"{page.verdict} The fastest recipe, {best['recipe']}, is {gain} as fast as 16 bits."
        others = {row["recipe"]: row["speedup_over_bf16"] for row in ranked[1:]} | {"16 bits": 1}
        if rivals := [name for name, other in others.items() if is_within_error(best["speedup_over_bf16"] / other)]:
            verdict += f" It is too close to call against {', '.join(rivals)}."
        figures = [*figures, Figure("Fastest recipe", gain, f"{best['recipe']}, {duration(best['time_s'])}")]
    tables = [*tables_of("Recipes", rows), *tables_of("Recipes that cannot run", refused), *page.tables]
    return structs.replace(page, kind="Number formats", verdict=verdict, figures=figures, tables=tables)


def recipes_plots(result: Plain) -> list[Plot]:
    maps = [Plot(f"speedup_{name}", partial(_map_around, result, name)) for name in _mapped(result)]
    time, traffic, roof = kernel_plots(result)
    return [Plot("recipes", lambda: _ranking(result)), traffic, *maps, time, roof]


def _ranking(result: Plain) -> Chart | None:
    rows = []
    for row in sorted(_running(result), key=lambda each: -each["speedup_over_bf16"]):
        gain = row["speedup_over_bf16"]
        group = "runs weight-only here" if _is_weight_only(row) else "faster" if gain >= 1 else "slower"
        rows.append(Bar(row["recipe"], gain, times(gain), group))
    note = "Speed-up at this shape, casts included."
    colours = {"faster": "blue", "slower": "amber", "runs weight-only here": "grey"}
    return bar_chart("Each recipe against 16 bits", note, rows, colours, start=1, limit=(1, "16 bits"))


def _shape_name(k: int, n: int) -> str:
    return f"{k:,} → {n:,}"


def _map_around(result: Plain, recipe: str) -> Chart:
    own = tuple(result["job"]["kernel"][key] for key in "mkn")
    layers = [
        own[1:] if scale == 1 else tuple(max(16, round(n * scale / 16) * 16) for n in own[1:]) for scale in _MAP_SCALES
    ]
    shapes = [(m, *layer) for layer in dict.fromkeys(layers) for m in sorted({own[0], *_MAP_ROWS_OF_M})]
    gains = speedups(result["job"], recipe, **dict(zip("mkn", np.array(shapes, dtype=float).T, strict=True)))
    cells = [
        _cell(f"{m:,}", _shape_name(k, n), gain, (m, k, n) == own)
        for (m, k, n), gain in zip(shapes, gains.tolist(), strict=True)
    ]
    return _map(recipe, "Speed-up over 16 bits at shapes around this one, which is framed.", cells, ("M", "K → N"))


def _cell(column: str, row: str, gain: float, is_marked: bool = False) -> Cell:
    return Cell(column, row, gain, f"{gain:.2f}", f"{column}, {row}: {times(gain)}", is_marked)


def _map(title: str, note: str, cells: Sequence[Cell], titles: Sequence[str]) -> Chart:
    columns, rows = list({cell.column: 0 for cell in cells}), list({cell.row: 0 for cell in cells})
    kept = [thinned(names, MOST_CELLS_ACROSS) for names in (columns, rows)]
    note += " Some shapes are left out." if kept != [columns, rows] else ""
    shown = [cell for cell in cells if cell.column in kept[0] and cell.row in kept[1]]
    return Chart(title, note, *heat_maps(shown, kept[0], kept[1], _SPEEDUP, titles))


def _gain(result: Plain, recipe: str) -> Any:
    return next((row.get("speedup_over_bf16") for row in result["recipes"] if row["recipe"] == recipe), None)


def shapes_page(results: Sequence[Plain]) -> Page:
    first, names, figures = results[0], _mapped(*results), []
    for name in names:
        gains = [gain for result in results if (gain := _gain(result, name))]
        wins = f"faster on {sum(gain > 1 for gain in gains):,} of {len(gains):,}"
        figures.append(Figure(name, f"up to {times(max(gains))}", wins))
    rows = [
        {
            "layer": op_name(result.get("layer", "")),
            **{key.upper(): f"{result['job']['kernel'][key]:,}" for key in "mkn"},
        }
        | {"time": duration(result["time_s"]), "limit": result["bound"]}
        | {name: times(gain) for name in names if (gain := _gain(result, name))}
        for result in results
    ]
    tried = [(row["speedup_over_bf16"], row["recipe"], r["job"]["kernel"]) for r in results for row in _real(r)]
    gain, name, shape = max(tried, key=lambda entry: entry[0], default=(0.0, "", {}))
    at = "M {m:,}, K {k:,}, N {n:,}".format(**shape) if shape else ""
    limits = [f"{bound} for {counted(n, 'shape')}" for bound, n in Counter(r["bound"] for r in results).items()]
    return Page(
        kind="Number formats",
        title=f"GEMM on {first['gpu_name']}, {software_name(first['job']['software'])}",
        subtitle=f"{counted(len(results), 'shape')}, {first['job']['kernel']['pass']}",
        verdict=f"The largest gain over 16 bits is {times(gain)}, with {name} at {at}."
        if gain > 1
        else "No recipe is faster than 16 bits at any of these shapes.",
        figures=figures,
        trust=NO_RANGE,
        limit=f"Without a recipe, it is {', '.join(limits)}.",
        tables=tables_of("Time, and speed-up by recipe", rows),
        assumed=first["assumed"],
        warnings=[
            *first["warnings"],
            *(text for row in _running(first) if row["recipe"] in names for text in row["warnings"]),
        ],
    )


def shapes_plots(results: Sequence[Plain]) -> list[Plot]:
    return [Plot(f"speedup_{name}", partial(_map_of, results, name)) for name in _mapped(*results)]


def _map_of(results: Sequence[Plain], recipe: str) -> Chart:
    """M against the layers; N against K where there is only one M."""
    shapes = [(row["job"]["kernel"], row.get("layer"), gain) for row in results if (gain := _gain(row, recipe))]
    if len({shape["m"] for shape, *_ in shapes}) == 1 and not shapes[0][1]:
        cells = [_cell(f"{shape['n']:,}", f"{shape['k']:,}", gain) for shape, _, gain in shapes]
        return _map(recipe, f"Speed-up over 16 bits at M = {shapes[0][0]['m']:,}.", cells, ("N", "K"))
    cells = [_cell(f"{shape['m']:,}", _shape_name(shape["k"], shape["n"]), gain) for shape, _, gain in shapes]
    return _map(
        recipe, "Speed-up over 16 bits, casts included.", list({c[:2]: c for c in cells}.values()), ("M", "K → N")
    )
