"""Every row of a default serving search exports to its engine, and reads back as the same forecast."""

import random

import pytest
from serving_jobs import serving

from flopcast import export_launch, import_launch, predict, search

# With GPUs on which people serve them, and the formats in which they do.
MODELS = [
    ("llama-3.1-8b", "l40s a100 h100 mi300x", "bf16 fp8 awq gptq"),
    ("llama-3.1-70b", "h100 h200 b200 mi300x", "bf16 fp8 int4"),
    ("qwen2.5-72b", "a100 h100", "bf16 awq"),
    ("qwen3-32b", "a100 h100 b200", "bf16 fp8"),
    ("gemma-3-27b", "l40s h100", "bf16 fp8"),
    ("mixtral-8x7b", "a100 h100", "bf16 fp8"),
    ("qwen3-30b-a3b", "a100 h100 b200", "bf16 fp8"),
    ("qwen3-next-80b-a3b", "h100 b200", "bf16 fp8"),
    ("gpt-oss-120b", "h100 b200", "mxfp4"),
    ("deepseek-r1", "h200 b200 mi355x", "fp8 nvfp4"),
]
WORKLOAD = ("input_len", "output_len", "length_spread", "rate", "concurrency", "requests", "draft_acceptance")
FIGURES = ("fits", "gpus", "weights_gib", "kv_cache_tokens", "most_requests", "ttft_s", "tpot_s", "output_tokens_per_s")
REGRETS = ("cannot launch", "As written", "Not modelled", "cannot carry", "is tight")


def random_job(rng, engine):
    model, gpus, formats = rng.choice(MODELS)
    serve = {"input_len": rng.choice([200, 1000, 6000]), "output_len": rng.choice([30, 200]), "requests": 60}
    serve |= {"weights": rng.choice(formats.split()), "kv_cache": rng.choice([None, None, "fp8"])}
    serve |= rng.choice([{"rate": 2}, {"rate": 20, "max_ttft_s": 2}, {"rate": 5, "max_tpot_s": 0.03}])
    serve |= rng.choice([{}, {}, {"length_spread": 0.5}, {"draft_tokens": 2, "draft_acceptance": 0.7}])
    return {"model": model, "system": {"gpu": rng.choice(gpus.split())}, "software": engine, "serve": serve}


def assert_reads_back(row, job):
    """Import gets the machine and the workload, and the model only where the command leaves it open."""
    exported = export_launch(row.job, row.job.software)
    fields = {f"serve.{name}": job["serve"][name] for name in WORKLOAD if name in job["serve"]}
    fields |= {"system.gpu": job["system"]["gpu"], "system.gpus": row.gpus}
    fields |= {"model": job["model"]} if "${MODEL" in exported.text else {}
    imported = import_launch(exported.text, fields, name=exported.file_name)
    again = predict(imported.complete())
    assert [getattr(again, name) for name in FIGURES] == [getattr(row, name) for name in FIGURES], exported.text
    assert again.job.serve.max_model_len == row.job.serve.max_model_len
    warnings = " ".join([*row.warnings, *exported.warnings, *imported.warnings])
    assert not any(words in warnings for words in REGRETS), exported.text


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_each_row_of_a_random_search_exports_and_reads_back(engine, seed):
    job = random_job(random.Random(f"{engine} {seed}"), engine)
    rows = search(job).plans
    assert rows, job
    for row in rows:
        assert_reads_back(row, job)


def test_the_readmes_fleet_exports_and_reads_back():
    serve = {"input_len": 2048, "output_len": 256, "rate": 50, "max_ttft_s": 1, "max_tpot_s": 0.03}
    job = {"model": "llama-3.1-70b", "system": {"gpu": "h200"}, "serve": serve}
    rows = search(job).plans
    assert rows
    for row in rows:
        assert_reads_back(row, job)


def test_an_export_says_when_its_deployment_cannot_carry_the_load():
    def warnings(**serve):
        return " ".join(export_launch(serving(**serve), "vllm").warnings)

    assert "It serves at most" in warnings(rate=500)
    assert "It misses serve.max_tpot_s" in warnings(rate=1, max_tpot_s=0.001)
    assert "is tight" in warnings(rate=0.95 * predict(serving(rate=1)).max_requests_per_s)
    assert not warnings(rate=1, max_tpot_s=0.05)


def test_an_export_says_when_its_context_barely_fits():
    longest = predict(serving(gpu="rtx-4090")).longest_context
    tight, usual = (export_launch(serving(gpu="rtx-4090", max_model_len=each), "vllm") for each in (longest, None))
    assert "Memory is tight" in " ".join(tight.warnings)
    assert "Memory is tight" not in " ".join(usual.warnings)


def test_vllms_default_fraction_does_not_reach_sglangs_command():
    text = export_launch(predict(serving()).job, "sglang").text
    assert float(text.split("--mem-fraction-static")[1].split()[0]) < 0.9
