"""The launch files of verl, NeMo-RL and TRL's GRPO. Expected values follow from each tool's own arithmetic."""

import json
import re
from pathlib import Path

import pytest
from click.testing import CliRunner

from flopcast import InputError, export_launch, import_launch, improve_launch, predict
from flopcast.cli.commands import flopcast as command
from flopcast.interop.launch.hydra import interpolated

H100 = {"system.gpu": "h100"}
SHORT = {**H100, "rl.prompt_len": 64, "rl.response_len": 200}
ACTOR, ROLLOUT = "actor_rollout_ref.actor", "actor_rollout_ref.rollout"
VERL = f"""python3 -m verl.trainer.main_ppo algorithm.adv_estimator=grpo actor_rollout_ref.model.path=Qwen/Qwen3-0.6B \\
    data.train_batch_size=32 {ROLLOUT}.n=4 {ACTOR}.ppo_mini_batch_size=16 {ACTOR}.ppo_micro_batch_size_per_gpu=2 \\
    data.max_prompt_length=256 data.max_response_length=768 {ROLLOUT}.name=vllm trainer.n_gpus_per_node=4"""
ONE_STEP_OFF = VERL.replace("trainer.main_ppo", "experimental.one_step_off_policy.main_ppo")
FULLY_ASYNC = VERL.replace("trainer.main_ppo", "experimental.fully_async_policy.fully_async_main")
MEGATRON = f"{VERL} model_engine=megatron {ACTOR}.megatron.tensor_model_parallel_size=2"
NEMO_BASE = """
grpo: {num_prompts_per_step: 16, num_generations_per_prompt: 8, max_num_steps: 1000000}
loss_fn: {reference_policy_kl_penalty: 0.01}
policy:
  model_name: Qwen/Qwen3-0.6B
  train_global_batch_size: 64
  train_micro_batch_size: 2
  max_total_sequence_length: 1024
  dtensor_cfg: {enabled: true, tensor_parallel_size: 2, activation_checkpointing: true}
  megatron_cfg: {enabled: false, pipeline_model_parallel_size: 2, mtp_num_layers: 1}
  sequence_packing:
    enabled: true
    train_mb_tokens: ${mul:${policy.max_total_sequence_length}, ${policy.train_micro_batch_size}}
  generation:
    max_new_tokens: ${policy.max_total_sequence_length}
    vllm_cfg: {tensor_parallel_size: 4, enforce_eager: true}
cluster: {gpus_per_node: 4, num_nodes: 1}
"""
TRL = """accelerate launch --num_processes 4 --use_deepspeed --zero_stage 2 grpo.py \\
    --model_name_or_path Qwen/Qwen3-0.6B \\
    --per_device_train_batch_size 2 --gradient_accumulation_steps 8 --max_completion_length 256 --use_vllm"""
SERVER = "CUDA_VISIBLE_DEVICES=4,5 trl vllm-serve --model Qwen/Qwen3-0.6B --data-parallel-size 2 --enforce_eager &\n"


def fields_of(job, names):
    return [job[section].get(name) for section, name in (field.split(".") for field in names.split())]


def read(text, names, fields=None, **where):
    return fields_of(import_launch(text, H100 | (fields or {}), **where).complete(), names)


def warnings_of(text):
    return " ".join(import_launch(text, SHORT).warnings)


