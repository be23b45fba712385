"""The questions that a fine-tuner asks of a tool's file, at the command line."""

import json
import re

import pytest
from click.testing import CliRunner

from flopcast import InputError, import_launch, improve_launch, predict, search
from flopcast.cli.commands import flopcast
from flopcast.job.edit import settings_of, with_fields

AXOLOTL = """
base_model: Qwen/Qwen3-0.6B
sequence_len: 4096
micro_batch_size: 8
num_epochs: 2
sample_packing: true
"""
CUT_CROSS_ENTROPY = "plugins: [axolotl.integrations.cut_cross_entropy.CutCrossEntropyPlugin]"


@pytest.fixture
def ask(tmp_path):
    def answer(command, *flags, more=""):
        (file := tmp_path / "tune.yml").write_text(AXOLOTL + more)
        done = CliRunner().invoke(flopcast, [command, str(file), *flags, "--format", "json"], catch_exceptions=False)
        assert done.exit_code == 0, done.stderr
        return json.loads(done.stdout), done.stderr

    return answer


def test_a_file_without_a_dataset_says_so_and_does_not_warn(ask):
    result, warnings = ask("run", "--gpu", "a100")
    assert not warnings and any(note.startswith("the dataset: not given") for note in result["assumed"])
    assert "train.epochs" in ask("run", "--gpu", "a100", "--epochs", "3")[1]


def test_three_flags_give_the_length_of_the_run(ask):
    result, _ = ask("run", "--gpu", "a100", "--examples", "10k", "--lengths", "200.4", "--epochs", "3")
    assert result["tokens"] == pytest.approx(10_000 * 200 * 3, rel=0.01) and result["hours"]
    assert not any(note.startswith("the dataset") for note in result["assumed"])


def test_each_gpu_of_a_comparison_gets_a_micro_batch_that_fits_it(ask):
    assert not ask("run", "--gpu", "4090")[0]["fits"]
    found, warnings = ask("whatif", "--compare", "4090=0.4,a100=1.5", "--tokens", "10M", "--workers", "1")
    assert [row["outcome"] for row in found["gpus"]] == ["fits", "fits"] and not warnings


def test_a_file_can_be_sized_whether_or_not_it_counts_its_gpus(ask):
    sharded = "fsdp_version: 2\nfsdp_config: {reshard_after_forward: true}\nrare_switch: true"
    found, warnings = ask("fewest-gpus", "--gpu", "4090", more=sharded)
    assert found["value"] == 1 and "rare_switch" in warnings and "ignored" not in warnings


def test_cut_cross_entropy_saves_the_logits_and_does_not_reread_the_head():
    """Wijmans et al. 2025 find it as fast as the plain loss."""
    fields = {"system.gpu": "a100", "plan.micro_batch": 1}
    plain, cut, liger = (
        import_launch(AXOLOTL + more, fields).forecast()
        for more in ("", CUT_CROSS_ENTROPY, "liger_fused_linear_cross_entropy: true")
    )
    assert cut.peak_memory_gib < plain.peak_memory_gib - 4096 * 151_936 * 4 / 2**30
    assert cut.step_time_s == pytest.approx(plain.step_time_s, rel=0.1) and cut.step_time_s < liger.step_time_s


def test_a_mean_given_field_by_field_is_padded_as_the_tool_pads():
    fields = {"system.gpu": "a100", "train.lengths.mean": 200}
    assert import_launch(AXOLOTL.replace("sample_packing: true", ""), fields).job["train"]["pad_to_multiple_of"] == 64


def one_gpu(gpu, **train):
    train = {"seq_len": 1024, "global_batch": 1} | train
    return {"model": "qwen3-1.7b", "system": {"gpu": gpu, "gpus": 1}, "train": train}


@pytest.mark.parametrize("train", [{"objective": "dpo"}, {"examples": 1000, "lengths": {"mean": 200}}])
def test_a_fine_tune_that_names_no_stack_runs_under_the_trainer(train):
    assert predict(one_gpu("a100", **train)).job.software == "transformers"


def test_lora_is_offered_for_a_model_that_one_card_cannot_train_whole():
    fixes = search(one_gpu("rtx-4080")).fixes
    assert any(fix.job.train.lora_rank and fix.job.software == "transformers" for fix in fixes)
    assert [fix.gpu_name == "rtx-4080" for fix in fixes] == [True] * (len(fixes) - 1) + [False]


@pytest.mark.parametrize("tool", ["Axolotl", "LLaMA-Factory", "trl", "unsloth", "torchtune"])
def test_a_tool_that_is_named_as_the_stack_is_pointed_to_the_trainer(tool):
    with pytest.raises(InputError, match=f"{tool.lower()} has no profile of its own; .* transformers"):
        predict(one_gpu("a100", lora_rank=8) | {"software": tool})


