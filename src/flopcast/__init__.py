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
    from flopcast.explore.fixes import Fix
    from flopcast.explore.fleet import FleetResult
    from flopcast.explore.gpus import fewest_gpus
    from flopcast.explore.largest import largest_batch, longest_sequence
    from flopcast.explore.recipes import compare_recipes, linear_layers
    from flopcast.explore.scaling import Scaling, strong_scaling
    from flopcast.explore.search import SearchResult, search
    from flopcast.explore.sizing import Sizing
    from flopcast.forecast.describe import describe_model, list_builtins
    from flopcast.forecast.predict import predict
    from flopcast.forecast.result import KernelPrediction, Prediction
    from flopcast.forecast.serving_result import ServingPrediction
    from flopcast.job.schema import Job

__version__ = "0.1.0"
__all__ = [
    "Calibrated",
    "Fix",
    "FleetResult",
    "InputError",
    "Job",
    "KernelPrediction",
    "Prediction",
    "Scaling",
    "SearchResult",
    "ServingPrediction",
    "Sizing",
    "Validation",
    "calibrate",
    "compare_recipes",
    "describe_model",
    "fewest_gpus",
    "largest_batch",
    "linear_layers",
    "list_builtins",
    "longest_sequence",
    "measure",
    "predict",
    "search",
    "strong_scaling",
    "validate",
]

_HOMES = {
    "InputError": "errors",
    "Job": "job.schema",
    "Prediction": "forecast.result",
    "SearchResult": "explore.search",
    "KernelPrediction": "forecast.result",
    "compare_recipes": "explore.recipes",
    "linear_layers": "explore.recipes",
    "describe_model": "forecast.describe",
    "list_builtins": "forecast.describe",
    "predict": "forecast.predict",
    "search": "explore.search",
    "FleetResult": "explore.fleet",
    "ServingPrediction": "forecast.serving_result",
    "Fix": "explore.fixes",
    "Scaling": "explore.scaling",
    "strong_scaling": "explore.scaling",
    "Sizing": "explore.sizing",
    "fewest_gpus": "explore.gpus",
    "largest_batch": "explore.largest",
    "longest_sequence": "explore.largest",
    "calibrate": "calibration.fit",
    "Calibrated": "calibration.fit",
    "measure": "calibration.measure",
    "validate": "calibration.score",
    "Validation": "calibration.score",
}

if not TYPE_CHECKING:
    # Loaded on first use, so that the command line can set NumPy's thread count before NumPy starts.
    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'flopcast' has no attribute {name!r}")
        return getattr(import_module(f"flopcast.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