@pytest.mark.parametrize(
    ("text", "names", "expected"),
    [
        # Both batches count prompts.
        (VERL, "rl.rollouts rl.group_size train.global_batch train.seq_len", [128, 4, 64, 1024]),
        (VERL, "rl.algorithm rl.reference rl.log_probs rl.colocated", ["grpo", False, True, True]),
        (VERL, "rl.generation_tp rl.gpu_memory_utilization plan.zero plan.recompute", [2, 0.5, 3, "full"]),
        (f"{VERL} ++{ACTOR}.use_kl_loss=True", "rl.reference", [True]),
        (f"{VERL} algorithm.adv_estimator=gae", "rl.algorithm rl.padded_critic", ["ppo", False]),
        (f"{VERL} algorithm.adv_estimator=rloo", "rl.algorithm", ["grpo"]),
        (
            f"{VERL} algorithm.adv_estimator=gae critic.model.fsdp_config.param_offload=False",
            "rl.padded_critic",
            [True],
        ),
        (VERL.replace(f"{ROLLOUT}.name=vllm", ""), "rl.padded rl.generation_cuda_graphs", [True, False]),
        (f"{VERL} {ACTOR}.ppo_micro_batch_size=16", "plan.micro_batch", [4]),
        (
            f"{VERL} {ACTOR}.use_dynamic_bsz=true {ACTOR}.ppo_max_token_len_per_gpu=$((2 * 1024))"
            f" {ACTOR}.ulysses_sequence_parallel_size=2",
            "rl.micro_batch_tokens plan.micro_batch plan.cp plan.dp",
            [4096, None, 2, 2],
        ),
        (f"{VERL} actor_rollout_ref.model.lora_rank=16", "train.lora_rank train.lora_targets", [16, "all"]),
        (
            f"{VERL} actor_rollout_ref.model.lora_rank=16 actor_rollout_ref.model.lora.merge=True",
            "rl.merge_lora",
            [True],
        ),
        (f"{VERL} {ROLLOUT}.free_cache_engine=False", "rl.engine_sleeps", [False]),
        (
            MEGATRON,
            "rl.trainer plan.tp plan.zero plan.sequence_parallel plan.recompute",
            ["megatron", 2, 1, True, "none"],
        ),
        (VERL.replace("main_ppo", "main_ppo --config-name='ppo_megatron_trainer.yaml'"), "rl.trainer", ["megatron"]),
        (
            f"ray job submit --no-wait --working-dir . -- {VERL} trainer.nnodes=2",
            "system.gpus system.gpus_per_node",
            [8, 4],
        ),
        (
            f"{ONE_STEP_OFF} rollout.nnodes=1 rollout.n_gpus_per_node=2",
            "system.gpus rl.generation_gpus plan.dp rl.steps_off_policy rl.log_probs",
            [6, 2, 4, 1, False],
        ),
        # A sync follows 2 updates of 16 prompts, and 640 prompts make 20 such steps.
        (
            f"{FULLY_ASYNC} data.train_batch_size=0 async_training.trigger_parameter_sync_step=2"
            " rollout.total_rollout_steps=640 rollout.n_gpus_per_node=4",
            "rl.rollouts rl.steps system.gpus",
            [128, 20, 8],
        ),
        # TRL's batches count responses: 4 GPUs x 2 x 8 micro-batches.
        (TRL, "rl.rollouts rl.group_size train.global_batch plan.zero", [64, 8, 64, 2]),
        (TRL, "rl.colocated rl.engine_sleeps rl.padded rl.log_probs rl.reference", [True, False, True, False, False]),
        (f"{TRL} --steps_per_generation 16 --max_steps 100", "rl.rollouts rl.log_probs rl.steps", [128, True, 50]),
        (f"{TRL} --num_iterations 2 --beta 0.04", "rl.update_epochs rl.log_probs rl.reference", [2, True, True]),
        (f"{TRL} --generation_batch_size 32", "rl.rollouts train.global_batch", [32, 32]),
        (
            SERVER + TRL,
            "system.gpus rl.generation_gpus rl.generation_tp rl.generation_cuda_graphs rl.gpu_memory_utilization",
            [6, 2, 1, False, 0.9],
        ),
        (f"vllm serve Qwen/Qwen3-0.6B -tp 2 &\n{TRL} --vllm_mode server", "system.gpus rl.generation_tp", [6, 2]),
        # NeMo-RL's step counts prompts, and its batch sequences.
        (NEMO_BASE, "rl.rollouts train.global_batch rl.micro_batch_tokens rl.steps", [128, 64, 2048, None]),
        (NEMO_BASE, "rl.trainer plan.tp plan.pp plan.recompute rl.reference", ["fsdp", 2, 1, "full", True]),
        (
            "uv run examples/run_grpo.py policy.model_name=Qwen/Qwen3-0.6B cluster.gpus_per_node=8",
            "rl.rollouts train.seq_len rl.micro_batch_tokens system.gpus",
            [512, 512, 2048, 8],
        ),
    ],
)
def test_a_file_means_what_its_tool_would_run(text, names, expected):
    assert read(text, names) == expected


def test_nemo_rl_inherits_then_overrides_then_interpolates(tmp_path):
    (tmp_path / "recipes").mkdir()
    (tmp_path / "base.yaml").write_text(NEMO_BASE)
    (tmp_path / "recipes/long.yaml").write_text("defaults: ../base.yaml\npolicy: {max_total_sequence_length: 2048}\n")
    (tmp_path / "recipes/apart.yaml").write_text(
        "defaults: [long.yaml]\ngrpo: {async_grpo: {enabled: true, max_trajectory_age_steps: 2}}\n"
        "policy: {generation: {colocated: {enabled: false, resources: {num_nodes: 1, gpus_per_node: 4}}}}\n"
    )
    command = (
        "uv run examples/run_grpo.py --config recipes/apart.yaml cluster.num_nodes=3 policy.train_micro_batch_size=4"
    )
    names = "rl.micro_batch_tokens system.gpus rl.generation_gpus plan.dp rl.steps_off_policy"
    assert read(command, names, folder=tmp_path) == [8192, 12, 4, 4, 2]


