import runpy
from pathlib import Path

import pytest
from helpers import job

from flopcast import predict


@pytest.mark.parametrize(
    ("file", "path"),
    [
        ("hardware/architectures.toml", ("hopper", "memory_efficiency")),
        ("hardware/fabrics.toml", ("infiniband", "efficiency")),
        ("software/profiles/megatron.toml", ("overlap", "dp")),
    ],
)
def test_a_constant_that_the_refit_tries_gets_past_every_cache(file, path):
    pytest.importorskip("tomlkit")
    constant = runpy.run_path(str(Path(__file__).parents[1] / "scripts/fit/constants.py"))["Constant"](file, path)
    raw = job(system={"gpus": 16}, dp_overlap=True, zero=1)
    before_s, value = predict(raw).step_time_s, constant.value
    try:
        constant.apply(value / 2)
        assert predict(raw).step_time_s > before_s
    finally:
        constant.apply(value)
    assert predict(raw).step_time_s == before_s
