"""Files of the Trainer, TRL, Axolotl, LLaMA-Factory and ms-swift. Expected defaults are from each tool's source."""

import json
import random

import pytest
import yaml
from msgspec import to_builtins

from flopcast import InputError, export_launch, import_launch, improve_launch, predict
from flopcast.interop.launch.changes import changes_between
from flopcast.interop.launch.finetuning import FINETUNERS
from flopcast.interop.launch.importing import Configuration

MODEL = "Qwen/Qwen3-0.6B"
TRAINER = f"--model_name_or_path {MODEL} --bf16 --max_length 512 --per_device_train_batch_size 2"
AXOLOTL = f"base_model: {MODEL}\nsequence_len: 512\n"
FACTORY = f"model_name_or_path: {MODEL}\nstage: sft\ncutoff_len: 512\nbf16: true\n"
SWIFT = f"swift sft --model {MODEL} --max_length 512"
TRL = f"trl sft --model_name_or_path {MODEL}"
QLORA = "adapter: qlora\nload_in_4bit: true\nlora_r: 8\n"
LIGER = ["linear_cross_entropy", "rms_norm", "rope", "swiglu"]
ZERO3 = {"zero_optimization": {"stage": 3, "offload_optimizer": {"device": "cpu"}}, "train_batch_size": "auto"}


def read(text, fields=None, folder=None, name=""):
    """The job's fields, without their sections."""
    job = import_launch(text, fields, folder=folder, name=name).job
    return {**job["system"], **job["train"], **job["plan"], "software": job["software"]}


def assert_reads(text, wanted, **more):
    got = read(text, **more)
    assert {name: got.get(name) for name in wanted} == wanted


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        (
            f"python a.py {TRAINER}",
            {"software": "transformers", "gpus": 1, "global_batch": 2, "recompute": "none", "epochs": 3}
            | {"optimizer_kernel": "fused", "autocast": True},
        ),
        (
            f"python a.py {TRAINER} --evaluation_strategy no --gradient_checkpointing --lora_r 4 --bits 4",
            {"optimizer_kernel": "foreach", "reentrant_checkpointing": True, "weight_dtype": "fp32"},
        ),
        (
            TRL,
            {"seq_len": 1024, "micro_batch": 8, "precision": "bf16", "weight_dtype": "fp32", "recompute": "full"}
            | {"fused_kernels": ["chunked_cross_entropy"], "lora_rank": None},
        ),
        (
            f"{TRL} --use_peft --load_in_4bit --dtype bfloat16",
            {"lora_rank": 16, "lora_modules": ["q", "v"], "lora_dropout": 0.05, "lora_dtype": "bf16"},
        ),
        (
            f"{TRL} --max_seq_length 256 --packing --use_liger_kernel",
            {"seq_len": 256, "recompute": "none", "fused_kernels": LIGER, "packing": "wrapped"},
        ),
        (f"{TRL} --max_length None", {"seq_len": None}),
        (AXOLOTL, {"micro_batch": 1, "recompute": "none", "epochs": 1, "lora_rank": None, "weight_dtype": "bf16"}),
        (AXOLOTL + QLORA, {"frozen_dtype": "nf4", "fused_kernels": ["lora"], "weight_dtype": None}),
        (AXOLOTL + QLORA + "trust_remote_code: true", {"fused_kernels": None}),
        (AXOLOTL + "sample_packing: true\nmax_steps: 9", {"packing": True, "padding": "seq_len", "steps": 9}),
        (AXOLOTL + "gradient_checkpointing: offload", {"recompute": "full", "offload_activations": True}),
        (AXOLOTL + "batch_size: 8\nmicro_batch_size: 2", {"global_batch": 8}),
        (FACTORY, {"lora_rank": 8, "lora_targets": "all", "recompute": "full", "reentrant_checkpointing": True}),
        (FACTORY + "finetuning_type: full", {"weight_dtype": "fp32", "micro_batch": 8}),
        (FACTORY + "finetuning_type: full\npure_bf16: true", {"weight_dtype": "bf16"}),
        (FACTORY + "disable_gradient_checkpointing: true\npacking: true", {"recompute": "none", "packing": "unmasked"}),
        (SWIFT, {"lora_rank": 8, "lora_dropout": 0.05, "global_batch": 16, "reentrant_checkpointing": True}),
        (f"NPROC_PER_NODE=3 {SWIFT}", {"global_batch": 18, "reentrant_checkpointing": False}),
    ],
)
def test_each_tools_defaults(text, wanted):
    assert_reads(text, wanted)


