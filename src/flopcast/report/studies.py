"""How studies of hardware name a job, its layout and its speed-up, whatever its workload."""

from msgspec import structs

from flopcast.report import rl, serving, training
from flopcast.report.serving_page import fleet_name
from flopcast.report.text import (
    keyed_table,
    paragraph,
    printable,
    table,
)
from flopcast.report.training_page import split_text
from flopcast.studies.best import Forecast
from flopcast.workloads.rl.result import RlPrediction
from flopcast.workloads.training.result import Prediction

NAME_WIDTH = 20
SPEEDUPS = {
    "step_time_s": "the step time",
    "tokens_per_s_per_gpu": "output tokens a second for each GPU",
    "latency_s": "a request's mean latency, since every fleet has as many GPUs",
}


def heading_of(result: Forecast, gpu: str | None = None, count: str | None = None) -> str:
    result = structs.replace(result, gpu_name=gpu or result.gpu_name)
    if isinstance(result, Prediction):
        return training.heading(result, count)
    if isinstance(result, RlPrediction):
        return "\n".join(map(paragraph, rl.heading_lines(result)))
    return serving.heading(result.to_dict(), has_load=True)


def speedup_text(speedup: float, outcome: str) -> str:
    return f"{speedup:.2f}x" + (" tight" if outcome == "tight" else "")


def layouts_table(title: str, results: dict[str, Forecast]) -> str:
    if not results:
        return ""
    names = [printable(name)[:NAME_WIDTH] for name in results]
    if trained := [result for result in results.values() if isinstance(result, Prediction)]:
        rows = [{"": name} | training.layout_cells(result) for name, result in zip(names, trained, strict=True)]
        return f"{title}\n{keyed_table(rows, '', *training.LAYOUT_WORDS)}"
    pools = (
        layout_text(result) if result.job.rl else serving.pools_text(result.to_dict()["job"]["plan"])
        for result in results.values()
    )
    return f"{title}\n" + table(list(zip(names, pools, strict=True)), "<<")


def layout_text(result: Forecast | None) -> str:
    if result is None or not result.fits:
        return ""
    if isinstance(result, RlPrediction):
        [cells] = rl.ranking_rows([result])
        return f"{cells['GPUs']}, engine tp{cells['gen tp']}, trainer {cells['trainer']}"
    return split_text(result) if isinstance(result, Prediction) else fleet_name(result.job.plan)
