"""Each tool's configuration as a job. Expected values follow from the tools' own rules, worked by hand."""

import json

import pytest

from flopcast import InputError, describe_model, import_launch, predict

GPT = "--num-layers 24 --hidden-size 1024 --num-attention-heads 16 --max-position-embeddings 1024 --vocab-size 50304"
MEGATRON = f"{GPT} --seq-length 1024 --micro-batch-size 2 --bf16"
LOAD = {"serve.input_len": 100, "serve.output_len": 10}


def imported(text, gpus=8, **fields):
    fields = {name.replace("__", "."): value for name, value in fields.items()}
    return import_launch(text, {"system.gpu": "h200", "system.gpus": gpus, **fields})


def holds(part, **expected):
    assert {name: part.get(name) for name in expected} == expected


def test_samples_read_as_expected(shared):
    folder = shared / "samples/launch"
    rows = [json.loads(line) for line in (folder / "expected.jsonl").read_text().splitlines()]
    assert len(rows) == 16
    for row in rows:
        text, given, expected = (folder / row["file"]).read_text(), row["given"], row["job"]
        for section, part in row.get("from_file_alone", {}).items():
            alone = import_launch(text).job[section]
            assert alone == part or part.items() <= alone.items()
        facts = {"system.gpu": True, "system.gpus": "gpus" in given}
        if row["format"] == "deepspeed-json":
            facts |= dict.fromkeys(("model", "train.seq_len", "train.precision", "train.global_batch"), True)
            facts["plan.micro_batch"] = True
        facts |= dict.fromkeys(LOAD, "workload" in given)
        assert set(import_launch(text).missing) == {name for name, is_asked in facts.items() if is_asked}, row["file"]
        if "vocab_size" in given:  # GPT-3's preset has the size that Megatron pads to, 2 % more
            assumed = import_launch(text).job["model"]["vocab_size"]
            assert 1 <= assumed / expected["model"]["vocab_size"] < 1.02, row["file"]
            facts["model.vocab_size"] = True

        known = {
            f"{a}.{b}": v for a in ("model", "system", "train", "serve", "plan") for b, v in expected.get(a, {}).items()
        }
        known |= {"system.gpus": given.get("gpus"), "model": expected["model"]}
        extra = {"plan.recompute": "recompute", "train.attention": "attention", "serve.concurrency": "workload"}
        names = [name for name, is_asked in facts.items() if is_asked] + [
            name for name in extra if extra[name] in given
        ]
        result = import_launch(text, {name: known[name] for name in names}, name=row["file"])
        job = predict(result.complete()).to_dict()["job"]
        assert (result.format, job["software"]) == (row["format"], expected["software"])
        for section in ("system", "train", "serve", "plan"):
            wanted = {k: v for k, v in expected.get(section, {}).items() if k != "gpus_per_node" or v == 8}
            assert wanted.items() <= job.get(section, {}).items(), row["file"]
        ours, theirs = describe_model(job["model"]), describe_model(expected["model"])
        for count in ("active_parameters", "kv_bytes_per_token"):
            assert ours[count] == theirs[count], row["file"]
        assert ("offload" in job["plan"]) == ("not_in_schema" in row)
    with pytest.raises(InputError, match="ep 8"):
        imported((folder / "megatron_mixtral_8x7b.txt").read_text(), 8, model__vocab_size=32000)


def test_megatron_defaults():
    job = imported(MEGATRON).job
    holds(job["model"], model_type="gpt2", n_inner=4096)
    holds(job["train"], global_batch=16, grad_dtype="fp32", dropout=True, fused_cross_entropy=False)
    holds(job["plan"], dp=8, zero=0, dp_overlap=False, recompute="none")
    llama = "--swiglu --disable-bias-linear --normalization RMSNorm --position-embedding-type rope --num-query-groups 4"
    # 4 x 1024 x 2 / 3, down to a multiple of 64; and the groups need their switch.
    holds(imported(f"{MEGATRON} {llama}").job["model"], intermediate_size=2688, num_key_value_heads=16)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--num-layers-per-virtual-pipeline-stage 2", {"virtual_stages": 3, "schedule": "interleaved"}),
        ("--decoder-first-pipeline-num-layers 5 --decoder-last-pipeline-num-layers 3", {"stage_layers": [5, 8, 8, 3]}),
        ("--pipeline-model-parallel-layout 'Et*2|(tttt|)*5,tt|L'", {"stage_layers": [6, 8, 6, 4], "virtual_stages": 2}),
        (
            "--num-virtual-stages-per-pipeline-rank 2 --recompute-granularity full --recompute-method block "
            "--recompute-num-layers 2",
            {"recompute": "full", "recompute_layers": 4},
        ),
    ],
)
def test_megatron_pipelines(flags, expected):
    text = f"{MEGATRON} --global-batch-size 64 --pipeline-model-parallel-size 4 {flags}"
    holds(imported(text).job["plan"], **expected)


