"""The events behind a forecast of any kind."""

from typing import Any

from flopcast.forecast.result import Prediction
from flopcast.timeline.serving import serving_events
from flopcast.timeline.spans import Events
from flopcast.timeline.subject import forecast_in
from flopcast.timeline.training import training_events


def events_of(subject: Any, *, layers: bool = False) -> Events:
    """For a training or serving forecast, its job, or a search's best plan. `layers` looks inside training tasks."""
    result = forecast_in(subject, "timeline")
    return training_events(result, layers=layers) if isinstance(result, Prediction) else serving_events(result)