@pytest.mark.parametrize(
    ("text", "gpus"),
    [
        (f"CUDA_VISIBLE_DEVICES=0,1 {SWIFT}", 1),  # one process, without NPROC_PER_NODE
        (f"NNODES=2 NPROC_PER_NODE=4 {SWIFT}\nNPROC_PER_NODE=1 swift infer", 8),
        (f"CUDA_VISIBLE_DEVICES=4,5,6 llamafactory-cli train {TRAINER}", 3),
        (f"deepspeed --include localhost:0,1 a.py {TRAINER}", 2),
        (f"accelerate launch --num_processes 4 a.py {TRAINER}", 4),
        (f"{TRL} --num_processes 2", 2),
        (f"model: {MODEL}\ndataset: a.jsonl\nsystem: Be brief.\nENV: {{NPROC_PER_NODE: 2}}", 2),
        (f"torchrun --nproc_per_node $(nproc) a.py {TRAINER}", None),
        (AXOLOTL + "deepspeed: zero2.json", None),
    ],
)
def test_the_gpus_that_a_command_starts(text, gpus):
    assert read(text).get("gpus") == gpus


@pytest.mark.parametrize(
    ("text", "library", "zero", "offload"),
    [
        (f"python a.py {TRAINER} --fsdp 'shard_grad_op auto_wrap offload'", "fsdp2", 2, "parameters"),
        (f"python a.py {TRAINER} --fsdp --fsdp_config fsdp.json", "fsdp", 2, None),
        (f"python a.py {TRAINER} --deepspeed '{json.dumps(ZERO3)}'", "deepspeed", 3, "optimizer"),
        (f"accelerate launch --config_file accelerate.yaml a.py {TRAINER}", "deepspeed", 3, "optimizer"),
        (f"accelerate launch --use_fsdp a.py {TRAINER}", "fsdp", 3, None),
        (f"{TRL} --accelerate_config zero1", "deepspeed", 1, None),
        (f"{TRL} --accelerate_config accelerate.yaml", "deepspeed", 3, "optimizer"),
        (f"{SWIFT} --deepspeed zero3_offload", "deepspeed", 3, "parameters"),
        (f"{SWIFT} --fsdp fsdp2", "fsdp2", 3, None),
        ("llamafactory-cli train factory.yaml deepspeed=ds.json", "deepspeed", 3, "optimizer"),
        ("accelerate launch -m axolotl.cli.train axolotl.yml --deepspeed ds.json", "deepspeed", 3, "optimizer"),
        (FACTORY + "deepspeed: examples/deepspeed/ds_z2_offload_config.json", "deepspeed", 2, "optimizer"),
        (AXOLOTL + "fsdp_config: {reshard_after_forward: false}", "fsdp2", 2, None),
        (AXOLOTL + "fsdp: [full_shard]\nfsdp_config: {fsdp_offload_params: true}", "fsdp", 3, "parameters"),
        (AXOLOTL + "fsdp:\nfsdp_config:\ndeepspeed:", None, 0, None),
    ],
)
def test_sharding_is_followed_through_files_and_built_in_names(tmp_path, text, library, zero, offload):
    files = {
        "ds.json": json.dumps(ZERO3),
        "fsdp.json": '{"version": 1, "reshard_after_forward": "shard_grad_op"}',
        "accelerate.yaml": "distributed_type: DEEPSPEED\ndeepspeed_config: {deepspeed_config_file: ds.json}",
        "factory.yaml": FACTORY,
        "axolotl.yml": AXOLOTL,
    }
    for name, content in files.items():
        (tmp_path / name).write_text(content)
    wanted = {"sharding_library": library, "zero": zero, "offload": offload}
    assert_reads(text, wanted, fields={"system.gpus": 4}, folder=tmp_path)


