"""Any job whose fields are each in range gets sound figures, or a refusal that names a field."""

import random
import re

import pytest
from helpers import ranked_s
from random_jobs import changed_model_job, faults, operation_job, serving_job, training_job

from flopcast import InputError, predict, search
from flopcast.job.edit import with_fields
from flopcast.report.kernel import kernel_text
from flopcast.report.serving import serving_text
from flopcast.report.training import prediction_text


def answers(ask, make, count, most):
    """At least a quarter must be answered, or refusals alone would pass."""
    answered = []
    for seed in range(count):
        raw = make(random.Random(seed), most)
        try:
            answered.append((raw, ask(raw)))
        except InputError as error:
            assert re.fullmatch(r"[\w.\[\]]+: .+", str(error)), raw
    assert len(answered) > count / 4
    return answered


def text_of(result):
    if result.job.train:
        return prediction_text(result)
    return (serving_text if result.job.serve else kernel_text)(result.to_dict())


@pytest.mark.parametrize(
    ("make", "count", "most"),
    [(training_job, 120, 2**26), (serving_job, 30, 2000), (operation_job, 400, 2**50), (changed_model_job, 60, 2**20)],
)
def test_a_forecast_is_finite_and_positive_and_opens_again(make, count, most):
    for raw, result in answers(predict, make, count, most):
        is_lone_collective = getattr(result.job.kernel, "gpus", None) == 1  # nothing moves
        assert faults(result) == [("time_s", 0)] * is_lone_collective, raw
        assert not re.search(r"\b(nan|inf)\b", " ".join([text_of(result), *result.warnings])), raw
        assert figures(predict(result.to_dict())) == figures(result), raw


def figures(result):
    return {key: each for key, each in result.to_dict().items() if key not in ("assumed", "warnings", "would_fit")}


def open_job(rng, most):
    raw = training_job(rng, most)
    return with_fields(raw | {"plan": {}}, {"system.gpus": rng.choice([1, 6, 8]), "train.global_batch": 24})


@pytest.mark.slow
def test_a_search_lists_sound_plans_that_fit_in_order():
    for raw, found in answers(search, open_job, 6, 512):
        assert all(not faults(each) and each.fits for each in (*found.plans, *(found.fixes or ()))), raw
        assert found.plans or found.closest, raw
        times_s = [ranked_s(each) for each in found.plans]
        assert times_s == sorted(times_s), raw
