"""What a type checker knows of the public functions. mypy checks this file, and nothing runs it."""

from typing import assert_type

import flopcast


def results(training: flopcast.TrainingJob, serving: flopcast.ServingJob, rl: flopcast.RlJob) -> None:
    assert_type(flopcast.predict(training | {"plan": {"tp": 2}}), flopcast.Prediction)
    assert_type(flopcast.search(training, top=1), flopcast.SearchResult)
    assert_type(flopcast.predict(serving), flopcast.ServingPrediction)
    assert_type(flopcast.search(serving), flopcast.FleetResult)
    assert_type(flopcast.search(rl), flopcast.RlSearchResult)
    assert_type(flopcast.predict(rl, fields={"rl.response_len": "4k"}), flopcast.RlPrediction)
    assert_type(flopcast.predict({"model": "gpt2", "system": {}, "train": {}}), flopcast.Prediction)
    assert_type(flopcast.predict({"model": "gpt2", "system": {}, "train": {}, "rl": {}}), flopcast.RlPrediction)
    assert_type(flopcast.predict({"system": {}, "kernel": {}}), flopcast.KernelPrediction)
    assert_type(flopcast.predict(training).job | {"plan.tp": 2}, flopcast.Job)