@pytest.mark.parametrize(
    ("text", "objective"),
    [
        (TRL.replace("sft", "dpo"), "dpo"),
        (f"python reward_modeling.py {TRAINER}", "reward"),
        (f"python a.py {TRAINER} --beta 0.1 --desirable_weight 1", "kto"),
        (SWIFT.replace("sft", "rlhf"), "dpo"),
        (SWIFT.replace("sft", "rlhf --rlhf_type rm"), "reward"),
        (AXOLOTL + "rl: kto", "kto"),
        (FACTORY.replace("sft", "dpo") + "pref_loss: sigmoid", "dpo"),
        (FACTORY + "pref_beta: 0.1", None),
    ],
)
def test_the_objective(text, objective):
    assert read(text).get("objective") == objective


@pytest.mark.parametrize("text", [f"python train_lora.py {TRAINER}", f"python a.py {TRAINER} --bits 4"])
def test_a_rank_that_only_the_scripts_code_has_is_asked_for(text):
    assert "train.lora_rank" in import_launch(text).missing


@pytest.mark.parametrize(("suffix", "dtype"), [("-bnb-4bit", "nf4"), ("-GPTQ-Int4", "gptq-int4")])
def test_a_quantised_checkpoint_stays_quantised(suffix, dtype):
    assert read(FACTORY.replace(MODEL, MODEL + suffix))["frozen_dtype"] == dtype


@pytest.mark.parametrize(("more", "dtype"), [("", None), ("quantize_moe_experts: true", "nf4")])
def test_bitsandbytes_quantises_experts_only_when_it_is_told_to(more, dtype):
    imported = import_launch(f"base_model: Qwen/Qwen3-30B-A3B\n{QLORA}{more}", {"system.gpu": "h100"})
    assert imported.job["train"].get("frozen_dtype") == dtype
    assert any("skips experts" in warning for warning in imported.warnings) == (dtype is None)
    assert ("quantize_moe_experts: true" in export_launch(imported.job, "axolotl").text) == (dtype == "nf4")


@pytest.mark.parametrize("pattern", [r"model.layers.[\d]+.(mlp|self_attn).(up|q)_proj", r".*\.(?:q_proj|up_proj)$"])
def test_targets_may_be_a_regular_expression(pattern):
    assert_reads(f"{AXOLOTL}{QLORA}lora_target_modules: '{pattern}'", {"lora_modules": ["q", "up"]})


@pytest.mark.parametrize(
    ("datasets", "given", "taken"), [("a", "50k", 1000), ("a,b", 50_000, 2000), ("a,b", 1500, 1500), ("a", 900, 900)]
)
def test_max_samples_limits_each_dataset(datasets, given, taken):
    assert read(f"{FACTORY}dataset: {datasets}\nmax_samples: 1000", {"train.examples": given})["examples"] == taken


def test_max_samples_limits_the_rows_of_a_file_of_lengths(tmp_path):
    (lengths := tmp_path / "lengths.txt").write_text("100\n" * 50)
    fields = {"system.gpu": "h100", "train.lengths": str(lengths), "train.epochs": 1}
    assert import_launch(f"{FACTORY}dataset: a\nmax_samples: 16", fields).forecast().tokens == 16 * 100


@pytest.mark.parametrize(("images", "is_asked"), [(None, True), (1, False)])
def test_a_vision_model_without_images_is_said_to_train_on_text(images, is_asked):
    """Axolotl reads images only if the file names a processor."""
    fields = {"system.gpu": "h100", "train.images": images}
    text = "base_model: Qwen/Qwen2.5-VL-7B-Instruct\nsequence_len: 4096\n"
    with_processor, without = (import_launch(text + more, fields) for more in ("processor_type: AutoProcessor", ""))
    assert any("train.images" in warning for warning in with_processor.warnings) == is_asked
    assert any(note.startswith("train.images: none") for note in without.assumed) == is_asked and not without.warnings


def test_the_trainer_runs_a_vision_model_with_its_images():
    fields = {"system.gpu": "h100", "train.images": 1}
    job = import_launch(f"base_model: Qwen/Qwen2.5-VL-7B-Instruct\nsequence_len: 2048\n{QLORA}", fields).job
    assert not [warning for warning in predict(job).warnings if "cannot run" in warning]
    assert "base_model: Qwen/Qwen2.5-VL-7B-Instruct" in export_launch(job, "axolotl").text


