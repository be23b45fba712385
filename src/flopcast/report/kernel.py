"""One operation, as text and as a page with charts."""

from collections.abc import Callable, Iterator, Mapping
from itertools import groupby
from typing import Any

from flopcast.base.notes import Notes
from flopcast.job.validate import checked_job
from flopcast.report.field_names import name_of
from flopcast.report.text import (
    assumed_text,
    byte_size,
    detail,
    duration,
    figure,
    joined,
    keyed_table,
    listing,
    paragraph,
    short,
    software_name,
    stacked,
    table,
)
from flopcast.report.visual.bars import Bar, bar_chart
from flopcast.report.visual.chart import Chart, Plot
from flopcast.report.visual.page import Figure, Page, capitalized, optional_figure, sentence, tables_of, times
from flopcast.report.visual.plane import Dot, Plane, linear, logarithmic
from flopcast.report.visual.roofline import RoofOp, roofline, roofs_of
from flopcast.workloads.kernels.forecast import KernelSetup, set_up_kernel, setup_of
from flopcast.workloads.kernels.result import KernelPrediction

_LEAST_SHARE = 0.001  # of the time, for a part to be worth a mention
_LEVEL_NAMES = {"registers": "registers", "shared": "shared memory", "l2": "L2", "hbm": "main memory"}
Plain = Mapping[str, Any]

BOUNDS = {"compute": "blue", "memory": "teal", "network": "amber", "launch": "grey", "other": "violet"}
NO_RANGE = (
    "A single operation has no likely range. On measured GPUs, kernels are typically off by under a tenth, "
    "and collectives across nodes by more."
)
_CAUSES = {
    "compute": "arithmetic takes longer than moving the data, so a faster format or GPU would help",
    "memory": "moving data to and from memory takes longer than the arithmetic, so fewer bytes would help",
    "network": "the links between GPUs set the pace",
    "latency": "there is too little work to hide fixed delays",
    "launch": "the kernels are so short that starting them takes most of the time",
    "host": "the GPU waits for the host to launch its kernels",
}


def operation_text(result: KernelPrediction) -> str:
    return kernel_text(result.to_dict())


def kernel_text(result: Plain, *more: str, verdict: str = "") -> str:
    if "breakdown_s" in result:
        tables = [_stages(result), detail(_calls(result)), detail(_collectives(result))]
    else:
        tables = [detail(_kernels(result)) if more else _kernels(result)]
    title, fields = _heading(result)
    heading = paragraph(title) + "\n" + listing(fields, ", ")
    return joined(heading, stacked(_answer(result), verdict), *tables, *more, assumed_text(result["assumed"]))


def limit_word(result: Plain) -> str:
    return str(result["bound"]).split()[0]


def _heading(result: Plain, named: Callable[[str], str] = str) -> tuple[str, list[str]]:
    job, fields = result["job"], []
    for key, value in job["kernel"].items():
        if key != "op" and value is not False:
            text = " ".join(named(str(each)) for each in (value if isinstance(value, list) else [value]))
            fields.append(named(key) if value is True else f"{named(key)} {text}")
    gpus = f"{job['system']['gpus']:,} x " if "breakdown_s" in result else ""
    title = f"{named(job['kernel']['op'])} on {gpus}{result['gpu_name']}, {software_name(job['software'])}"
    return title, fields


def _answer(result: Plain) -> str:
    facts = [f"{duration(result['time_s'])}, limited by {result['bound']}"]
    if result["flops"]:
        whose = " in all" if "breakdown_s" in result else ""
        facts.append(f"{figure(result['flops'] / result['time_s'] / 1e12)} TFLOP/s{whose}")
    if "tokens_per_s" in result:
        facts.append(f"{figure(result['tokens_per_s'])} tokens/s")
    if speedup := result.get("speedup_over_bf16"):
        facts.append(f"{speedup:.2f} times as fast as 16 bits")
    lines = [listing(facts, ", ", "Time", 9)]
    shown_s = {name: s for name, s in result.get("breakdown_s", {}).items() if s > _LEAST_SHARE * result["time_s"]}
    if spent := [f"{name.replace('_', ' ')} {duration(s)}" for name, s in shown_s.items()]:
        lines.append(listing(spent, ", ", "Spent", 9))
    if "fits" in result:
        lines.append(_memory(result))
    if "algorithm" in result:
        bus = [f"{figure(result['bus_gb_s'])} GB/s bus bandwidth"] if "bus_gb_s" in result else []
        lines.append(listing([result["algorithm"], f"{result['protocol']}-message protocol", *bus], ", ", "Method", 9))
    if traffic_bytes := result.get("traffic_bytes"):
        traffic = [f"{_LEVEL_NAMES[level]} {byte_size(size)}" for level, size in traffic_bytes.items()]
        lines.append(listing(traffic, ", ", "Traffic", 9))
    return "\n".join(lines)


