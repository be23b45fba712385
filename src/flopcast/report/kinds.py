"""Which page and which charts each kind of result gets."""

from collections.abc import Mapping

from flopcast.base.errors import InputError
from flopcast.calibration.diagnosis.verdict import Diagnosis
from flopcast.calibration.fit import Calibrated
from flopcast.calibration.score import Validation
from flopcast.hardware.silicon.records import ChipDesign
from flopcast.report import (
    budget,
    calibration,
    chip,
    comparison,
    forecasts,
    phases,
    recipes,
    sizing,
    traced,
    validation,
    whatif,
)
from flopcast.report.diagnosis import diagnosis_page, diagnosis_plots
from flopcast.report.fleet_page import fleet_page, fleet_plots
from flopcast.report.forecasts import FORECASTS, View
from flopcast.report.rl_page import rl_search_page, rl_search_plots
from flopcast.report.sweep_charts import sweep_plots
from flopcast.report.sweeps import sweep_page
from flopcast.report.training_page import search_page, search_plots
from flopcast.report.visual.chart import Plot
from flopcast.report.visual.page import Page
from flopcast.studies.budgets.search import BudgetResult
from flopcast.studies.chips.search import ChipOptimum
from flopcast.studies.compare import GpuComparison
from flopcast.studies.sizing import Scaling, Sizing
from flopcast.studies.sweeps.run import Sweep
from flopcast.studies.whatif import WhatIf
from flopcast.workloads.phases import PhasedPrediction
from flopcast.workloads.rl.result import RlSearchResult
from flopcast.workloads.serving.search.cheapest import FleetResult
from flopcast.workloads.traced.result import TracePrediction
from flopcast.workloads.training.search.best import SearchResult

_VIEWS = FORECASTS | {
    SearchResult: View(search_page, search_plots),
    FleetResult: View(fleet_page, fleet_plots),
    BudgetResult: View(budget.budget_page, budget.budget_plots),
    RlSearchResult: View(rl_search_page, rl_search_plots),
    PhasedPrediction: View(phases.phases_page, phases.phases_plots),
    Sizing: View(sizing.sizing_page, sizing.sizing_plots),
    Scaling: View(sizing.scaling_page, sizing.scaling_plots),
    Validation: View(validation.validation_page, validation.validation_plots),
    Calibrated: View(calibration.calibration_page, calibration.calibration_plots),
    Diagnosis: View(diagnosis_page, diagnosis_plots),
    WhatIf: View(whatif.whatif_page, whatif.whatif_plots),
    GpuComparison: View(comparison.comparison_page, comparison.comparison_plots),
    Sweep: View(sweep_page, sweep_plots),
    ChipDesign: View(chip.design_page, chip.design_plots),
    ChipOptimum: View(chip.optimum_page, chip.optimum_plots),
    TracePrediction: View(traced.trace_page, traced.trace_plots),
}


def page_of(result: object) -> Page:
    return _view_of(result).page(result)


def plots_of(result: object) -> list[Plot]:
    return _view_of(result).plots(result)


def _view_of(result: object) -> View:
    if isinstance(result, list | tuple) and result:
        if all(map(_compares_recipes, result)):
            return View(recipes.shapes_page, recipes.shapes_plots)
        if all(isinstance(item, tuple(FORECASTS)) for item in result):
            return View(forecasts.jobs_page, forecasts.jobs_plots)
    if _compares_recipes(result):
        return View(recipes.recipes_page, recipes.recipes_plots)
    if isinstance(result, Mapping) and "kv_bytes_per_token" in result:
        return View(forecasts.model_page, forecasts.model_plots)
    if view := next((view for kind, view in _VIEWS.items() if isinstance(result, kind)), None):
        return view
    way_out = "give what a flopcast function such as predict or search returned, not its to_dict()"
    raise InputError(f"result: there is nothing to show of this {type(result).__name__}; {way_out}.")


def _compares_recipes(result: object) -> bool:
    return isinstance(result, Mapping) and "recipes" in result and "job" in result