def test_verl_reads_a_config_of_the_users_own(tmp_path):
    config = "defaults: [ppo_trainer, _self_]\ntrainer: {nnodes: 2}\ndata: {train_batch_size: 8}\n"
    (tmp_path / "mine.yaml").write_text(config)
    command = VERL.replace("main_ppo", "main_ppo --config-path=. --config-name=mine")
    assert read(command, "system.gpus rl.rollouts", folder=tmp_path) == [8, 128]


def test_a_file_that_inherits_from_itself_is_refused(tmp_path):
    (tmp_path / "loop.yaml").write_text(text := "defaults: loop.yaml\npolicy: {precision: bfloat16}\n")
    with pytest.raises(InputError, match="inherits from itself"):
        import_launch(text, folder=tmp_path)


def test_interpolation_follows_references_and_leaves_cycles_as_text():
    keys = {"a.x": 3, "a.y": "${.x}", "b": "${add:${a.y}, 2}", "c": "${d}", "d": "${c}", "e": "${oc.env:NO,7}"}
    values = interpolated(keys)
    assert (values["b"], values["e"]) == (5, "7")
    assert "${" in values["c"]


def test_the_caps_give_stated_means_and_bound_the_longest_response():
    imported = import_launch(VERL, H100)
    result = imported.forecast()
    assert fields_of(result.to_dict()["job"], "rl.prompt_len rl.response_len rl.longest_response") == [64, 384, 768]
    assert any("--response-len" in warning for warning in result.warnings)
    assert not import_launch(VERL, SHORT).warnings
    assert read(VERL, "rl.longest_response", {"rl.response_len": 20})[0] < 768
    with pytest.raises(InputError, match="above the file's cap of 768"):
        import_launch(VERL, H100 | {"rl.response_len": 1000})


@pytest.mark.parametrize(
    ("text", "oversampling"),
    [
        (f"{VERL} algorithm.filter_groups.enable=True data.gen_batch_size=64", 2),
        (f"{VERL} algorithm.filter_groups.enable=True", 3),
        (NEMO_BASE.replace("grpo: {", "grpo: {use_dynamic_sampling: true, batch_multiplier: 1.5, "), 1.5),
    ],
)
def test_dynamic_sampling_generates_the_files_first_round_or_else_as_dapo_does(text, oversampling):
    assert read(text, "rl.algorithm rl.oversampling") == ["dapo", oversampling]
    assert not import_launch(text, SHORT).warnings


def test_a_models_folder_names_it_even_under_a_variable_that_is_not_set():
    imported = import_launch(VERL.replace("Qwen/Qwen3-0.6B", "$DATA/models/Qwen3-0.6B"), SHORT)
    assert "model: the shapes of qwen3-0.6b (by the name Qwen3-0.6B)" in imported.assumed
    with pytest.raises(InputError, match="--model NAME"):
        import_launch(VERL.replace("Qwen/Qwen3-0.6B", "$DATA/Qwen3-0.6B$SUFFIX"), SHORT).forecast()


def test_gpus_that_the_user_gives_include_those_that_generate():
    assert read(SERVER + TRL, "plan.dp rl.rollouts", {"system.gpus": 10}) == [8, 128]
    assert read(f"{VERL} trainer.nnodes=$SLURM_NNODES", "plan.dp", {"system.gpus": 8}) == [8]


@pytest.mark.parametrize(
    ("text", "named"),
    [
        (f"{VERL} data.gen_batch_size=64", "gen_batch_size=64"),
        (f"{VERL} {ROLLOUT}.multi_turn.enable=True", "rl.turns"),
        (f"{VERL} +{ROLLOUT}.new_trick=3", "new_trick=3"),
        (f"{VERL} \\\n\n    trainer.nnodes=2", "remove the blank line"),
        (f"{VERL} algorithm.adv_estimator=gae critic.model.path=Qwen/Qwen3-32B", "critic.model.path"),
        (f"{MEGATRON} {ACTOR}.use_kl_loss=True actor_rollout_ref.ref.megatron.tensor_model_parallel_size=4", "ref.meg"),
        (VERL.replace("verl.trainer.main_ppo", "mine.train"), "verl's own loop"),
        (NEMO_BASE.replace("enabled: false", "enabled: true"), "mtp_num_layers"),
    ],
)
def test_what_the_forecast_leaves_out_is_named(text, named):
    assert named in warnings_of(text)