def test_unmodelled_options_are_listed_but_logging_and_paths_are_not():
    (warning,) = imported(f"{MEGATRON} --tp-comm-bootstrap mpi --brand-new --log-interval 5 --save x --lr 1").warnings
    assert warning.endswith(": --tp-comm-bootstrap mpi, --brand-new.")


def test_gpus_come_from_the_launcher_and_from_slurm():
    text = f"#SBATCH --nodes=4\nsrun bash -c 'torchrun --nnodes $SLURM_NNODES --nproc-per-node=4 train.py {MEGATRON}'"
    holds(imported(text, None).job["system"], gpus=16, gpus_per_node=4)
    assert "system.gpus" in imported(text.replace("#SBATCH", "#"), None).missing


def test_a_changed_degree_refills_dp_and_keeps_the_batch():
    job = imported(MEGATRON, plan__tp="2").job
    assert (predict(job).job.plan.dp, job["train"]["global_batch"]) == (4, 16)


NEMO = """
trainer: {num_nodes: 2, devices: 8, precision: bf16-mixed}
model:
  mcore_gpt: true
  num_layers: 24
  hidden_size: 1024
  ffn_hidden_size: ${multiply:4, ${.hidden_size}}
  num_attention_heads: 16
  encoder_seq_length: 2048
  max_position_embeddings: ${.encoder_seq_length}
  micro_batch_size: 1
  global_batch_size: 64
  tensor_model_parallel_size: 2
  optim: {name: distributed_fused_adam}
"""
NANOTRON = """
model: {model_config: {num_hidden_layers: 8, hidden_size: 1024, intermediate_size: 4096, num_attention_heads: 16}}
parallelism: {dp: 2, tp: 2, pp: 2}
tokens: {sequence_length: 1024, micro_batch_size: 2, batch_accumulation_per_replica: 4}
"""
TORCHTITAN = """
[model]
name = "llama3"
flavor = "8B"
[parallelism]
data_parallel_replicate_degree = 2
pipeline_parallel_degree = 4
"""
ACCELERATE = """
distributed_type: FSDP
mixed_precision: bf16
num_machines: 2
num_processes: 16
fsdp_config: {fsdp_sharding_strategy: HYBRID_SHARD, fsdp_activation_checkpointing: true}
"""


def test_nemo():
    result = imported(NEMO, None)
    assert list(result.missing) == ["model.vocab_size"]
    holds(result.job["model"], n_inner=4096, n_positions=2048)
    holds(result.job["plan"], dp=8, zero=1, dp_overlap=True)


def test_nanotron_cuts_its_pipeline_by_weights():
    # A layer has 16.8M weights and the head 32.8M: half of all 167M is passed with the fifth layer.
    job = imported(NANOTRON, None).job
    holds(job["plan"], stage_layers=[5, 3], schedule="gpipe", sequence_parallel=False)
    assert job["train"]["global_batch"] == 16


def test_torchtitan_defaults():
    job = imported(TORCHTITAN, 32).job
    # 32 layers, the embedding and the head are 34 units: 9, 9, 8, 8. Its default recomputes every second layer.
    holds(job["plan"], dp=8, shard_group=4, micro_batch=1, stage_layers=[8, 9, 8, 7], recompute_layers=4)
    holds(job["train"], seq_len=2048, global_batch=64)


def test_torchtitan_flags_go_over_its_file_or_its_named_config(tmp_path):
    (tmp_path / "a.toml").write_text(TORCHTITAN)
    text = "NGPU=16 CONFIG_FILE=a.toml ./run_train.sh --parallelism.pipeline-parallel-degree 1 --compile.enable"
    job = import_launch(text, folder=tmp_path).job
    assert (job["plan"]["dp"], job["plan"]["micro_batch"], job["train"]["compiled"]) == (16, 8, True)
    with pytest.raises(InputError, match="out of reach"):  # without a folder, no file is looked at
        import_launch(text.replace("a.toml", str(tmp_path / "a.toml")))
    text = "torchrun --nproc_per_node=8 -m torchtitan.train --module llama3 --config llama3_70b"
    holds(import_launch(f"{text} activation-checkpoint:none").job["plan"], tp=8, micro_batch=8, recompute="none")


def test_accelerate():
    result = imported(ACCELERATE, None)
    assert set(result.missing) == {"model", "train.seq_len", "train.global_batch", "plan.micro_batch"}
    holds(result.job["plan"], dp=16, zero=3, shard_group=8, recompute="full")