def test_a_source_and_its_target_make_one_sequence():
    flags = "--bf16 --per_device_train_batch_size 2 --use_peft --max_source_length 1024 --max_target_length 256"
    assert_reads(f"python a.py --model_name_or_path {MODEL} {flags}", {"seq_len": 1280})


def test_the_closest_plan_has_the_files_own_warnings():
    found = improve_launch("base_model: Qwen/Qwen3-8B\nmystery: 3", {"system.gpu": "t4"})
    assert any("mystery" in warning for warning in found.closest.warnings)


def test_a_model_that_does_not_download_is_asked_for_with_the_cause(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert "HF_HUB_OFFLINE" in import_launch("base_model: someone/unheard-of\nsequence_len: 512").missing["model"]
    named = "base_model: unsloth/Qwen3-8B-unsloth-bnb-4bit\nadapter: lora\nlora_r: 8"
    assert_reads(named, {"frozen_dtype": "nf4"})


def test_beta_alone_is_settled_by_the_path_or_by_the_user():
    text = f"python a.py {TRAINER} --beta 0.1"
    assert "train.objective" in import_launch(text).missing
    assert read(text, name="run_kto.sh")["objective"] == "kto"
    with pytest.raises(InputError, match="ORPO"):
        import_launch(text, name="orpo.sh")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (FACTORY.replace("sft", "dpo") + "pref_loss: simpo", "SIMPO"),
        (FACTORY + "finetuning_type: freeze", "freeze"),
        (AXOLOTL + QLORA + "peft_use_dora: true", "peft_use_dora: DoRA"),
        (f"{SWIFT} --use_dora", "DoRA"),
        (AXOLOTL + "unfrozen_parameters: [lm_head]", "partly frozen"),
        (f"{SWIFT} --tuner_type full --freeze_parameters_ratio 0.5", "partly frozen"),
        (AXOLOTL + QLORA + "lora_modules_to_save: [lm_head, mlp]", "mlp"),
        (FACTORY + "export_dir: merged", "merging"),
        (AXOLOTL + "rl: grpo", "GRPO"),
        (SWIFT.replace("sft", "rlhf --rlhf_type gkd"), "distillation"),
        (TRL.replace("sft", "rloo"), "RLOO"),
        ("axolotl train absent.yml", "out of reach"),
    ],
)
def test_what_is_not_modelled_is_refused(text, words):
    with pytest.raises(InputError, match=words):
        import_launch(text)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (AXOLOTL + QLORA + "lora_target_modules: [q_proj, embed_tokens]", "lora_target_modules"),
        (AXOLOTL + "optimizer: lion_8bit", "lion_8bit"),
        (FACTORY + "deepspeed: ds_z3_config.json", "by its name"),
        (f"python a.py {TRAINER} --spectrum_config_path a.yaml", "spectrum"),
    ],
)
def test_what_may_change_the_forecast_is_named(text, words):
    assert words in " ".join(import_launch(text).warnings)


@pytest.mark.parametrize(
    ("text", "weight_dtype"),
    [
        (AXOLOTL, "bf16"),
        (AXOLOTL + "bf16: false\nfp16: true", "fp32"),
        (f"{SWIFT} --tuner_type full", "bf16"),
        (FACTORY + "finetuning_type: full", "fp32"),
        (TRL, "fp32"),
        (f"{TRL} --dtype auto", "bf16"),
        (f"python a.py {TRAINER}", "fp32"),
        (f"python a.py {TRAINER} --torch_dtype bfloat16", "bf16"),
    ],
)
def test_full_training_has_the_weights_that_the_tool_loads(text, weight_dtype):
    assert predict(import_launch(text, {"system.gpu": "h100"}).complete()).job.train.weight_dtype == weight_dtype


@pytest.mark.parametrize(
    ("text", "modules", "dtype"),
    [
        (
            AXOLOTL + QLORA + "lora_modules_to_save: [embed_tokens, lm_head]\npeft_use_dora: false",
            "embedding head",
            "bf16",
        ),
        (FACTORY + "additional_target: embed_tokens,norm", "embedding norms", "fp32"),
        (f"{TRL} --use_peft --load_in_4bit --lora_modules_to_save lm_head", "head", "bf16"),
    ],
)
def test_modules_that_are_trained_beside_lora_are_read(text, modules, dtype):
    imported = import_launch(text, {"system.gpu": "h100"})
    train = predict(imported.complete()).job.train
    assert (train.modules_to_save, train.modules_to_save_dtype, imported.warnings) == (modules.split(), dtype, [])


