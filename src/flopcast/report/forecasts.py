"""The page and charts of a forecast of any kind, of several side by side, and of a model's counts."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from msgspec import structs

from flopcast.base.num import GIB
from flopcast.report.builtins import model_facts
from flopcast.report.field_names import name_of, with_named_keys
from flopcast.report.figures import MEASURES, is_rival, ranged_figure
from flopcast.report.kernel import kernel_page, kernel_plots
from flopcast.report.rl_page import rl_page, rl_plots
from flopcast.report.serving_page import serving_page, serving_plots
from flopcast.report.text import counted, duration, figure, merged_warnings, short
from flopcast.report.training_page import prediction_page, prediction_plots
from flopcast.report.visual.bars import MOST_BARS, Bar, bar_chart
from flopcast.report.visual.chart import Chart, Plot
from flopcast.report.visual.page import MOST_ROWS, NO_PRICE, Figure, Page, capitalized, ranged, tables_of
from flopcast.results.likely import likely_range
from flopcast.workloads.kernels.result import KernelPrediction
from flopcast.workloads.rl.result import RlPrediction
from flopcast.workloads.serving.result import ServingPrediction
from flopcast.workloads.training.result import Prediction

_TIMES = ("step_time_s", "ttft_s", "tpot_s", "time_s")  # that jobs are compared by
_MOST_DETAILED = 6


class View(NamedTuple):
    page: Callable[[Any], Page]
    plots: Callable[[Any], list[Plot]]


FORECASTS: dict[type, View] = {
    Prediction: View(prediction_page, prediction_plots),
    ServingPrediction: View(serving_page, serving_plots),
    RlPrediction: View(rl_page, rl_plots),
    KernelPrediction: View(kernel_page, kernel_plots),
}


def forecast_page(result: object) -> Page:
    return _view(result).page(result)


def forecast_plots(result: object) -> list[Plot]:
    return _view(result).plots(result)


def _view(result: object) -> View:
    return next(view for kind, view in FORECASTS.items() if isinstance(result, kind))


def jobs_page(results: Sequence[Any]) -> Page:
    pages = dict(enumerate(map(forecast_page, results[:MOST_ROWS]), 1))
    rows = [
        {"#": str(number), "job": f"{page.title}; {page.subtitle}"} | {"answer": page.verdict, "limit": page.limit}
        for number, page in pages.items()
    ]
    models = dict.fromkeys(result.model_name for result in results if hasattr(result, "model_name"))
    prices = dict.fromkeys(page.price for page in pages.values() if page.price)
    given = [price for price in prices if price != NO_PRICE]
    misfits = sum(result.fits is False for result in results)
    verdict = [f"Too little memory for {misfits:,} of the {len(results):,}." if misfits else "", _shortest(results)]
    common = [note for note in pages[1].assumed if all(note in page.assumed for page in pages.values())]
    own = [f"job {n}: {note}" for n, page in pages.items() for note in page.assumed if note not in common]
    return Page(
        kind="Several jobs",
        title=counted(len(results), "forecast") + (f" of {', '.join(models)}" if 0 < len(models) <= 3 else ""),
        subtitle="In the order given. A report on one job has all its charts.",
        verdict=" ".join(filter(None, verdict)) or "The table has each job's answer.",
        figures=[
            structs.replace(page.figures[0], label=f"Job {number}: {page.figures[0].label}")
            for number, page in pages.items()
            if len(pages) <= _MOST_DETAILED
        ],
        price=" ".join(given[:_MOST_DETAILED] or prices),
        trust=" ".join(dict.fromkeys(page.trust for page in pages.values() if page.trust)),
        tables=tables_of("Each job", [*rows, *[{}] * (len(results) - len(rows))]),
        assumed=common + own,
        warnings=merged_warnings({f"job {number}": page.warnings for number, page in pages.items()}),
    )


def _shortest(results: Sequence[Any]) -> str:
    """Where every job that fits has the same kind of time."""
    fitting = {number: result for number, result in enumerate(results, 1) if result.fits is not False}
    key = next((key for key in _TIMES if all(getattr(result, key, None) for result in fitting.values())), None)
    if len(fitting) < 2 or key is None:
        return ""
    (number, best), *others = sorted(fitting.items(), key=lambda item: getattr(item[1], key))
    if key == "time_s":  # operations may have nothing in common
        return f"They take from {duration(best.time_s)} to {duration(others[-1][1].time_s)}."
    text = f"Job {number} has the shortest {MEASURES[key].name}: {ranged_figure(best, key)}."
    rivals = [str(other) for other, result in others if is_rival(result, best, key)]
    return f"{text} It is too close to call against job {', '.join(rivals[:_MOST_DETAILED])}." if rivals else text


def jobs_plots(results: Sequence[Any]) -> list[Plot]:
    compared = [
        Plot(key, partial(_times, results, key)) for key in _TIMES if any(getattr(r, key, None) for r in results)
    ]
    details = [
        Plot(f"{plot.name}_{number}", partial(_numbered, plot, number))
        for number, result in enumerate(results[:_MOST_DETAILED], 1)
        for plot in forecast_plots(result)
        if plot.name in ("step_time", "busy_time", "memory", "time")
    ]
    return compared + details


def _numbered(plot: Plot, number: int) -> Chart | None:
    chart = plot.build()
    return chart and structs.replace(chart, title=f"Job {number}: {chart.title[0].lower()}{chart.title[1:]}")


def _times(results: Sequence[Any], key: str) -> Chart | None:
    rows = []
    for number, result in enumerate(results, 1):
        if time_s := getattr(result, key, None):
            name = (
                f"{number}. {getattr(result, 'model_name', None) or name_of(result.job.kernel.op)} on {result.gpu_name}"
            )
            group = "does not fit" if result.fits is False else "forecast"
            ends = None if key == "time_s" else likely_range(result, key)  # a kernel has no range
            rows.append(Bar(name, time_s, ranged(time_s, ends), group, ends))
    note = "" if key == "time_s" else "The thin line is the likely range."
    note += f" The first {MOST_BARS} jobs." if len(rows) > MOST_BARS else ""
    return bar_chart(
        capitalized(MEASURES[key].name), note, rows, {"forecast": "blue", "does not fit": "red"}, wide=True
    )


def model_page(model: Mapping[str, Any]) -> Page:
    parameters, gflop = short(model["parameters"]), figure(model["model_flops_per_token"] / 1e9)
    figures = [
        Figure(
            "Parameters",
            parameters,
            f"{short(model['active_parameters'])} for a token" if "expert" in model["sizes"] else "",
        ),
        Figure("Weights", f"{figure(2 * model['parameters'] / GIB)} GiB", "in 16 bits"),
        Figure("GFLOP a token", gflop, "in both passes"),
    ]
    if kv_bytes := model["kv_bytes_per_sequence"]:
        figures.append(Figure("KV cache", f"{figure(kv_bytes / GIB)} GiB", f"for {model['seq_len']:,} tokens"))
    return Page(
        kind="Model",
        title=model["name"],
        subtitle=counted(model["layers"], "layer"),
        verdict=f"{parameters} parameters; training takes {gflop} GFLOP a token at length {model['seq_len']:,}.",
        figures=figures,
        trust="These are counts from the model's config, and not forecasts.",
        tables=tables_of("In full", [{"": label, "count": text} for label, text in model_facts(model).items()]),
        assumed=with_named_keys(model["assumed"]),
        warnings=model["warnings"],
    )


def model_plots(model: Mapping[str, Any]) -> list[Plot]:
    names = {"weight GEMMs": "forward_matmul_flops_per_token", "attention": "forward_attention_flops_per_token"}
    rows = [Bar(name, model[key], f"{figure(model[key] / 1e9)} GFLOP") for name, key in names.items()]
    note = f"For each token, at length {model['seq_len']:,}."
    return [Plot("flops", lambda: bar_chart("The forward pass", note, rows))]