def _kernels(result: Plain) -> str:
    rows = []
    for part in result.get("kernels", ()):
        row = {"kernel": part["name"][:27], "time": duration(part["time_s"]), "limit": limit_word(part)}
        row["bytes"] = byte_size(part["traffic_bytes"]["hbm"])
        if tiling := part.get("tiling"):
            splits = f"/{tiling['splits']}" if tiling["splits"] > 1 else ""
            row |= {"tile": f"{tiling['rows']}x{tiling['columns']}{splits}", "stays in L2": tiling["stationary"]}
        rows.append(row)
    return keyed_table(rows, "kernel", "limit", "tile", "stays in L2") if rows else ""


def _memory(result: Plain) -> str:
    sizes_gib = result["memory_breakdown_gib"] | {"CUDA and NCCL": result["non_framework_gib"]}
    if headroom_gib := result["job"]["system"].get("headroom_gib"):
        sizes_gib["headroom"] = headroom_gib
    needs = f"needs {figure(sum(sizes_gib.values()))} of {figure(result['usable_memory_gib'])} GiB a GPU"
    verdict = f"{'fits' if result['fits'] else 'DOES NOT FIT'}: {needs}, with {short(result['parameters'])} parameters"
    parts = [f"{name.replace('_', ' ')} {figure(size)}" for name, size in sizes_gib.items()]
    return paragraph(verdict, "Memory", 9) + "\n" + listing(parts, ", ", indent=9)


def _stages(result: Plain) -> str:
    """Neighbours that are alike share a row."""
    rows, first = [["stage", "layers", "busy", "GiB"]], 0
    for stage, alike in groupby(result.get("stages", ())):
        last = first + len(list(alike)) - 1
        label = f"{first}-{last}" if last > first else str(first)
        rows.append([label, str(stage["layers"]), duration(stage["busy_s"]), figure(stage["peak_memory_gib"])])
        first = last + 1
    return table(rows, "<>>>") if first > 1 else ""


def _calls(result: Plain) -> str:
    rows = [["phase", "kernel", "calls", "each", "limit", "GFLOP"]]
    for part in result["kernels"]:
        gflop = _count(part["flops"] / 1e9) if part["flops"] else ""
        rows.append(
            [part["phase"], part["name"], _count(part["calls"]), duration(part["time_s"]), limit_word(part), gflop]
        )
    return table(rows, "<<>><>")


def _collectives(result: Plain) -> str:
    rows = [["collective", "of", "GPUs", "calls", "each", "size"]]
    for part in result["collectives"]:
        counts = [_count(part["gpus"]), _count(part["calls"])]
        rows.append([part["op"], part["name"], *counts, duration(part["time_s"]), byte_size(part["bytes"])])
    return table(rows, "<<>>>>") if result["collectives"] else ""


def _count(number: float) -> str:
    return str(number) if isinstance(number, int) and number < 1e6 else short(number)


def bound_text(bound: str) -> str:
    return sentence(f"{bound}: {_CAUSES[bound]}" if bound in _CAUSES else bound)


def bound_group(bound: str) -> str:
    if bound in BOUNDS:
        return bound
    return "launch" if bound in ("latency", "host") else "other"


def _in_words(text: str) -> str:
    return f"{int(text):,}" if text.isdecimal() else name_of(text)


def kernel_page(result: KernelPrediction | Plain) -> Page:
    plain = _plain(result)
    title, fields = _heading(plain, _in_words)
    kernels = [
        {"kernel": part["name"], "phase": part.get("phase", "")}
        | {"calls": f"{part['calls']:,}" if "calls" in part else "", "time": duration(part["time_s"])}
        | {"limit": part["bound"], "GFLOP": optional_figure(part["flops"] / 1e9 or None)}
        | {_LEVEL_NAMES[level]: byte_size(size) for level, size in part["traffic_bytes"].items()}
        for part in plain.get("kernels", ())
    ]
    collectives = [
        {
            "collective": name_of(part["op"]),
            "of": part["name"],
            "GPUs": f"{part['gpus']:,}",
            "calls": f"{part['calls']:,}",
        }
        | {"each": duration(part["time_s"]), "size": byte_size(part["bytes"]), "limit": part["bound"]}
        for part in plain.get("collectives", ())
    ]
    is_bad = plain.get("fits") is False
    return Page(
        kind="One operation",
        title=capitalized(title.replace(" x ", " × ")),
        subtitle=", ".join(fields),
        verdict="It does not fit in memory." if is_bad else f"It takes {duration(plain['time_s'])}.",
        is_bad=is_bad,
        figures=list(_figures(plain)),
        trust=NO_RANGE,
        limit=bound_text(plain["bound"]),
        tables=tables_of("Kernels", kernels) + tables_of("Collectives", collectives),
        assumed=plain["assumed"],
        warnings=plain["warnings"],
        job=plain["job"],
    )