def test_the_trainers_flags_fill_deepspeeds_auto():
    config = '{"train_batch_size": "auto", "bf16": {"enabled": "auto"}, "zero_optimization": {"stage": $STAGE}}'
    flags = "--per_device_train_batch_size 2 --gradient_accumulation_steps 3 --bf16 True --model_max_length 512"
    launch = f"deepspeed --num_gpus 4 train.py --deepspeed ds.json --model_name_or_path Qwen/Qwen3-0.6B {flags}"
    job = imported(f"STAGE=3\ncat <<E > ds.json\n{config}\nE\n{launch} --gradient_checkpointing", None).complete()
    holds(job["train"], global_batch=24, precision="bf16", seq_len=512)
    holds(job["plan"], zero=3, dp_overlap=True, recompute="full")


@pytest.mark.parametrize(
    ("text", "plan", "serve"),
    [
        ("vllm serve Qwen/Qwen3-8B -tp 2 -dp 2 --max-model-len 8k", {"dp": 2, "tp": 2}, {"max_model_len": 8000}),
        ("vllm serve Qwen/Qwen3-8B-AWQ --tensor-parallel 2", {"tp": 2}, {"weights": "int4", "max_model_len": 40960}),
        (
            "model: openai/gpt-oss-20b\ndata-parallel-size: 2",
            {"tp": 2, "ep": 1, "attention_dp": True},
            {"weights": "mxfp4"},
        ),
        ("docker run --gpus all vllm/vllm-openai:latest --model Qwen/Qwen3-8B -q fp8", {"tp": 1}, {"weights": "fp8"}),
        (
            "python -m sglang.launch_server --model Qwen/Qwen3-30B-A3B --tp 4 --dp 4 --ep 2 --enable-dp-attention",
            {"dp": 1, "tp": 4, "expert_tp": 2, "attention_dp": True},
            {"max_batch_tokens": 2048},
        ),
        (
            "sglang serve --model-path Qwen/Qwen3-8B --dp-size 2 --mem-fraction-static .7",
            {"dp": 2},
            {"gpu_memory_utilization": 0.7},
        ),
    ],
)
def test_engines(text, plan, serve):
    job = imported(text, None, **LOAD).complete()
    holds(job["plan"], **plan)
    holds(job["serve"], **serve)


def test_a_checkpoints_folder_tells_its_format(tmp_path):
    config = {"model_type": "llama", "hidden_size": 4096, "num_hidden_layers": 2}
    (tmp_path / "config.json").write_text(json.dumps(config | {"quantization_config": {"quant_method": "gptq"}}))
    job = imported(f"vllm serve {tmp_path}", None, **LOAD).complete()
    assert (job["model"]["num_hidden_layers"], job["serve"]["weights"]) == (2, "int4")
    assert "model" in imported("vllm serve /models/ours", None, **LOAD).missing


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("echo --hello", "no launch configuration"),
        ('FROM vllm/vllm-openai\nCMD ["--max-num-seqs", "2"]', "no launch configuration"),
        (f"{MEGATRON} --hybrid-override-pattern MKM*", "--hybrid-override-pattern.*--model"),
        (f"{MEGATRON} --num-experts 8", "no family.*MLP without a gate"),
        (f"{MEGATRON} --tensor-model-parallel-size two", "--tensor-model-parallel-size: 'two' is not a number"),
        (f'X="\ntorchrun a.py {MEGATRON}', "line 1: a closing"),
    ],
)
def test_what_cannot_be_read_is_refused(text, reason):
    with pytest.raises(InputError, match=reason):
        imported(text)


LLAMA_8B = (
    "--num-layers 32 --hidden-size 4096 --ffn-hidden-size 14336 --num-attention-heads 32 --group-query-attention "
    "--num-query-groups 8 --swiglu --normalization RMSNorm --position-embedding-type rope --disable-bias-linear "
    "--untie-embeddings-and-output-weights --seq-length 4096 --micro-batch-size 1 --global-batch-size 8 --bf16"
)


@pytest.mark.parametrize(
    ("flags", "vocab"),
    [
        ("--tokenizer-model meta-llama/Llama-3.1-8B", 128256),
        ("--tokenizer-model /models/Mistral-7B-v0.1/tokenizer.model", 32000),
        ("--num-experts 8 --moe-router-topk 2", 32000),  # only Mixtral has these shapes
    ],
)
def test_a_tokenizers_name_or_a_presets_shapes_settle_the_vocabulary(flags, vocab):
    result = imported(f"{LLAMA_8B} {flags}", 8)
    assert result.job["model"]["vocab_size"] == vocab
    assert any(note.startswith(f"model.vocab_size: {vocab} (as in") for note in result.assumed)


def test_shapes_that_presets_share_do_not_settle_the_vocabulary():
    way = imported(LLAMA_8B, 8).missing["model.vocab_size"]
    assert all(part in way for part in ("32000", "128256", "--set model.vocab_size=N"))
