"""Single operations, for people."""

from collections.abc import Mapping
from typing import Any

from flopcast.report.text import assumed_text, byte_size, duration, figure, joined, listing, paragraph, table

Result = Mapping[str, Any]

_LEVELS = {"registers": "registers", "shared": "shared memory", "l2": "L2", "hbm": "HBM"}


def kernel_text(result: Result, *more: str) -> str:
    return joined(_heading(result), _answer(result), _kernels(result), *more, assumed_text(result["assumed"]))


def limit_word(result: Result) -> str:
    return str(result["bound"]).split()[0]


def _heading(result: Result) -> str:
    job, fields = result["job"], []
    for key, value in job["kernel"].items():
        if key != "op" and value is not False:
            text = " ".join(map(str, value)) if isinstance(value, list) else value
            fields.append(key if value is True else f"{key} {text}")
    return paragraph(f"{job['kernel']['op']} on {result['gpu_name']}, {job['software']}") + "\n" + listing(fields, ", ")


def _answer(result: Result) -> str:
    facts = [f"{duration(result['time_s'])}, limited by {result['bound']}"]
    if result["flops"]:
        facts.append(f"{figure(result['flops'] / result['time_s'] / 1e12)} TFLOP/s")
    if speedup := result.get("speedup_over_bf16"):
        facts.append(f"{speedup:.2f} times as fast as 16 bits")
    lines = [listing(facts, ", ", "Time", 9)]
    if "algorithm" in result:
        bus = [f"{figure(result['bus_gb_s'])} GB/s bus bandwidth"] if "bus_gb_s" in result else []
        lines.append(listing([result["algorithm"], f"{result['protocol']}-message protocol", *bus], ", ", "Method", 9))
    if traffic := [f"{_LEVELS[level]} {byte_size(size)}" for level, size in result.get("traffic_bytes", {}).items()]:
        lines.append(listing(traffic, ", ", "Traffic", 9))
    return "\n".join(lines)


def _kernels(result: Result) -> str:
    parts = result.get("kernels", ())
    rows = [["kernel", "time", "limit", "HBM", "tile", "stays in L2"]]
    for part in parts:
        cells = [part["name"][:27], duration(part["time_s"]), limit_word(part), byte_size(part["traffic_bytes"]["hbm"])]
        if tiling := part.get("tiling"):
            splits = f"/{tiling['splits']}" if tiling["splits"] > 1 else ""
            cells += [f"{tiling['rows']}x{tiling['columns']}{splits}", tiling["stationary"]]
        rows.append([*cells, "", ""])
    columns = 6 if any("tiling" in part for part in parts) else 4
    return table([row[:columns] for row in rows], "<><><<"[:columns]) if parts else ""
