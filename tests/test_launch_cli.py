"""The commands on launch configurations, and the settings that a search says to change."""

import json
import re
from pathlib import Path

import pytest
from click.testing import CliRunner
from test_launch_import import ACCELERATE, LOAD, MEGATRON, NANOTRON, NEMO, TORCHTITAN

from flopcast import export_launch, import_launch, improve_launch, predict
from flopcast.cli.commands import flopcast
from flopcast.interop.launch.importing import Configuration
from flopcast.interop.launch.improving import improve

EXAMPLES = Path(__file__).parents[1] / "examples/launch"
SCRIPT = str(EXAMPLES / "megatron.sh")


def command(*words, stdin=None):
    return CliRunner().invoke(flopcast, [str(each) for each in words], input=stdin, catch_exceptions=False)


def test_run_on_the_script_is_run_on_its_import(tmp_path):
    flags = ("--gpu", "h100", "--set", "env.NODES=8")
    assert command("import", SCRIPT, *flags, "-o", tmp_path / "job.yaml").exit_code == 0
    direct = json.loads(command("run", SCRIPT, *flags, "--format", "json").stdout)
    later = json.loads(command("run", tmp_path / "job.yaml", "--format", "json").stdout)
    assert (direct["step_time_s"], direct["job"]["system"]["gpus"]) == (later["step_time_s"], 64)


def test_the_imports_warnings_reach_the_result():
    result = command("run", "-", "--gpu", "h100", "--gpus", 8, "--format", "json", stdin=f"{MEGATRON} --use-sharp")
    assert "--use-sharp" in json.loads(result.stdout)["warnings"][0] and "--use-sharp" in result.stderr


def test_all_that_is_missing_is_named_at_once():
    result = command("run", EXAMPLES / "deepspeed.json")
    assert result.exit_code == 2
    assert all(each in result.stderr for each in ("--gpu ", "--gpus", "--model", "--seq-len", "--micro-batch"))


@pytest.mark.parametrize("words", [("import",), ("export", "--to", "megatron")])
def test_no_file_is_overwritten_unasked(words, tmp_path):
    (target := tmp_path / "out").write_text("mine")
    assert command(*words, SCRIPT, "--gpu", "h100", "-o", target).exit_code == 2
    assert target.read_text() == "mine"
    assert command(*words, SCRIPT, "--gpu", "h100", "-o", target, "--force").exit_code == 0
    assert "8192" in target.read_text()


def test_following_the_advice_gives_the_best_plan():
    text = f"{MEGATRON} --global-batch-size 64 --pipeline-model-parallel-size 4 --recompute-activations"
    text += " --num-layers-per-virtual-pipeline-stage 2"
    flags = ("--gpu", "h100", "--gpus", 8)
    found = json.loads(command("search", "-", *flags, "--format", "json", stdin=text).stdout)
    for change in (each for each in found["changes"] if each["setting"].startswith("--")):
        text = re.sub(rf"{change['setting']}( \d+)?", "", text)
        if change["best"] is not None:
            text += f" {change['setting']} {'' if change['best'] is True else change['best']}"
    after = json.loads(command("run", "-", *flags, "--format", "json", stdin=text).stdout)
    assert after["step_time_s"] == found["plans"][0]["step_time_s"]
    assert (
        found["speedup"] == pytest.approx(found["present"]["step_time_s"] / after["step_time_s"])
        and found["speedup"] > 1.1
    )
    assert "Keep your settings" in command("search", "-", *flags, stdin=text).stdout


SCRIPT_FACTS = {"model": "llama-3.2-1b", "train.seq_len": 1024, "train.global_batch": 64, "plan.micro_batch": 1}


@pytest.mark.parametrize(
    ("text", "fields"),
    [
        (NEMO, {"model.vocab_size": 32000}),
        (NANOTRON, {}),
        (TORCHTITAN, {"system.gpus": 8}),
        (ACCELERATE, SCRIPT_FACTS),
        ((EXAMPLES / "deepspeed.json").read_text(), SCRIPT_FACTS | {"system.gpus": 8}),
        ("vllm serve Qwen/Qwen3-0.6B -tp 4", LOAD | {"serve.concurrency": 64, "serve.requests": 64}),
    ],
    ids=["nemo", "nanotron", "torchtitan", "accelerate", "deepspeed", "vllm"],
)
def test_a_search_improves_every_format_and_keeps_its_batch(text, fields):
    fields = {"system.gpu": "h100", **fields}
    found = improve(Configuration(text, fields))
    assert found.present.job == predict(import_launch(text, fields).job).job
    assert found.speedup > 1.05 and found.changes
    assert all(each.job.train == found.present.job.train for each in found.plans)


def test_a_fact_that_the_user_gave_is_among_the_changes():
    text = ACCELERATE.replace("checkpointing: true", "checkpointing: false")
    found = improve(Configuration(text, {"system.gpu": "h100", "plan.recompute": "full", **SCRIPT_FACTS}))
    assert ("--gradient_checkpointing", True, False) in [
        (each.setting, each.present, each.best) for each in found.changes
    ]


