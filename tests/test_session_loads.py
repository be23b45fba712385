"""Sessions with pauses, in their steady state."""

import numpy as np
import pytest
from serving_jobs import serving

from flopcast import predict
from flopcast.workloads.serving.forecast import ServingEvaluation

CHATS = {"input_len": 2048, "output_len": 200, "turns": 5, "think_time_s": 60, "rate": 4}


@pytest.fixture(scope="module")
def results():
    return [predict(serving(seed=seed, **CHATS)) for seed in range(4)]


@pytest.mark.slow
def test_the_requests_that_count_arrive_at_the_jobs_rate(results):
    runs = [ServingEvaluation(each).outcome.decodes[0] for each in results]
    rates = [each.counted.sum() / np.ptp(each.run.sent_s[each.counted]) for each in runs]
    assert np.mean(rates) == pytest.approx(CHATS["rate"], rel=0.025)


def test_a_gpu_has_one_second_in_each_second_and_keeps_to_its_power_limit(results):
    for each in results:
        assert sum(each.phase_gpu_s_per_token.values()) * each.tokens_per_s_per_gpu == pytest.approx(1)
        assert each.energy_j_per_token * each.tokens_per_s_per_gpu <= 700  # watts, of an H100


def test_a_cache_that_is_too_small_for_the_sessions_is_named(results):
    roomy = predict(serving(kv_offload_gb=1000, **CHATS))
    assert any("evict prefixes" in warning for warning in results[0].warnings)
    assert roomy.prefix_hit_rate > 0.6 and not any("evict prefixes" in warning for warning in roomy.warnings)