def test_an_unused_section_and_a_twin_that_agrees_are_not_named():
    twin = f"{MEGATRON} {ACTOR}.use_kl_loss=True actor_rollout_ref.ref.megatron.tensor_model_parallel_size=2"
    assert warnings_of(NEMO_BASE) == warnings_of(twin) == ""


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (f"{VERL} reward_model.enable=True", "reward model on the GPUs"),
        (f"{VERL} {ROLLOUT}.name=hf", "'hf' is not covered"),
        (f"{VERL} actor@{ACTOR}=mlite_actor", "'mlite_actor' is not covered"),
        (f"{VERL} trainer.v1.trainer_mode=colocate_async", "colocate_async"),
        (f"{VERL} data.train_batch_size=40", "40 prompts are not a multiple of ppo_mini_batch_size 16"),
        (f"{VERL} {ACTOR}.use_dynamic_bsz=$DYNAMIC", "env.DYNAMIC"),
        (VERL.replace("verl.trainer.main_ppo", "recipe.prime.main_prime"), "trains by prime"),
        (VERL.replace("main_ppo", "main_ppo --config-name=absent"), "absent.yaml', which is out of reach"),
        (NEMO_BASE.replace("grpo:", "sft:"), "no grpo or ppo section"),
        (NEMO_BASE + "env: {reward_model: {model_name: some/judge}}", "reward model on the GPUs"),
        (TRL.replace("--use_vllm", ""), "without use_vllm"),
        (f"{TRL} --num_generations 7", "7 does not divide the 64 responses"),
    ],
)
def test_what_is_not_modelled_is_refused_with_its_cause(text, cause):
    with pytest.raises(InputError, match=re.escape(cause)):
        import_launch(text, H100).complete()


def test_no_file_is_written_for_an_rl_job():
    with pytest.raises(InputError, match=r"on your own file .* the settings to change"):
        export_launch(import_launch(VERL, H100).job, "trl")


def with_changes(text, changes, joint):
    values = (change.best if isinstance(change.best, str) else json.dumps(change.best) for change in changes)
    return " ".join([text, *(f"{change.setting}{joint}{value}" for change, value in zip(changes, values, strict=True))])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("text", "joint"),
    [
        (f"{VERL} {ROLLOUT}.enforce_eager=True {ACTOR}.fsdp_config.param_offload=True", "="),
        (f"{VERL} algorithm.adv_estimator=gae critic.model.fsdp_config.param_offload=False", "="),
        (f"{MEGATRON} {ACTOR}.use_kl_loss=True actor_rollout_ref.ref.megatron.tensor_model_parallel_size=2", "="),
        (f"{ONE_STEP_OFF} rollout.n_gpus_per_node=2 trainer.n_gpus_per_node=2", "="),
        ("uv run examples/run_grpo.py --config base.yaml", "="),
        (TRL, " "),
    ],
)
def test_the_settings_to_change_give_the_winner(text, joint, tmp_path):
    (tmp_path / "base.yaml").write_text(NEMO_BASE)
    found = improve_launch(text, SHORT, folder=tmp_path)
    changed = import_launch(with_changes(text, found.changes, joint), SHORT, folder=tmp_path)
    assert found.speedup > 1
    assert predict(changed.job).job == found.plans[0].job
    assert not any("Not modelled" in warning for warning in changed.warnings)
    kept = "rl.rollouts train.global_batch system.gpus rl.steps_off_policy"
    assert fields_of(changed.job, kept) == read(text, kept, folder=tmp_path)


def test_a_search_keeps_what_the_user_fixes():
    found = improve_launch(VERL, SHORT | {"rl.generation_tp": 4, "rl.generation_weights": "fp8"})
    changes = {change.setting: change.best for change in found.changes}
    assert (changes[f"{ROLLOUT}.tensor_model_parallel_size"], changes[f"{ROLLOUT}.quantization"]) == (4, "fp8")
    assert found.present.job.rl.generation_tp == 2


def test_a_step_of_lag_moves_verl_to_its_one_step_off_trainer():
    found = improve_launch(VERL, SHORT | {"rl.steps_off_policy": 1, "rl.colocated": None})
    program, *changes = found.changes
    changed = with_changes(VERL.replace("verl.trainer.main_ppo", program.best), changes, "=")
    assert predict(import_launch(changed, SHORT).job).job == found.plans[0].job
    assert (found.plans[0].gpus, found.plans[0].job.rl.steps_off_policy) == (4, 1)


def test_the_command_shows_the_present_arrangement_beside_the_best():
    example = Path(__file__).parents[1] / "examples/launch/verl.sh"
    text = CliRunner().invoke(command, ["rl", str(example), "--gpu", "h100", "--response-len", "300"]).output
    assert "as fast as yours" in text
    assert re.search(r"use_dynamic_bsz +false -> true", text)
