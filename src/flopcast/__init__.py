"""Forecast the speed, memory and cost of a training run, and find its best parallel layout.

The names in `__all__` are the public interface. Everything in the subpackages is internal.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from flopcast.errors import InputError
    from flopcast.explore.recipes import compare_recipes, linear_layers
    from flopcast.explore.search import SearchResult, search
    from flopcast.forecast.describe import describe_model, list_builtins
    from flopcast.forecast.predict import predict
    from flopcast.forecast.result import KernelPrediction, Prediction
    from flopcast.job.schema import Job

__version__ = "0.1.0"
__all__ = [
    "InputError",
    "Job",
    "KernelPrediction",
    "Prediction",
    "SearchResult",
    "compare_recipes",
    "describe_model",
    "linear_layers",
    "list_builtins",
    "predict",
    "search",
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
}

if not TYPE_CHECKING:
    # Loaded on first use, so that the command line can set NumPy's thread count before NumPy starts.
    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'flopcast' has no attribute {name!r}")
        return getattr(import_module(f"flopcast.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
