"""Forecast the speed, memory and cost of training or serving a neural network, and find its best layout.

The names in `__all__` are the public interface. Everything in the subpackages is internal.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from flopcast.calibration.fit import Calibrated, calibrate
    from flopcast.calibration.measure import measure
    from flopcast.calibration.score import Validation, validate
    from flopcast.errors import InputError
    from flopcast.explore.chip_search import optimize_chip
    from flopcast.explore.compare import GpuComparison, compare_gpus
    from flopcast.explore.fixes import Fix
    from flopcast.explore.fleet import FleetResult
    from flopcast.explore.gpus import fewest_gpus
    from flopcast.explore.largest import largest_batch, longest_sequence
    from flopcast.explore.recipes import compare_recipes, linear_layers
    from flopcast.explore.scaling import Scaling, strong_scaling
    from flopcast.explore.search import SearchResult, search
    from flopcast.explore.sizing import Sizing
    from flopcast.explore.whatif import WhatIf, whatif
    from flopcast.forecast.describe import describe_model, list_builtins
    from flopcast.forecast.json_schema import job_schema
    from flopcast.forecast.predict import predict
    from flopcast.forecast.result import KernelPrediction, Prediction
    from flopcast.forecast.serving_result import ServingPrediction
    from flopcast.forecast.traced import Trace, register_rule, trace_jax, trace_torch
    from flopcast.forecast.traced_result import TracePrediction
    from flopcast.hardware.silicon.design import ChipDesign, derive_chip
    from flopcast.job.schema import Job
    from flopcast.launch.exporting import export_launch
    from flopcast.launch.importing import import_launch
    from flopcast.launch.improving import improve_launch
    from flopcast.report.charts import Chart, charts
    from flopcast.report.html import write_report
    from flopcast.sweeps.run import Sweep, sweep
    from flopcast.timeline.astra import AstraSimRun, run_astra_sim
    from flopcast.timeline.chakra import ChakraExport, export_chakra
    from flopcast.timeline.graphviz import layer_graph
    from flopcast.timeline.perfetto import write_timeline

__version__ = "0.1.0"
__all__ = [
    "AstraSimRun",
    "Calibrated",
    "ChakraExport",
    "Chart",
    "ChipDesign",
    "Fix",
    "FleetResult",
    "GpuComparison",
    "InputError",
    "Job",
    "KernelPrediction",
    "Prediction",
    "Scaling",
    "SearchResult",
    "ServingPrediction",
    "Sizing",
    "Sweep",
    "Trace",
    "TracePrediction",
    "Validation",
    "WhatIf",
    "calibrate",
    "charts",
    "compare_gpus",
    "compare_recipes",
    "derive_chip",
    "describe_model",
    "export_chakra",
    "export_launch",
    "fewest_gpus",
    "import_launch",
    "improve_launch",
    "job_schema",
    "largest_batch",
    "layer_graph",
    "linear_layers",
    "list_builtins",
    "longest_sequence",
    "measure",
    "optimize_chip",
    "predict",
    "register_rule",
    "run_astra_sim",
    "search",
    "strong_scaling",
    "sweep",
    "trace_jax",
    "trace_torch",
    "validate",
    "whatif",
    "write_report",
    "write_timeline",
]

_HOMES = {
    "AstraSimRun": "timeline.astra",
    "Calibrated": "calibration.fit",
    "ChakraExport": "timeline.chakra",
    "Chart": "report.charts",
    "ChipDesign": "hardware.silicon.design",
    "Fix": "explore.fixes",
    "FleetResult": "explore.fleet",
    "GpuComparison": "explore.compare",
    "InputError": "errors",
    "Job": "job.schema",
    "KernelPrediction": "forecast.result",
    "Prediction": "forecast.result",
    "Scaling": "explore.scaling",
    "SearchResult": "explore.search",
    "ServingPrediction": "forecast.serving_result",
    "Sizing": "explore.sizing",
    "Sweep": "sweeps.run",
    "Trace": "forecast.traced",
    "TracePrediction": "forecast.traced_result",
    "Validation": "calibration.score",
    "WhatIf": "explore.whatif",
    "calibrate": "calibration.fit",
    "charts": "report.charts",
    "compare_gpus": "explore.compare",
    "compare_recipes": "explore.recipes",
    "derive_chip": "hardware.silicon.design",
    "describe_model": "forecast.describe",
    "export_chakra": "timeline.chakra",
    "export_launch": "launch.exporting",
    "fewest_gpus": "explore.gpus",
    "import_launch": "launch.importing",
    "improve_launch": "launch.improving",
    "job_schema": "forecast.json_schema",
    "largest_batch": "explore.largest",
    "layer_graph": "timeline.graphviz",
    "linear_layers": "explore.recipes",
    "list_builtins": "forecast.describe",
    "longest_sequence": "explore.largest",
    "measure": "calibration.measure",
    "optimize_chip": "explore.chip_search",
    "predict": "forecast.predict",
    "register_rule": "forecast.traced",
    "run_astra_sim": "timeline.astra",
    "search": "explore.search",
    "strong_scaling": "explore.scaling",
    "sweep": "sweeps.run",
    "trace_jax": "forecast.traced",
    "trace_torch": "forecast.traced",
    "validate": "calibration.score",
    "whatif": "explore.whatif",
    "write_report": "report.html",
    "write_timeline": "timeline.perfetto",
}

if not TYPE_CHECKING:
    # Loaded on first use, so that the command line can set NumPy's thread count before NumPy starts.
    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'flopcast' has no attribute {name!r}")
        return getattr(import_module(f"flopcast.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
