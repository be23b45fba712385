"""Single operations, and comparisons of recipes, for people."""

from collections.abc import Mapping, Sequence
from typing import Any

from flopcast.report.text import assumed_text, figure, listing, paragraph, table

Result = Mapping[str, Any]

_LEVELS = {"registers": "registers", "shared": "shared memory", "l2": "L2", "hbm": "HBM"}
_MAIN_RECIPES = ("fp8-tensorwise", "fp8-rowwise", "fp8-blockwise", "mxfp8", "nvfp4")
_MOST_COLUMNS = 4


def kernel_text(result: Result) -> str:
    return "\n\n".join(filter(None, [*_operation(result), assumed_text(result["assumed"])]))


def comparison_text(result: Result) -> str:
    rows, notes = [["recipe", "time", "gain", "casts", "limit", "wins for M", "for M=K=N"]], []
    for each in result["recipes"]:
        if "refused" in each:
            notes.append((each["recipe"], each["refused"].partition(";")[0].replace(each["recipe"], "such formats")))
            continue
        speed = (
            _duration(each["time_s"]),
            f"{each['speedup_over_bf16']:.2f}x",
            f"{each['cast_s'] / each['time_s']:.0%}",
        )
        sizes = (_stretch(each[key]) for key in ("faster_for_m", "faster_for_cubes"))
        weight_only = any("weight-only" in warning for warning in each["warnings"])
        rows.append([each["recipe"] + "*" * weight_only, *speed, each["bound"].split()[0], *sizes])
        notes += [("*", "this GPU lacks the format, so it runs weight-only")] * weight_only
    by_reason: dict[str, dict[str, None]] = {}
    for name, reason in notes:
        by_reason.setdefault(reason.removeprefix(f"{name} is "), {})[name] = None
    lines = ["Recipes against 16 bits, with their break-even sizes"]
    lines += [table(rows, "<>>><>>")] * (len(rows) > 1)
    lines += [paragraph(f"{', '.join(names)}: {reason}", indent=2) for reason, names in by_reason.items()]
    return "\n\n".join(
        filter(None, [*_operation(result), "\n".join(lines), _formulas(result), assumed_text(result["assumed"])])
    )


def shapes_text(results: Sequence[Result]) -> str:
    """A row for each shape, with the speed-up of a few recipes."""
    first = results[0]
    running = [each["recipe"] for each in first["recipes"] if "refused" not in each]
    main = [name for name in running if name in _MAIN_RECIPES]
    shown = (running if len(running) <= _MOST_COLUMNS or not main else main)[-_MOST_COLUMNS:]
    rows = [
        ["M", "K", "N", "time", "limit", *(name.removeprefix("fp8-").removesuffix("-weight-only") for name in shown)]
    ]
    for result in results:
        speedups = {each["recipe"]: each.get("speedup_over_bf16") for each in result["recipes"]}
        shape = (str(result["job"]["kernel"][key]) for key in "mkn")
        rows.append(
            [
                *shape,
                _duration(result["time_s"]),
                result["bound"].split()[0],
                *(f"{speedups[name]:.2f}" for name in shown),
            ]
        )
    kernel = first["job"]["kernel"]
    title = f"gemm on {first['gpu_name']}, {first['job']['software']}, {kernel['pass']}: time, and speed-up by recipe"
    sections = [f"{paragraph(title)}\n{table(rows, '>>>><' + '>' * len(shown))}"]
    if layers := [
        f"{each['layer']} ({each['job']['kernel']['k']} x {each['job']['kernel']['n']})"
        for each in results
        if "layer" in each
    ]:
        sections.append(listing(list(dict.fromkeys(layers)), "; ", "Layers", 8))
    if len(shown) < len(running):
        sections.append("--recipe chooses the columns; --format csv has every recipe.")
    return "\n\n".join([*sections, assumed_text(first["assumed"])])


def _operation(result: Result) -> list[str]:
    job, time_s = result["job"], result["time_s"]
    fields = [
        f"{key} {value}" for key, value in job["kernel"].items() if key not in ("op", "repeats") and value is not False
    ]
    heading = paragraph(f"{job['kernel']['op']} on {result['gpu_name']}, {job['software']}")
    facts = [f"{_duration(time_s)}, limited by {result['bound']}"]
    facts += [f"{figure(result['flops'] / time_s / 1e12)} TFLOP/s"] if result["flops"] else []
    facts += [f"{speedup:.2f} times as fast as 16 bits"] if (speedup := result.get("speedup_over_bf16")) else []
    lines = [listing(facts, ", ", "Time", 9)]
    if "algorithm" in result:
        bus = [f"{figure(result['bus_gb_s'])} GB/s bus bandwidth"] if "bus_gb_s" in result else []
        lines.append(listing([result["algorithm"], f"{result['protocol']}-message protocol", *bus], ", ", "Method", 9))
    if traffic := result.get("traffic_bytes"):
        lines.append(
            listing([f"{_LEVELS[level]} {_size(size)}" for level, size in traffic.items()], ", ", "Traffic", 9)
        )
    rows = [["kernel", "time", "limit", "HBM", "tile", "stays in L2"]]
    for part in result.get("kernels", ()):
        tiling = part.get("tiling")
        tile = (
            "{rows}x{columns}".format(**tiling) + (f"/{tiling['splits']}" if tiling["splits"] > 1 else "")
            if tiling
            else ""
        )
        cells = (_duration(part["time_s"]), part["bound"].split()[0], _size(part["traffic_bytes"]["hbm"]))
        rows.append([part["name"][:27], *cells, tile, tiling["stationary"] if tiling else ""])
    has_tiles = any(row[4] for row in rows[1:])
    kernels = (
        table([row[: 6 if has_tiles else 4] for row in rows], "<><><<"[: 6 if has_tiles else 4])
        if len(rows) > 1
        else ""
    )
    return [f"{heading}\n{listing(fields, ', ')}", "\n".join(lines), kernels]


def _formulas(result: Result) -> str:
    if "formula_s" not in result:
        return ""
    own = result["job"]["kernel"].get("recipe") or result["job"]["kernel"]["dtype"]
    forms = {own: result["formula_s"]} | {
        each["recipe"]: each["formula_s"] for each in result["recipes"] if "formula_s" in each
    }
    lines = (f"  {name}\n{listing(form.split(' + '), ' + ', indent=4)}" for name, form in forms.items())
    return "\n".join(["Seconds, exact at this shape and close near it", *lines])


def _stretch(ends: Sequence[int | None] | None) -> str:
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


def _duration(time_s: float) -> str:
    unit, scale = ("us", 1e6) if time_s < 0.9995e-3 else ("ms", 1e3) if time_s < 0.9995 else ("s", 1)
    return f"{figure(time_s * scale)} {unit}"


def _size(size_bytes: float) -> str:
    unit, scale = next(
        (each for each in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6)) if size_bytes >= each[1]), ("kB", 1e3)
    )
    return f"{figure(size_bytes / scale)} {unit}"
