"""A search's answer as the page shows it: the rows to pick, the changes to apply, and a launch file's settings."""

import re
from typing import Any

from msgspec import to_builtins

from flopcast.report.html import charts
from flopcast.report.kinds import page_of, plots_of
from flopcast.report.training_page import trade_off_plot
from flopcast.report.visual.chart import Plot
from flopcast.report.visual.page import Table, tables_of
from flopcast.studies.compare import GpuComparison
from flopcast.workloads.training.result import Prediction

# Other slow charts wait to be asked for.
_ONE_SIMULATION = ("schedule", "memory_over_step", "kv_use", "requests", "rollouts")
_SETTING = re.compile(r"([a-z][\w.]*)=([^\s()]*[^\s,()])")
_MORE_GPUS = {"plan": "null", "system.gpus": "null"}  # the one fix that names no field


def view_of(found: Any) -> dict[str, Any]:
    """`choices` has a forecast for each row of the first table, and `changes` the fields for each row of the last."""
    page, is_comparison = page_of(found), isinstance(found, GpuComparison)
    results = [row.result for row in found.gpus] if is_comparison else found.plans
    changes = getattr(found, "fixes", None) or getattr(found, "gains", None) or []
    closest, present = (getattr(found, name, None) for name in ("closest", "present"))
    return {
        "page": page,
        "charts": charts(found, quick=True),
        "choices": [result and _choice(result) for result in results],
        "changes": [_fields_of(change) for change in changes],
        "closest": closest and _choice(closest),
        "present": present and _choice(present),
        "settings": _settings(found.changes) if present else [],
    }


def row_plots(result: Any) -> list[Plot]:
    return [*plots_of(result), *([trade_off_plot(result)] if isinstance(result, Prediction) and result.fits else [])]


def _choice(result: Any) -> dict[str, Any]:
    plots = row_plots(result)
    return {
        "page": page_of(result),
        "gpu": result.gpu_name,
        "chart_names": [plot.name for plot in plots],
        "on_request": [plot.name for plot in plots if plot.is_slow and plot.name not in _ONE_SIMULATION],
        "paired_chart": ["busy_time" if result.job.serve else "step_time"] if result.fits else [],
        "job": to_builtins(result.job),
    }


def _fields_of(change: Any) -> dict[str, str]:
    return dict(_SETTING.findall(" ".join(getattr(change, "settings", [change.change])))) or _MORE_GPUS


def _settings(changes: list[Any]) -> list[Table]:
    rows = [
        {"setting": change.setting, "from": _written(change.present, "not set"), "to": _written(change.best, "remove")}
        for change in changes
    ]
    note = "These give row 1. A setting that you changed in the form must change in the file too."
    return tables_of("Settings to change in your file", rows, note)


def _written(value: Any, absent: str) -> str:
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        return " ".join(value)
    return absent if value is None else str(value).lower() if isinstance(value, bool) else str(value)