def random_job(rng):
    train = {"seq_len": rng.choice((512, 2048)), "global_batch": 16, "autocast": True, "weight_dtype": "bf16"}
    train |= rng.choice([{"optimizer_dtype": "int8"}, {"optimizer_kernel": "fused"}, {"optimizer": "adafactor"}, {}])
    train |= {"attention": rng.choice(("flash", "sdpa", "eager")), "reentrant_checkpointing": rng.random() < 0.5}
    train |= rng.choice(
        [{}, {"fused_kernels": LIGER}, {"objective": "dpo"}, {"objective": "reward"}, {"packing": True}]
    )
    train |= rng.choice([{}, {"lengths": {"mean": 200, "spread": 0.5}, "examples": 1000, "epochs": 2}])
    if rng.random() < 0.6:
        train |= {"lora_rank": 16, "frozen_dtype": rng.choice(("nf4", "bf16")), "lora_dropout": rng.choice((0, 0.1))}
        train |= rng.choice([{}, {"lora_modules": ["q", "v", "down"]}, {"modules_to_save": ["embedding", "head"]}])
    library, zero = rng.choice([(None, 0), ("fsdp2", 2), ("fsdp2", 3), ("deepspeed", 2), ("deepspeed", 3)])
    train |= {"sharding_library": library} | ({"autocast": False} if library == "deepspeed" else {})
    plan = {"zero": zero, "micro_batch": rng.choice((1, 2)), "recompute": rng.choice(("none", "full"))}
    plan |= {"dp_overlap": True, "offload": "parameters" if zero == 3 and rng.random() < 0.3 else None}
    return {
        "model": MODEL,
        "system": {"gpu": "h100", "gpus": 4},
        "software": "transformers",
        "train": train,
        "plan": plan,
    }


@pytest.mark.parametrize("tool", FINETUNERS)
def test_export_then_import_gives_the_same_forecast(tool):
    """A tool may have no key for a choice, and the export then says so. What it does run must export exactly."""
    rng, exact = random.Random(tool), 0
    for _ in range(8):
        job = random_job(rng)
        facts = {"system": job["system"]} | {f"train.{key}": job["train"].get(key) for key in ("lengths", "examples")}
        for is_second in (False, True):
            exported = export_launch(job, tool)
            imported = import_launch(exported.text, facts, name=exported.file_name)
            before, after = predict(job), predict(imported.complete())
            assert (imported.format.partition("-")[0], imported.warnings) == (tool, [])
            if is_second or not any("As written" in warning for warning in exported.warnings):
                figures = [(result.step_time_s, result.peak_memory_gib) for result in (before, after)]
                assert figures[1] == pytest.approx(figures[0], rel=1e-9), exported.text
                exact += not is_second
                break
            job = to_builtins(after.job)
    assert exact or tool == "trl"  # its loss is always chunked


def changed(text, changes):
    return yaml.safe_dump(yaml.safe_load(text) | {change.setting: change.best for change in changes})


def test_a_search_answers_in_the_files_own_keys():
    text, fields = AXOLOTL + "gradient_accumulation_steps: 8\ngradient_checkpointing: true", {"system.gpu": "h100"}
    found = improve_launch(text, fields)
    settings = {change.setting: change.best for change in found.changes}
    assert settings == {"micro_batch_size": 8, "gradient_accumulation_steps": 1, "gradient_checkpointing": False}
    assert predict(import_launch(changed(text, found.changes), fields).job).step_time_s == found.plans[0].step_time_s


@pytest.mark.parametrize("text", [AXOLOTL, FACTORY + "finetuning_type: full\nper_device_train_batch_size: 1"])
def test_each_fix_is_what_the_changed_file_would_run(text):
    text = text.replace(MODEL, "Qwen/Qwen3-8B")
    found = improve_launch(text, {"system.gpu": "l40s"})
    assert not found.plans and any(fix.changes for fix in found.fixes)
    for fix in found.fixes:
        again = predict(import_launch(changed(text, fix.changes), {"system": to_builtins(fix.job.system)}).job)
        assert again.fits and again.step_time_s == pytest.approx(fix.step_time_s)