def test_a_stored_search_is_not_taken_for_a_script():
    flags = ("--gpu", "h100", "--gpus", 2, "--seq-len", 512, "--global-batch", 4, "--format", "json")
    stored = command("train", "qwen3-0.6b", *flags).stdout
    assert "--global-batch-size 4" in command("export", "-", "--to", "megatron", stdin=stored).stdout
    assert "no launch configuration" in command("import", "-", stdin=stored).stderr


def test_export_takes_the_flags_of_train_and_writes_for_the_jobs_own_tool():
    flags = ("llama-3.2-1b", "--gpu", "h100", "--gpus", 2, "--seq-len", "4k", "--global-batch", 16)
    winner = json.loads(command("train", *flags, "--format", "json").stdout)["plans"][0]["job"]["plan"]
    assert f"--micro-batch-size {winner['micro_batch']} " in command("export", *flags).stdout
    assert "no file is written for fsdp" in command("export", *flags, "--software", "fsdp").stderr
    assert "cannot read job.yml" in command("export", "job.yml").stderr


def test_a_search_of_a_script_starts_with_its_verdict_and_fits_a_screen():
    lines = command("search", SCRIPT, "--gpu", "h100").stdout.splitlines()
    assert lines[3].startswith("The best plan is") and len(lines) <= 30


def test_a_script_does_not_list_its_rendezvous_among_the_unset_variables():
    script = f"torchrun --nnodes ${{1:-1}} --master_addr ${{MASTER_ADDR:-a}} pretrain_gpt.py {MEGATRON}"
    assert any(each.startswith("not set: $1 (") for each in import_launch(script).assumed)


def test_measurements_take_the_gpus_that_a_file_cannot_say(tmp_path):
    (log := tmp_path / "train.log").write_text(
        "".join(f" iteration {n}/ 9 | elapsed time per iteration (ms): 9000.0 |\n" for n in range(1, 9))
    )
    result = command("validate", "-", log, "--gpu", "h100", "--gpus", 8, "--format", "json", stdin=MEGATRON)
    assert result.exit_code == 0 and json.loads(result.stdout)["cases"]


@pytest.mark.parametrize(
    ("words", "flags"),
    [
        ("train gpt2 --seq-len 1k", "--gpu h100 --gpus 64 --batch-tokens 4M."),
        ("rl qwen3-8b --gpu h100 --gpus 8", "in --rollouts 2048 --prompt-len 512 --response-len 4k."),
        ("serve qwen3-8b", "--gpu h100 --input-len 2k --output-len 256"),
        ("export gpt2 --gpu h100", "--gpus 64 --seq-len 8k --batch-tokens 4M."),
        ("plan", "--gpu, with --gpus and --days"),
    ],
)
def test_one_message_names_every_missing_flag(words, flags):
    assert flags in command(*words.split()).stderr


@pytest.mark.parametrize(("name", "way_out"), [("x.yaml", ".json"), ("x.html", "--report")])
def test_a_table_is_not_written_into_a_file_of_another_format(tmp_path, name, way_out):
    assert way_out in command("run", SCRIPT, "--gpu", "h100", "-o", tmp_path / name).stderr
    assert not (tmp_path / name).exists()


def test_a_file_with_an_unmeasured_feature_is_not_told_to_slow_down():
    system = {"gpu": "h100", "gpus": 4}
    job = {"model": "llama-3.2-1b", "system": system, "train": {"seq_len": 1024, "global_batch": 8}}
    text = export_launch(job | {"plan": {"micro_batch": 2, "zero": 3}}, "megatron").text
    assert improve_launch(text, {"system.gpu": "h100", "system.gpus": 4}).speedup >= 1


FSDP1_LORA = """
base_model: meta-llama/Llama-3.1-8B
adapter: lora
lora_r: 16
lora_target_linear: true
sequence_len: 512
micro_batch_size: 1
gradient_accumulation_steps: 1
bf16: true
fsdp: [full_shard, auto_wrap]
fsdp_config: {fsdp_sharding_strategy: FULL_SHARD}
"""


def test_lora_that_waits_for_fsdp1_is_offered_fsdp2_without_the_keys_that_it_refuses():
    flags = ("--gpu", "h100", "--gpus", 8, "--zero", 3)
    assert "try FSDP2" in " ".join(command("run", "-", *flags[:4], stdin=FSDP1_LORA).stdout.split())
    found = json.loads(command("search", "-", *flags, "--format", "json", stdin=FSDP1_LORA).stdout)
    changes = {change["setting"]: change["best"] for change in found["changes"]}
    assert {"fsdp_version": 2, "fsdp": None, "fsdp_config.fsdp_sharding_strategy": None}.items() <= changes.items()
    assert found["speedup"] > 2
