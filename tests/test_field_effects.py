"""Each field that a job accepts changes its result, is refused, or is said to have no effect."""

import random
import re

import pytest
from field_probes import fields_of, operation_jobs, serving_jobs, training_jobs
from helpers import job, llama
from msgspec import structs
from serving_jobs import serving

from flopcast import InputError, import_launch, predict, search
from flopcast.job.edit import with_fields
from flopcast.job.kernels import KERNEL_RECORDS
from flopcast.results.effects import DOUBTFUL, IDLE
from flopcast.software.engine import engine_names
from flopcast.software.stacks import stack_names

KINDS = [
    *((training_jobs, each) for each in stack_names()),
    *((serving_jobs, each) for each in engine_names()),
    *((operation_jobs, each) for each in KERNEL_RECORDS),
]


def figures(result):
    """A range also says how unusual a job is, and so does not count."""
    about_the_job = ("job", "assumed", "warnings", "gpu_name")
    return {key: each for key, each in result.to_dict().items() if key not in about_the_job and "range" not in key}


def idle_fields(result):
    said = (re.match(r"(.*) ha(?:s|ve) no effect", each) for each in result.warnings)
    return {field for each in said if each for field in re.split(r", | and ", each[1].replace("The ", ""))}


def value_of(result, field):
    value = result.to_dict()["job"]
    for key in field.split("."):
        value = value.get(key) if isinstance(value, dict) else None
    return value


def fault_of(forecast, raw, before, field, probes):
    """None if some value of the field acts, or else if each is refused or is said to be idle."""
    silent = []
    for value in (each for each in probes if each != value_of(before, field)):
        try:
            after = forecast(with_fields(raw, {field: value}))
        except InputError:
            continue
        is_changed = figures(after) != figures(before)
        if field.replace("system.nodes", "system.gpus") in idle_fields(after):  # a checked job counts nodes in GPUs
            return f"{field}={value} is called idle, but acts" if is_changed and forecast is predict else None
        mention = rf"\b({field.rpartition('.')[2]}|{re.escape(str(value))})\b"
        if is_changed or any(
            re.search(mention, each) for each in {*after.warnings} - {*before.warnings} if "read as" not in each
        ):
            return None
        if after.job != before.job and value not in (False, getattr(after, "algorithm", None)):  # no mere default
            silent.append(value)
    return f"{field}={silent} changes nothing, in silence" if silent else None


def faults_of(jobs, share=slice(None), forecast=predict):
    """Of jobs that differ in size alone. A limit that one of them does not reach need only act in another."""
    results = [(forecast, raw, forecast(raw)) for raw in jobs]
    found = []
    for field, probes in list(fields_of(jobs[0]))[share]:
        first, *others = results
        if (fault := fault_of(*first, field, probes)) and (
            "but acts" in fault or all(fault_of(*each, field, probes) for each in others)
        ):
            found.append(fault)
    return found


@pytest.mark.slow
@pytest.mark.parametrize(("draw", "name"), KINDS, ids=[name for _, name in KINDS])
def test_each_field_acts_or_says_that_it_does_not(draw, name):
    jobs = list(draw(random.Random(name), name))
    # Serving is slower to forecast, so the engines take turns at the fields.
    share = slice(engine_names().index(name) % 3, None, 3) if draw is serving_jobs else slice(None)
    assert faults_of(jobs, share) == [], jobs


def winner(raw):
    """A field that is idle on it may still have made it the winner."""
    found = search(raw, top=1)
    best = found.closest or found.plans[0]
    return structs.replace(best, warnings=best.warnings + found.warnings)


@pytest.mark.slow
def test_each_field_acts_in_a_search_or_says_that_it_does_not():
    raw = job(llama(layers=2), system={"gpus": 2}, train={"global_batch": 2, "tokens": "10B"}, pp=1, cp=1)
    assert faults_of([raw], forecast=winner) == []


@pytest.mark.parametrize(("draw", "name"), KINDS, ids=[name for _, name in KINDS])
def test_the_defaults_in_a_resolved_job_are_not_reported(draw, name):
    for seed in range(4):
        first = predict(next(draw(random.Random(f"{name} {seed}"), name)))
        assert idle_fields(predict(first.job)) <= idle_fields(first), first.job


@pytest.mark.parametrize("gpus", [1, 4, 16])
@pytest.mark.parametrize("stack", stack_names())
def test_a_searchs_own_choices_are_not_reported(stack, gpus):
    for row in search(job(llama(), software=stack, system={"gpus": gpus}), top=3).plans:
        assert (idle_fields(row), idle_fields(predict(row.job))) == (set(), set()), row.job.plan


def test_a_search_reports_idle_fields_on_its_plans():
    training = job(llama(), system={"gpus": 2, "scale_out": "efa"}, train={"capacity_factor": 2}) | {"research": True}
    assert idle_fields(search(training, top=1).plans[0]) == {"system.scale_out", "train.capacity_factor"}
    fleet = serving(llama(), {"tp": 1, "pp": 1}, rate=2, max_tpot_s=1, spare_capacity=0.3, expert_skew=2, output_len=8)
    assert idle_fields(search(fleet | {"research": True}, top=1).plans[0]) == {"research", "serve.expert_skew"}


def test_fields_with_one_cause_share_a_sentence():
    [warning] = predict(job(llama(), system={"scale_out": "efa", "oversubscription": 2}, dp=2)).warnings
    assert (
        warning
        == "system.scale_out and system.oversubscription have no effect: no communication leaves the NVLink domain."
    )


def test_a_datasheet_may_hold_more_than_a_job_uses():
    figures = {"base": "b200", "fp4_flops": 1e16}
    assert idle_fields(predict(job(llama(), figures))) == {"system.gpu.fp4_flops"}
    assert not idle_fields(predict(job(llama(), figures | {"name": "ours"})))


def test_imported_files_report_nothing(shared):
    given = {"system.gpu": "h100", "system.gpus": 128, "model.vocab_size": 128_000}
    for name in ("megatron_llama3_8b_fp8.txt", "nemo_llama3_1_70b.yaml", "nanotron_smollm2_1.7b.yaml"):
        text = (shared / "samples/launch" / name).read_text()
        fields = given | ({"system.gpus": None} if name.startswith("nanotron") else {})
        assert not idle_fields(predict(import_launch(text, fields, name=name).complete())), name


def test_every_row_of_the_table_names_fields_that_exist():
    kinds = [next(draw(random.Random(0), name)) for draw, name in KINDS]
    known = {field for raw in (*kinds, serving(plan={"prefill": {}})) for field, _ in fields_of(raw)}
    assert {*DOUBTFUL, *(field for row in IDLE for field in row.fields)} <= known


@pytest.mark.parametrize(
    ("system", "advice"),
    [
        ({"gpu": {"base": "h100", "memory_gb_s": 3.35}}, "write 3.35 TB/s"),
        ({"gpu": {"name": "ours", "bf16_flops": 1e15, "memory_gb": 81_920, "memory_gb_s": 3350}}, "divide that by"),
        ({"gpu": {"base": "h100", "power_w": 0.7}}, "write 0.7 kW"),
        ({"usd_per_gpu_hour": 98.32}, "a node's price"),
    ],
)
def test_a_figure_in_the_wrong_unit_is_pointed_out(system, advice):
    assert any(advice in each for each in predict(job(llama(), system=system)).warnings)
