"""Traces of requests, and the results of `vllm bench serve`."""

import json

import pytest
from serving_jobs import serving

import flopcast
from flopcast import InputError, predict
from flopcast.calibration.vllm_bench import vllm_bench_run
from flopcast.workloads.serving.request_traces import read_trace

HEADER = "arrival_s,input_len,output_len\n"
FORMS = {
    "plain": HEADER + "0,1200,30\n0.5,80,7\n",
    "unsorted": HEADER + "10.5,80,7\n10,1200,30\n",
    "spreadsheet": "\ufeffMonday\r\n\r\nInput len;Output len;Arrival (s)\r\n1.200;30;0\r\n;;\r\n80;7;0,5\r\n",
    "milliseconds": "arrival_ms\tprompt_tokens\tcompletion_tokens\n0\t1200\t30\n500\t80\t7",
    "azure": "TIMESTAMP,ContextTokens,GeneratedTokens\n"
    "2023-11-16 18:15:46.6805900,1200,30\n2023-11-16 18:15:47.1805900,80,7\n",
    "day first": "time;input_len;output_len\n14.03.2025 23:59:59.5;1200;30\n15.03.2025 00:00:00;80;7\n",
    "either first": "time,input_len,output_len\n3/1/2025 14:05:09,1200,30\n3/1/2025 14:05:09.5,80,7\n",
    "units": HEADER + "(s),tokens,\n0 s,1200,30\n0.5s,80,7\n",
    "fenced": '```json\n{"time": 0, "input_len": 1200, "output_len": 30}\n'
    '{"time": 0.5, "input_len": 80, "output_len": 7}\n```\n',
    "mooncake": '{"timestamp": 0, "input_length": 1200, "output_length": 30, "hash_ids": [1]}\n'
    '{"timestamp": 500, "input_length": 80, "output_length": 7, "hash_ids": []}\n',
    "list": '[{"time": 0, "input_len": 1200, "output_len": 30},\n {"time": 0.5, "input_len": 80, "output_len": 7}]',
}
BENCH = {
    "backend": "openai",
    "model_id": "meta-llama/Llama-3.1-8B",
    "num_prompts": 160,
    "request_rate": "inf",
    "burstiness": 1.0,
    "max_concurrency": 16,
    "duration": 20.0,
    "completed": 160,
    "total_input_tokens": 160 * 1024,
    "total_output_tokens": 160 * 128,
    "mean_ttft_ms": 350.0,
    "mean_tpot_ms": 13.0,
}


def written(tmp_path, text):
    (path := tmp_path / "trace").write_bytes(text.encode())
    return str(path)


@pytest.mark.parametrize("form", FORMS)
def test_a_trace_reads_the_same_in_every_form(tmp_path, form):
    trace = read_trace(written(tmp_path, FORMS[form]))
    assert trace.arrivals_s.tolist() == pytest.approx([0, 0.5], abs=1e-5)
    assert (trace.prompts.tolist(), trace.outputs.tolist()) == ([1200, 80], [30, 7])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (HEADER + "0,10,5\n\n1,ten,5\n", "line 4: input_len: 'ten' is not a number"),
        (HEADER + "0,10,-1\n", "line 2: output_len: '-1' is not a whole number from 0"),
        (HEADER + "0,10\n", "line 2: output_len: is empty"),
        (HEADER + "01/02/2025 10:00,10,5\n", "line 2: arrival_s: .* is not a time"),
        (HEADER + "01/02/2025 10:00:00,10,5\n02/02/2025 10:00:00,10,5\n", "the day or the month first"),
        ("time,input_len,output_len\n45730.58691,10,5\n45730.58692,10,5\n", "a spreadsheet's count of days"),
        (HEADER + "2025-03-01 10:00,10,5\n3,10,5\n", "line 3: .*dates and plain numbers are mixed"),
        (HEADER + "-1,10,5\n", "line 2: arrival_s: '-1' is negative"),
        (HEADER + "5 ms,10,5\n", "line 2: arrival_s: '5 ms' is not a number"),
        (HEADER + "nan,10,5\n", "line 2: arrival_s"),
        (HEADER + "0,10,5\n#VALUE!,10,5\n", "line 3: arrival_s"),
        (HEADER, "no rows"),
        ("", "needs the columns"),
        ("when,size\n0,10\n", "needs the columns arrival_s, input_len, output_len"),
        ('{"time": 0, "input_len": 5, "output_len": 5}\n{"time": 1, "input_len": 5}\n', "line 2: output_len"),
        ('{"time": 0, "input_len": 5, "output_len": 5}\n{"time": 1,\n', "line 2: not valid JSON"),
    ],
)
def test_a_bad_row_is_named_by_its_line(tmp_path, text, message):
    with pytest.raises(InputError, match=f"serve.trace: .*{message}"):
        predict(serving(trace=written(tmp_path, text)))


def test_requests_far_apart_are_each_served_alone(tmp_path):
    result = predict(serving(plan={"dp": 2}, trace=written(tmp_path, HEADER + "0,1024,128\n50,1024,128\n100,1024,128")))
    alone = predict(serving(concurrency=1))
    assert (result.ttft_s, result.tpot_s) == pytest.approx((alone.ttft_s, alone.tpot_s), rel=1e-3)
    assert result.output_tokens_per_s == pytest.approx(3 * 128 / (100 + alone.latency_s), rel=1e-3)


def test_a_benchmark_becomes_a_run():
    run = vllm_bench_run(BENCH)
    assert run["job"]["serve"] == {"input_len": 1024, "output_len": 128, "concurrency": 16, "requests": 160}
    assert run["measured"] == {"ttft_s": 0.35, "tpot_s": 0.013, "output_tokens_per_s": 1024}
    paced = vllm_bench_run(BENCH | {"request_rate": 8.0, "max_concurrency": 500, "output_lens": [100, 156]})
    assert (paced["job"]["serve"]["rate"], paced["job"]["serve"]["length_spread"]) == (8, 0.38)
    assert "output_tokens_per_s" not in paced["measured"]
    with pytest.raises(InputError, match="only 150 of 160"):
        vllm_bench_run(BENCH | {"completed": 150})


@pytest.mark.slow
def test_calibrating_on_benchmarks_carries_over_to_another_load(tmp_path):
    """The server that is measured has a slower host than the profile."""
    pytest.importorskip("scipy")
    truth = {"flopcast_calibration": 1, "constants": {"engines.vllm.costs.step_s": 0.002}}

    def really(clients):
        return predict(serving(concurrency=clients, requests=160) | {"calibration": truth})

    files = []
    for clients in (1, 4, 16, 32):
        real = really(clients)
        times = {"mean_ttft_ms": 1e3 * real.ttft_s, "mean_tpot_ms": 1e3 * real.tpot_s}
        files.append(tmp_path / f"c{clients}.json")
        files[-1].write_text(
            json.dumps(BENCH | times | {"max_concurrency": clients, "duration": 160 / real.requests_per_s})
        )
    fitted = flopcast.calibrate(files, {"system.gpu": "h100", "model": "llama-3.1-8b"}).calibration
    before, after = (predict(serving(concurrency=8, requests=160) | each) for each in ({}, {"calibration": fitted}))
    assert before.tpot_s < 0.9 * really(8).tpot_s
    assert after.tpot_s == pytest.approx(really(8).tpot_s, rel=0.03)
    assert after.tpot_range_s[1] / after.tpot_s < before.tpot_range_s[1] / before.tpot_s
