"""Which text each kind of result gets. Only that kind's module is loaded."""

from collections.abc import Callable
from importlib import import_module

from flopcast.report.text import brief, paragraph, stacked, warnings_text

# By the name of the result's class: the function that writes it, and its module in this package.
_WRITERS = {
    "Prediction": "training.prediction_text",
    "SearchResult": "training.search_text",
    "ServingPrediction": "serving.deployment_text",
    "FleetResult": "fleet.fleet_text",
    "RlPrediction": "rl.rl_text",
    "RlSearchResult": "rl.rl_search_text",
    "KernelPrediction": "kernel.operation_text",
    "PhasedPrediction": "phases.phases_text",
    "BudgetResult": "budget.budget_text",
    "Sizing": "sizing.sizing_text",
    "Scaling": "sizing.scaling_text",
    "WhatIf": "whatif.whatif_text",
    "GpuComparison": "comparison.comparison_text",
    "Sweep": "sweeps.sweep_text",
    "ChipDesign": "chip.chip_text",
    "ChipOptimum": "chip.optimum_text",
    "TracePrediction": "traced.trace_text",
    "Diagnosis": "diagnosis.diagnosis_text",
    "Validation": "validation.validation_text",
    "Calibrated": "calibration.calibration_text",
}


def summary_of(result: object) -> str:
    """The brief text, with the warnings of the result and of the plan that it shows."""
    if not _home(result):
        return repr(result)
    shown = getattr(result, "closest", None) or next(iter(getattr(result, "plans", ())), None)
    warnings = [warning for each in (result, shown) for warning in getattr(each, "warnings", ())]
    text = brief(text_of(result))
    return brief(stacked(text, warnings_text(warning for warning in warnings if paragraph(warning) not in text)))


def _home(result: object) -> str:
    """Empty for a record that is only a part of a result."""
    return next((_WRITERS[kind.__name__] for kind in type(result).__mro__ if kind.__name__ in _WRITERS), "")


def text_of(result: object) -> str:
    """With all its details."""
    module, name = _home(result).split(".")
    write: Callable[..., str] = getattr(import_module(f"flopcast.report.{module}"), name)
    if not hasattr(result, "present"):
        return write(result)
    from flopcast.report.launch import improvement_text

    return write(result, improvement_text(result))
