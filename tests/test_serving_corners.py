"""Loads and searches at their edges."""

import pytest

from flopcast import InputError, predict, search


def small(plan=None, **serve):
    lengths = {} if "trace" in serve else {"input_len": 1000, "output_len": 100}
    return {"model": "llama-3.1-8b", "system": {"gpu": "h100"}, "serve": lengths | serve, "plan": plan or {}}


def test_many_replicas_serve_no_more_than_arrives():
    result = predict(small({"dp": 64}, rate=10, requests=100))
    assert 8 < result.requests_per_s <= 10.2


def test_cut_requests_still_count_as_requests():
    assert predict(small(rate=20, length_spread=1, max_model_len=1100)).requests_per_s == pytest.approx(20)


def test_a_burst_gets_the_replicas_that_its_limit_needs():
    load = {"concurrency": "max", "requests": 500, "max_ttft_s": 1}
    best = search(small(**load), top=1).plans[0]
    assert predict(small({"dp": 9}, **load)).ttft_s <= 1
    assert best.ttft_s <= 1
    assert best.gpus <= 9


def test_an_overloaded_prefill_pool_holds_back_the_decodes():
    twice, thrice = (predict(small({"prefill": {"tp": 1}}, rate=rate)) for rate in (90, 135))
    assert twice.overloaded
    assert twice.tpot_s == pytest.approx(thrice.tpot_s)


def test_a_huge_closed_loop_waits_but_fits():
    assert predict(small(concurrency=32768, requests=32768, input_len=16, output_len=2)).fits


def test_an_unmet_limit_is_below_the_best_value():
    job = small(rate=50, max_tpot_s="12ms") | {"system": {"gpu": "h100", "gpus": 2}}
    unmet = search(job).unmet
    assert unmet.best > unmet.limit


def test_seconds_since_1970_are_not_milliseconds(tmp_path):
    rows = "".join(f"{1_700_000_000 + second},1000,100\n" for second in range(20))
    (trace := tmp_path / "trace.csv").write_text(f"timestamp,input_length,output_length\n{rows}")
    assert predict(small(trace=str(trace))).requests_per_s == pytest.approx(1, rel=0.1)
    trace.write_text("timestamp,input_length,output_length\n0,10,10\n2025-01-01 00:00:00,10,10\n")
    with pytest.raises(InputError, match="line 3"):
        predict(small(trace=str(trace)))
