"""The same launch in the many ways that people write it."""

import random

import pytest

from flopcast import import_launch

GPT = "--num-layers 4 --hidden-size 512 --num-attention-heads 8 --seq-length 512 --micro-batch-size 2 --bf16"
QWEN = "Qwen/Qwen3-30B-A3B"
TRAINER = "train.py --per_device_train_batch_size 2 --gradient_accumulation_steps 4"


def part(text, name, fields=None, **more):
    return import_launch(text, fields, **more).job[name]


def flag_groups(text):
    start, *flags = text.replace("\\\n", " ").split("--")
    return start, [f"--{each.strip()}" for each in flags]


@pytest.mark.parametrize(
    "name",
    ["megatron_gpt3_175b", "megatron_llama3_8b_fp8", "megatron_mixtral_8x7b", "vllm_deepseek_r1_dp8_ep"],
)
def test_a_samples_flags_may_be_written_in_any_way(shared, name):
    text = (shared / f"samples/launch/{name}.txt").read_text()
    (start, flags), expected = flag_groups(text), import_launch(text)
    random.Random(0).shuffle(flags)
    start, joined = start.strip() or "python pretrain_gpt.py", " ".join(flags)
    forms = [
        f"{start} " + " \\\r\n  ".join(each.replace(" ", "=", 1) for each in flags),
        f"{start} "
        + " ".join("--" + "".join([a[2:].replace("-", "_"), *b]) for a, *b in (f.partition(" ") for f in flags)),
        "A=(\n" + " # --fp16\n".join(flags) + f'\n)\n{start} "${{A[@]}}" 2>&1 | tee log',
        f'run() {{ {start} "$@"; }}\nrun {joined} &',
    ]
    for form in forms:
        again = import_launch(form)
        assert (again.job, again.missing) == (expected.job, expected.missing), form


@pytest.mark.parametrize(
    ("launcher", "gpus"),
    [
        ("torchrun --nnode=4 --nproc 8 a.py", 32),
        ("python -m torch.distributed.run --nnodes 2 --nproc_per_node 8 -m pretrain", 16),
        ("#SBATCH --ntasks-per-node=8 --nodes=2\nsrun python a.py", 16),
        ("#SBATCH -N2\n#SBATCH --ntasks-per-node 4\nsrun python a.py", 8),
        ("#SBATCH -N 2\nsrun -N 4 --ntasks-per-node=8 python a.py", 32),
        ("#SBATCH --ntasks-per-node=8\nsrun python a.py", None),  # sbatch's own flags give the nodes
        ("deepspeed --hostfile hosts --num_gpus 8 a.py", None),
        ("torchrun --nproc_per_node 8 $RENDEZVOUS a.py", None),
    ],
)
def test_gpus_are_counted_or_asked_for(launcher, gpus):
    assert part(f"{launcher} {GPT}", "system").get("gpus") == gpus


@pytest.mark.parametrize(
    "text",
    [
        f"vllm serve --enable-expert-parallel {QWEN} -tp 2",
        f"vllm serve -tp 2 {QWEN} --enable-expert-par",
        f"docker run vllm/vllm-openai:latest -tp 2 -ep --model {QWEN}",
        f"$ vllm serve {QWEN} \\\n> -tp 2 \\\n> -ep",
        f"services:\n  a:\n    image: vllm/vllm-openai\n    command: >\n      --model {QWEN}\n      -tp 2 -ep\n",
        f"a: 1\n---\ncontainers:\n- image: vllm/vllm-openai:v1\n  args: [--model={QWEN}, -tp, 2, -ep]\n",
        f"containers:\n- image: ours\n  command: [sh, -c]\n  args: ['T=2; vllm serve \"{QWEN}\" -tp $T -ep']\n",
    ],
)
def test_an_engines_command_wherever_it_stands(text):
    job = import_launch(text).job
    assert (job["model"]["num_hidden_layers"], job["plan"]["tp"], job["plan"]["ep"]) == (48, 2, 2)


@pytest.mark.parametrize(
    ("checkpoint", "weights"), [("a/b-GPTQ-Int8 -q gptq", "int8"), ("a/b-bnb-4bit", "int4"), ("b-Q4_K_M.gguf", None)]
)
def test_a_quantised_checkpoint_is_not_taken_for_16_bits(checkpoint, weights):
    assert part(f"vllm serve {checkpoint}", "serve", {"model": "qwen3-8b"}).get("weights") == weights


def test_accelerates_flags_override_its_file(tmp_path):
    file = "distributed_type: FSDP\nmixed_precision: bf16\nnum_processes: 8\nfsdp_config: {fsdp_sharding_strategy: 1}"
    (tmp_path / "a.yaml").write_text(file)
    (tmp_path / "ds.json").write_text('{"zero_optimization": {"stage": 1}}')
    flags = "--mixed_precision fp16 --fsdp_sharding_strategy SHARD_GRAD_OP --fsdp_offload_params true --num_processes 4"
    for start in ("--config_file a.yaml", "--use_fsdp"):
        job = import_launch(f"accelerate launch {start} {flags} {TRAINER}", folder=tmp_path).job
        assert (job["train"]["precision"], job["train"]["global_batch"]) == ("fp16", 2 * 4 * 4)
        assert (job["plan"]["zero"], job["plan"]["offload"]) == (2, "parameters")
    text = f"accelerate launch --config_file a.yaml {TRAINER} --deepspeed ds.json"
    assert part(text, "plan", folder=tmp_path)["zero"] == 1


def test_megatron_deepspeed_has_defaults_of_its_own():
    text = f"{GPT} --deepspeed --swiglu --vocab-size 1000 --num-experts 8 --moe-expert-parallel-size 4"
    job = import_launch(text).job
    assert (job["model"]["num_experts_per_tok"], job["model"]["mlp_only_layers"]) == (1, [0, 2])
    assert (job["plan"]["ep"], job["train"]["attention"]) == (4, "unfused")
    assert part(f"{text} --use-flash-attn-v2", "train")["attention"] == "flash"


def test_nemos_window():
    sizes = "num_layers: 2, hidden_size: 512, num_attention_heads: 8, mcore_gpt: true, activation: swiglu"
    assert part(f"model: {{{sizes}, window_size: [255, 0]}}", "model")["sliding_window"] == 256


def test_a_vocabulary_from_the_command_line_is_a_number():
    assert part(GPT, "model", {"model.vocab_size": "32000"})["vocab_size"] == 32000


@pytest.mark.parametrize(
    ("text", "fields", "words"),
    [
        (f"export NVTE_FLASH_ATTN=0\npython a.py {GPT}", {}, "NVTE_FLASH_ATTN=0"),
        (f"TP=2\npython a.py {GPT} --tensor-model-parallel-size $TP", {"env.TP": 4}, "env.TP has no effect"),
        (f'A="--max-num-seqs 2"\nvllm serve {QWEN} "$A"', {}, "'--max-num-seqs 2' is not read"),
        (f"vllm serve {QWEN} \u2014max-num-seqs 2", {}, "check its dashes"),
        (f"vllm serve {QWEN} --compilation-config 0", {}, "--compilation-config 0"),
        ("vllm serve /ours --dtype bfloat16", {"model": "deepseek-v3"}, "published in fp8"),
        (
            '{"train_batch_size": 64, "train_micro_batch_size_per_gpu": 2, "gradient_accumulation_steps": 2}',
            {"system.gpus": 8},
            "DeepSpeed would refuse",
        ),
    ],
)
def test_what_would_mislead_is_said(text, fields, words):
    assert words in " ".join(import_launch(text, fields).warnings)
