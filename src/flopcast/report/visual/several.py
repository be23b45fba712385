"""The pages and charts of several jobs side by side, and of a model's counts."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from msgspec import structs

from flopcast.report.text import byte_size, duration, figure, short
from flopcast.report.visual.bars import MOST_BARS, Bar, bars
from flopcast.report.visual.chart import Chart, Plot
from flopcast.report.visual.kinds import page_of
from flopcast.report.visual.page import MOST_ROWS, Figure, Page, counted, tables_of

# The times that jobs are compared by: the chart's title, and the key of the likely range.
_TIMES = {
    "step_time_s": ("Step time", "step_time_range_s"),
    "ttft_s": ("Time to the first token", "ttft_range_s"),
    "tpot_s": ("Time for each later token", "tpot_range_s"),
    "time_s": ("Time of each operation", ""),
}


def jobs_page(results: Sequence[Any]) -> Page:
    pages = [page_of(each) for each in results[:MOST_ROWS]]
    rows = [
        {"#": str(number), "job": f"{page.title}; {page.subtitle}", "answer": page.verdict, "limit": page.limit}
        for number, page in enumerate(pages, 1)
    ]
    misfits = sum(getattr(each, "fits", None) is False for each in results)
    return Page(
        kind="Several jobs",
        title=counted(len(results), "forecast"),
        subtitle="In the order given. A report on one job has all its charts.",
        verdict=f"{misfits:,} of {len(results):,} jobs lack memory."
        if misfits
        else f"All {len(results):,} jobs have an answer.",
        figures=[Figure(f"{n}. {page.title}", *structs.astuple(page.figures[0])[1:]) for n, page in enumerate(pages, 1)]
        if len(pages) <= 4
        else [],
        tables=tables_of("Each job", [*rows, *[{}] * (len(results) - len(rows))]),
        assumed=[note for page in pages for note in page.assumed],
        warnings=[f"Job {number}: {text}" for number, page in enumerate(pages, 1) for text in page.warnings],
    )


def jobs_plots(results: Sequence[Any]) -> list[Plot]:
    return [Plot(key, partial(_times, results, key)) for key in _TIMES if any(getattr(r, key, None) for r in results)]


def _times(results: Sequence[Any], key: str) -> Chart:
    (title, range_key), rows = _TIMES[key], []
    for number, each in enumerate(results, 1):
        if time_s := getattr(each, key, None):
            name = f"{number}. {getattr(each, 'model_name', None) or each.job.kernel.op} on {each.gpu_name}"
            group = "does not fit" if each.fits is False else "forecast"
            rows.append(Bar(name, time_s, duration(time_s), group, getattr(each, range_key, None)))
    note = "The thin line is the likely range." * bool(range_key) + f" The first {MOST_BARS} jobs." * (
        len(rows) > MOST_BARS
    )
    return Chart(title, note, bars(rows, {"forecast": "blue", "does not fit": "red"}, wide=True))


def model_page(model: Mapping[str, Any]) -> Page:
    parameters, gflop = short(model["parameters"]), figure(model["model_flops_per_token"] / 1e9)
    return Page(
        kind="Model",
        title=model["name"],
        subtitle=f"{model['model_type']}, {counted(model['layers'], 'layer')}",
        verdict=f"{parameters} parameters; training takes {gflop} GFLOP a token at length {model['seq_len']:,}.",
        figures=[
            Figure("Parameters", parameters, f"{model['parameters']:,}"),
            Figure("Active for a token", short(model["active_parameters"])),
            Figure("GFLOP a token", gflop, "both passes, causal attention halved"),
            Figure("KV cache a token", byte_size(model["kv_bytes_per_token"]), "16 bits, full-attention layers"),
        ],
        tables=tables_of("Sizes", [{"dimension": name, "size": f"{size:,}"} for name, size in model["sizes"].items()]),
        assumed=model["assumed"],
        warnings=model["warnings"],
    )


def model_plots(model: Mapping[str, Any]) -> list[Plot]:
    names = {"weight products": "forward_matmul_flops_per_token", "attention": "forward_attention_flops_per_token"}
    rows = [Bar(name, model[key], f"{figure(model[key] / 1e9)} GFLOP") for name, key in names.items()]
    note = f"For each token, at length {model['seq_len']:,}."
    return [Plot("flops", lambda: Chart("The forward pass", note, bars(rows)))]
