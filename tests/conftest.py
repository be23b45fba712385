import gc
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=150, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
# As in the command line: frequent collections would only walk the caches of lowered programs again and again.
gc.set_threshold(200_000)


@pytest.fixture
def shared():
    """The folder of measurements and samples beside the checkout, which is not part of the project."""
    folder = Path(__file__).resolve().parents[2] / "shared"
    if not folder.is_dir():
        pytest.skip("reads ../shared, which is absent")
    return folder
