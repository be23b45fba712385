"""What an inference engineer types: their own command in a file, their engine's flags, and limits without units."""

import json

import pytest
from click.testing import CliRunner
from serving_jobs import serving

from flopcast import export_launch, import_launch, predict, search
from flopcast.cli.commands import flopcast
from flopcast.report.fleet import fleet_text
from flopcast.report.fleet_page import fleet_page
from flopcast.report.text import brief

LOAD = "--gpu h100 --input-len 1k --output-len 128 --concurrency 8"


def command(text):
    return CliRunner().invoke(flopcast, text.split(), catch_exceptions=False)


@pytest.fixture
def script(tmp_path):
    (path := tmp_path / "serve.sh").write_text("vllm serve meta-llama/Llama-3.1-8B\n")
    return path


def test_a_file_takes_the_flags_of_serve(script):
    ran = json.loads(command(f"run {script} {LOAD} --format json").stdout)
    assert ran["tpot_s"] == predict(serving(concurrency=8)).tpot_s
    assert "--input-len N" in command(f"run {script} --gpu h100").stderr


def test_a_command_is_not_changed_for_a_trifle(script):
    found = json.loads(command(f"serve {script} {LOAD} --format json").stdout)
    assert found["present"]["job"]["serve"]["concurrency"] == 8
    assert not found["changes"] or found["speedup"] >= 1.02


@pytest.mark.parametrize(
    ("words", "way_out"),
    [
        ("serve qwen3-8b --tensor-parallel-size 2", "write --tp instead"),
        ("serve qwen3-8b --batch-size 2", "write --concurrency instead"),
        ("train qwen3-8b --batch_size=2", "write --global-batch instead"),
        ("serve qwen3-8b --tpo 30ms", "nearest: --tpot"),
        ("serve qwen3-8b --tpot 50", "write 50ms"),
        ("serve qwen3-8b --gpu l4", "--input-len 2k --output-len 256"),
        ("serve qwen3-8b " + LOAD + " --tp 1 --requests 2000001", "more than 2,000,000 for each replica"),
        ("train qwen3-8b --rate 3", "`flopcast serve`"),
        ("vllm serve Qwen/Qwen3-8B", "in a file"),
        ("serve {script} --weights bf16,fp8", "`flopcast serve MODEL`"),
    ],
)
def test_a_slip_gets_one_line_with_a_way_out(script, words, way_out):
    done = command(words.format(script=script))
    assert (done.exit_code, done.stderr.count("\n")) == (2, 1) and way_out in done.stderr


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_an_exported_command_leaves_the_headroom_free(engine):
    job = serving(software=engine, system={"headroom_gib": 10})
    workload = {"system.gpu": "h100", "serve.input_len": 1024, "serve.output_len": 128}
    launched = predict(import_launch(export_launch(job, engine).text, workload).complete())
    assert launched.kv_cache_gib == pytest.approx(predict(job).kv_cache_gib, abs=0.1)
    assert launched.kv_cache_gib < predict(serving(software=engine)).kv_cache_gib - 8


def test_a_search_gives_separate_pools_first_where_they_save_much():
    """SGLang's decodes wait for every prompt, so under a tight TPOT one pool must stay nearly idle."""
    job = serving(software="sglang", input_len=4096, output_len=64, rate=60, max_tpot_s=0.007)
    jobs = (job | {"serve": job["serve"] | {"disaggregated": each}} for each in (None, True, False))
    unsaid, two, one = (search(each, top=1) for each in jobs)
    assert unsaid.pools.job == two.plans[0].job and unsaid.pools.gpus < 0.7 * unsaid.plans[0].gpus
    assert f"pools need only {two.plans[0].gpus} GPUs" in fleet_text(unsaid).partition("Winner")[0]
    assert f"pools need only {two.plans[0].gpus} GPUs" in fleet_page(unsaid).verdict
    assert f"One pool would take {one.plans[0].gpus} GPUs, so separate pools save" in two.warnings[0]
    assert one.plans[0].job == unsaid.plans[0].job and not (one.pools or one.warnings)
    light = search(serving(rate=1), top=1)
    assert not (light.pools or light.warnings)


def test_each_format_has_a_row_before_any_runner_up():
    found = search(serving(plan={"pp": 1}, weights="bf16", other_weights=["fp8"], concurrency=2), top=2)
    assert [each.job.serve.weights for each in found.plans] == ["fp8", "bf16"]


def test_a_frontier_fits_a_screen_and_keeps_its_ends():
    found = search(serving("llama-3.2-1b", {"pp": 1}, input_len=256, output_len=16, max_batch_size=256), top=1)
    text = brief(fleet_text(found))
    assert len(text.splitlines()) <= 26 and "any load" in text
    assert all(f" {each.concurrency:,}  " in text for each in (found.frontier[0], found.frontier[-1]))


def test_a_checkpoint_that_runs_weight_only_is_no_cause_for_a_warning():
    published, chosen = predict(serving("gpt-oss-20b")), predict(serving(weights="nvfp4"))
    assert "weight-only" in str(published.assumed) and "weight-only" not in str(published.warnings)
    assert "weight-only" in str(chosen.warnings)