def test_lora_under_deepspeed_crosses_nodes_on_all_their_nics():
    def traffic_s(**software):
        train = {"seq_len": 1024, "global_batch": 16, "lora_rank": 8}
        job = {"model": "qwen3-8b", "system": {"gpu": "a100"}, "train": train, "plan": {"dp": 16, "zero": 3}}
        return predict(job | {"software": {"base": "deepspeed"} | software}).step_breakdown_s["data_parallel"]

    assert traffic_s() < traffic_s(traffic={"dp_nics_per_domain": 1}) / 3


def test_a_models_counts_give_its_size_in_memory_and_only_the_cache_that_it_has():
    llama, bert = (
        CliRunner().invoke(flopcast, ["model", name]).stdout for name in ("llama-3.1-8b", "bert-base-uncased")
    )
    assert "15.0 GiB in 16 bits" in llama and "1.00 GiB for 8,192 tokens" in llama and "KV cache" not in bert


def test_a_tight_fine_tune_is_told_which_setting_keeps_the_margin():
    job = one_gpu("4090", seq_len=2048, lora_rank=16, examples=50_000, lengths="600") | {"model": "llama-3.1-8b"}
    found = search(job)
    [setting] = re.findall(r"To keep it, use Liger.*\((.*)\)", " ".join(found.warnings))
    assert found.plans[0].memory_is_tight and search(with_fields(job, settings_of([setting]))).plans[0].is_safe


def test_lora_is_searched_on_one_gpu_unless_more_are_given():
    assert search(one_gpu("a100", lora_rank=8) | {"system": {"gpu": "a100"}}).plans[0].job.system.gpus == 1


def test_a_dpo_file_that_does_not_fit_is_offered_what_its_own_card_can_run():
    text = "model_name_or_path: Qwen/Qwen3-4B\nstage: dpo\nbf16: true\ncutoff_len: 2048\nper_device_train_batch_size: 1"
    fixes = improve_launch(text, {"system.gpu": "3060"}).fixes
    assert any(fix.gpu_name == "rtx-3060" and fix.job.train.frozen_dtype == "nf4" for fix in fixes)


def test_a_file_that_does_not_fit_is_answered_on_one_screen_with_the_first_fix_in_its_own_keys(tmp_path):
    (file := tmp_path / "tune.yml").write_text(AXOLOTL.replace("0.6B", "8B"))
    short, whole = (
        CliRunner().invoke(flopcast, ["search", str(file), "--gpu", "a10g", *flags]).stdout
        for flags in ([], ["--details"])
    )
    assert len(short.splitlines()) <= 30 and "DOES NOT FIT" in short
    assert re.search(r"Settings for change 1\n[^:]* lora_r=16", short) and "Settings for change 2" not in short
    assert "Settings for change 2" in whole and "train.lora_rank=16" in whole


@pytest.mark.parametrize("more", ["", "rl: dpo\nsample_packing: false", "reward_model: true\nsample_packing: false"])
def test_a_dataset_and_its_objective_widen_the_range_without_a_warning(more):
    text = AXOLOTL.replace("sample_packing: true", "adapter: lora\nlora_r: 8") + more
    full, uneven = (
        import_launch(each, {"system.gpu": "a100", **fields}).forecast()
        for each, fields in ((text.removesuffix(more), {}), (text, {"train.lengths": "300"}))
    )
    assert not uneven.warnings and any(note.startswith("likely range: wider") for note in uneven.assumed)
    assert uneven.step_time_range_s[1] / uneven.step_time_s > full.step_time_range_s[1] / full.step_time_s


def test_fsdp_1_waits_for_the_host_at_each_lora_matrix_of_a_short_micro_batch():
    def forecast(library, zero=3):
        train = {"seq_len": 256, "global_batch": 2, "lora_rank": 16, "sharding_library": library}
        plan = {"dp": 2, "micro_batch": 1, "zero": zero, "recompute": "full"}
        return predict({"model": "llama-3-8b", "system": {"gpu": "h100"}, "train": train, "plan": plan})

    # Two matrices for each of 7 projections in 32 layers, in three passes, at the 1.1 ms of verl's logs.
    wrapped, others = forecast("fsdp"), (forecast("fsdp2"), forecast("fsdp", zero=0))
    assert wrapped.step_time_s == pytest.approx(2 * 7 * 32 * 3 * 1.1e-3, rel=0.1)
    assert wrapped.limited_by == "host_launch" and wrapped.step_breakdown_s["data_parallel"] < 0.1
    assert all(other.step_time_s < wrapped.step_time_s / 2 for other in others)
