"""Every row of a default training search exports to its own tool, and reads back as the same forecast."""

import random

import pytest
from msgspec import to_builtins

from flopcast import InputError, export_launch, import_launch, predict, search
from flopcast.interop.launch.exporting import best_for

# Each model with the GPU counts that people train it on.
DENSE = {"llama-3.1-8b": (8, 16, 24, 64), "llama-3.1-70b": (32, 64, 128), "llama-3.2-1b": (1, 4, 8)}
QWEN2 = {"qwen2.5-7b": (8, 32), "mistral-7b": (8, 32)}
QWEN3 = {"qwen3-0.6b": (2, 8), "qwen3-32b": (16, 64)}
EXPERTS = {"qwen3-30b-a3b": (16, 32), "gpt-oss-20b": (8, 16), "deepseek-v2-lite": (8, 16)}
OTHERS = {"mixtral-8x7b": (16, 32), "glm-4.5-air": (64,), "nemotron-4-15b": (16,), "phi-3-mini": (8,)}
HYBRIDS = {"nemotron-h-56b": (32, 64), "qwen3-next-80b-a3b": (32, 64)}
NO_MEGATRON = {"gemma-2-9b": (8, 16), "gemma-3-27b": (16, 32), "llama-4-scout": (64,)}
MODELS = {
    "megatron": DENSE | QWEN2 | QWEN3 | EXPERTS | OTHERS | HYBRIDS,
    "torchtitan": DENSE | QWEN3 | EXPERTS,
    "deepspeed": DENSE | QWEN2 | QWEN3 | EXPERTS | NO_MEGATRON,
    "nanotron": DENSE | QWEN2,
    "transformers": QWEN2 | QWEN3 | {"gemma-2-9b": (8, 16)},
    None: DENSE | NO_MEGATRON,
}
PRECISIONS = {"h100-sxm": "fp8-tensorwise", "h200": "fp8-tensorwise", "b200": "mxfp8", "gb200": "mxfp8"}
GPUS = (*PRECISIONS, "a100", "mi300x")


def realistic_job(rng, software):
    model, counts = rng.choice(list(MODELS[software].items()))
    gpu, gpus, seq_len = rng.choice(GPUS), rng.choice(counts), rng.choice((2048, 4096, 8192, 32768))
    train = {"seq_len": seq_len, "global_batch": max(1, gpus * rng.choice((8192, 16384, 65536)) // seq_len)}
    if software == "megatron" and gpu in PRECISIONS and rng.random() < 0.4:
        train["precision"] = PRECISIONS[gpu]
    if software in (None, "deepspeed", "transformers") and rng.random() < 0.3:
        train["lora_rank"] = 16
    return {"model": model, "system": {"gpu": gpu, "gpus": gpus}, "software": software, "train": train}


def read_back(exported, job):
    """With only the facts added that the tool's file has no place for."""
    fields = {"system.gpu": job["system"]["gpu"]}
    if job["software"] == "deepspeed":
        fields |= {"model": job["model"], "system.gpus": job["system"]["gpus"]}
        fields |= {f"train.{name}": job["train"].get(name) for name in ("seq_len", "lora_rank")}
        fields["plan.recompute"] = job["plan"]["recompute"]
    if job["software"] == "transformers":
        fields["model"] = job["model"]
    return predict(import_launch(exported.text, fields, name=exported.file_name).complete())


def assert_rows_export(job):
    """Returns the number of rows."""
    found = search(job)
    if any("cannot run this" in each for each in found.warnings):
        assert job["software"] or any(each.startswith("model: ") for each in found.warnings)
        with pytest.raises(InputError, match="cannot run this"):
            best_for(job, job["software"] or "megatron")
        return 0
    for row in found.plans:
        written = to_builtins(row.job)
        exported = export_launch(written, written["software"])
        again = read_back(exported, written)
        assert not any("As written" in each for each in exported.warnings), (written, exported.warnings)
        assert again.step_time_s == pytest.approx(row.step_time_s, rel=1e-9), written
        assert again.peak_reserved_gib == pytest.approx(row.peak_reserved_gib, rel=1e-9), written
    return len(found.plans)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("software", "jobs"),
    [("megatron", 10), ("torchtitan", 8), ("deepspeed", 8), ("nanotron", 6), ("transformers", 4), (None, 4)],
)
def test_each_row_exports_and_reads_back(software, jobs):
    rng = random.Random(f"rows of {software}")
    rows = sum(assert_rows_export(realistic_job(rng, software)) for _ in range(jobs))
    assert rows >= 3 * jobs