def test_deepspeed_comes_into_a_file_with_its_json():
    text, fields = AXOLOTL + "fsdp_config: {reshard_after_forward: true}", {"system.gpu": "h100", "system.gpus": 4}
    present = predict(import_launch(text, fields).job)
    other = predict(import_launch(text, fields | {"train.sharding_library": "deepspeed", "plan.zero": 2}).job)
    file = Configuration(text, fields)
    settings = {change.setting: change.best for change in changes_between(file, present, other)}
    assert json.loads(settings["deepspeed"])["zero_optimization"]["stage"] == 2
    assert settings["fsdp_config.reshard_after_forward"] is None
    assert file.imported(settings).job["plan"]["zero"] == 2


def test_a_built_in_name_is_changed_for_another():
    text = f"NPROC_PER_NODE=4 {SWIFT} --tuner_type full --deepspeed zero3_offload"
    [name] = [
        change.best for change in improve_launch(text, {"system.gpu": "h100"}).changes if "deep" in change.setting
    ]
    assert name in ("zero0", "zero1", "zero2")


def warnings_of(text, **fields):
    return " ".join(import_launch(text, {"system.gpu": "h100", **fields}).warnings)


@pytest.mark.parametrize(
    ("more", "wanted"),
    [
        ("min_sample_len: 8\ncurriculum_sampling: true\nrelora: true\nquantize_moe_experts: true", {}),
        ("model_quantization_config: Mxfp4Config\nmodel_quantization_config_kwargs: {dequantize: true}", {}),
        ("optimizer: adamw_torch_4bit", {"optimizer_dtype": "int8"}),
        ("attn_implementation: flex_attention\nflex_attn_compile_kwargs: {mode: default}", {"attention": "flash"}),
        ("fused_attn_kernel: true", {"fused_kernels": ["lora", "rope"]}),
        ("use_ray: true\nray_num_workers: 4", {"gpus": 4, "global_batch": 4}),
        ("use_ray: false\nray_num_workers: 1\nexpert_parallel_size: 1", {"gpus": 1}),
    ],
)
def test_keys_that_are_modelled_or_have_no_cost_do_not_warn(more, wanted):
    assert not warnings_of(AXOLOTL + QLORA + more)
    assert_reads(AXOLOTL + QLORA + more, wanted)


@pytest.mark.parametrize(
    ("more", "named"),
    [
        ("optimizer: muon", "optimizer=muon."),
        ("optimizer: adamw_torch_4bit", "optimizer=adamw_torch_4bit."),  # a byte for each weight of the whole model
        ("use_eaft: true\neaft_k: 20", "memory: use_eaft=True."),
        (QLORA + "lora_target_modules: [q_proj, k_proj, v_proj, o_proj, up_proj, in_proj]", "'in_proj' in lora_target"),
    ],
)
def test_a_key_that_has_a_cost_and_is_not_modelled_is_named(more, named):
    assert named in warnings_of(AXOLOTL + more)


@pytest.mark.parametrize(
    "text", [FACTORY + "use_galore: true", FACTORY + "use_asft_loss: true", AXOLOTL + "expert_parallel_size: 4"]
)
def test_a_key_that_would_change_the_answer_grossly_is_refused(text):
    with pytest.raises(InputError, match="not modelled; remove the key"):
        read(text)


def test_bitsandbytes_skips_the_experts_of_a_checkpoint_that_is_named_for_its_16_bits():
    text = AXOLOTL.replace(MODEL, "someone/Tuned-BF16") + QLORA
    assert read(text, {"model": "qwen3-30b-a3b"}).get("frozen_dtype") is None
    assert read(text + "llama4_linearized_experts: true", {"model": "qwen3-30b-a3b"})["frozen_dtype"] == "nf4"


@pytest.mark.parametrize(("more", "given"), [("context_parallel_size: 2", {}), ("", {"plan.cp": 2})])
def test_a_degree_that_the_tool_has_a_key_for_is_not_said_to_stop_its_launch(more, given):
    result = import_launch(AXOLOTL + more, {"system.gpu": "h100", "system.gpus": 2, **given}).forecast()
    assert result.job.plan.cp == 2 and any("cannot launch" in each for each in result.warnings) == bool(given)
