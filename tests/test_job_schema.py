"""The JSON Schema gives the verdicts that flopcast's own checks give."""

import json
from pathlib import Path

import pytest
from helpers import job, kernel_job, read_documents
from serving_jobs import serving

from flopcast import InputError, job_schema, predict
from flopcast.job.validate import checked_job
from flopcast.studies.sweeps.preparation import Settings

jsonschema = pytest.importorskip("jsonschema")
ROOT = Path(__file__).resolve().parents[1]
SCHEMA = job_schema()
is_valid = jsonschema.Draft7Validator(SCHEMA).is_valid
GEMM = {"m": "4k", "k": 4096, "n": "4,096"}


def test_the_published_schema_is_current():
    jsonschema.Draft7Validator.check_schema(SCHEMA)
    published = json.loads((ROOT / "docs/job.schema.json").read_text())
    assert published == SCHEMA, "run: flopcast schema -o docs/job.schema.json"


def undescribed(schema, field):
    for option in (schema, schema.get("items", {}), *(each["then"] for each in schema.get("allOf", ()))):
        for key, inner in option.get("properties", {}).items():
            if not inner.get("description"):
                yield f"{field}.{key}"
            if field not in (".software", ".calibration"):  # their own pages explain what lies deeper
                yield from undescribed(inner, f"{field}.{key}")


def test_every_field_is_described():
    assert list(undescribed(SCHEMA, "")) == [], "add them to src/flopcast/job/descriptions.toml"


def test_the_sweep_section_has_the_keys_that_a_sweep_reads():
    assert [*SCHEMA["properties"]["sweep"]["properties"]] == [*Settings.__struct_fields__]


def test_the_examples_are_valid():
    paths = [*ROOT.glob("examples/*.yaml"), *ROOT.glob("examples/studies/*.yaml")]
    jobs = [each for path in paths for each in read_documents(str(path))]
    assert len(jobs) > 20
    assert [place for place, content in jobs if not is_valid(content)] == []


@pytest.mark.parametrize(
    "raw",
    [
        job(train={"seq_len": "8k", "tokens": "15T", "global_batch": "1,024"}),
        job(train={"seq_len": 8.192e3, "global_batch": None, "batch_tokens": "4M", "attention": "Flash"}),
        job(tp="2", sequence_parallel="on", dp_overlap=1, schedule="1F1B", pp=2, stage_layers="16,16"),
        job(**{"TP": 2, "sequence-parallel": True}),
        job() | {"$schema": "job.schema.json", "format_version": 1, "plan": None},
        job() | {"train": {"Seq_Len": 1024, "global_batch": 8}},
        job(gpu={"base": "h100", "memory_gb": "96 GB", "bf16_flops": "1e15"}, system={"usd_per_gpu_hour": "$2.50"}),
        job(gpu={"base": str(ROOT / "examples/chips/h100.yaml"), "power": "650 W"}),
        job({"base": "gpt2", "n_layer": 4}, software={"base": "megatron", "overlap": {"dp": 0.5}}),
        job() | {"calibration": {"flopcast_calibration": 1, "constants": {"stacks.megatron.overlap.dp": 0.3}}},
        serving(concurrency="max", requests=20, max_tpot_s="30ms", gpu_memory_utilization="90%"),
        kernel_job("GEMM", passes="forward+backward", **GEMM),
        kernel_job("all-reduce", bytes="1GiB", gpus=8),
    ],
)
def test_what_users_write_is_valid_and_so_is_its_resolved_form(raw):
    assert is_valid(raw) and is_valid([raw, raw])
    assert is_valid(predict(raw).to_dict()["job"])


@pytest.mark.parametrize(
    "raw",
    [
        job(tpp=2),
        job(tp=0),
        job(tp=1.5),
        job(tp="two"),
        job(tp="-2"),
        job(zero=4),
        job(schedule="fastest"),
        job(sequence_parallel="maybe"),
        job(train={"seq_len": "8kb"}),
        job(train={"seq_len": None}),
        job(system={"tiers": [{"gpus": 8}]}),
        job() | {"format_version": 2},
        job() | {"system": {}},
        {"model": "gpt2", "system": {"gpu": "h100"}},
        kernel_job("gemm", m=1, k=1),
        kernel_job("gemm", heads=8, **GEMM),
        kernel_job("fft", **GEMM),
        kernel_job("gemm") | {"kernel": GEMM},
    ],
)
def test_what_flopcast_refuses_is_not_valid(raw):
    assert not is_valid(raw) and not is_valid([raw])
    with pytest.raises(InputError):
        checked_job(raw)