def _plain(result: KernelPrediction | Plain) -> Plain:
    return result if isinstance(result, Mapping) else result.to_dict()


def _setup(result: KernelPrediction | Plain) -> KernelSetup:
    return set_up_kernel(checked_job(result["job"]), Notes()) if isinstance(result, Mapping) else setup_of(result)


def _figures(plain: Plain) -> Iterator[Figure]:
    yield Figure("Time", duration(plain["time_s"]))
    if plain["flops"]:
        yield Figure(
            "TFLOP/s", figure(plain["flops"] / plain["time_s"] / 1e12), "in all" if "breakdown_s" in plain else ""
        )
    if "bus_gb_s" in plain:
        yield Figure("Bus bandwidth", f"{figure(plain['bus_gb_s'])} GB/s", plain["algorithm"])
    yield Figure("Memory traffic", byte_size(plain["hbm_bytes"]))
    if "speedup_over_bf16" in plain:
        yield Figure("Against 16 bits", times(plain["speedup_over_bf16"]))
    if "tokens_per_s" in plain:
        yield Figure("Tokens a second", figure(plain["tokens_per_s"]))
    if "fits" in plain:
        needed_gib = plain["peak_memory_gib"] + plain["non_framework_gib"]
        yield Figure("Memory a GPU", f"{figure(needed_gib)} GiB", f"of {figure(plain['usable_memory_gib'])} usable")


def kernel_plots(result: KernelPrediction | Plain) -> list[Plot]:
    plain = _plain(result)
    if "kernels" not in plain:
        return [Plot("bandwidth", lambda: _bandwidth(plain, _setup(result)))] if "algorithm" in plain else []
    return [
        Plot("time", lambda: _time(plain)),
        Plot("traffic", lambda: _traffic(plain)),
        Plot("roofline", lambda: _roofline(plain, _setup(result))),
    ]


def _time(plain: Plain) -> Chart | None:
    if "breakdown_s" in plain:
        parts = sorted(plain["breakdown_s"].items(), key=lambda item: -item[1])
        rows = [
            Bar(name.replace("_", " "), time_s, duration(time_s))
            for name, time_s in parts
            if time_s > _LEAST_SHARE * plain["time_s"]
        ]
        return bar_chart("Where the time goes", "Only exposed communication counts.", rows)
    rows = [
        Bar(each["name"], each["time_s"], duration(each["time_s"]), bound_group(each["bound"]))
        for each in plain["kernels"]
    ]
    note = "Each kernel in turn, by what limits it."
    return bar_chart("Where the time goes", note, rows, BOUNDS) if len(rows) > 1 else None


def _traffic(plain: Plain) -> Chart | None:
    rows = [Bar(_LEVEL_NAMES[level], size, byte_size(size)) for level, size in plain["traffic_bytes"].items() if size]
    return bar_chart("Traffic", "Bytes that pass through each level of memory.", rows)


def _roofline(plain: Plain, setup: KernelSetup) -> Chart | None:
    ops = []
    for part in plain["kernels"]:
        kind = "attention" if plain["job"]["kernel"]["op"] == "attention" else "GEMMs"
        amounts = (part["time_s"], part["flops"], part["traffic_bytes"].get("hbm", 0.0))
        ops.append(RoofOp(part["name"], kind, *(part.get("calls", 1) * each for each in amounts)))
    chip, kernel = setup.runtime.device.chip, plain["job"]["kernel"]
    return roofline(ops, roofs_of(chip, kernel.get("recipe") or kernel.get("dtype")))


def _bandwidth(plain: Plain, setup: KernelSetup) -> Chart | None:
    """A collective at other sizes."""
    if not plain["time_s"]:
        return None
    own, dots = plain["job"]["kernel"]["bytes"], []
    for size in sorted({own, *(4**power for power in range(5, 18))}):
        time_s = float(setup.time_s(bytes=size))
        bus_gb_s = plain["bus_gb_s"] * (size / time_s) / (own / plain["time_s"])
        tip = f"{byte_size(size)}: {duration(time_s)}, {figure(bus_gb_s)} GB/s"
        dots.append(Dot(size / 1e6, bus_gb_s, tip, "", *((duration(time_s), 150) if size == own else ("", 40))))
    plane = Plane(logarithmic("MB", (dot.x for dot in dots)), linear("bus GB/s", (dot.y for dot in dots)), wide=True)
    plane.line(dots)
    plane.dots(dots)
    return plane.chart("Bandwidth against size", "The same collective at other sizes. The large dot is this one.")
