"""Random jobs for each tool, made only of settings that the tool has."""

from flopcast import import_launch

MODELS = {
    "megatron": """llama-3.2-1b gpt2 mistral-7b qwen2.5-7b qwen3-0.6b nemotron-4-15b mixtral-8x7b qwen3-30b-a3b
        deepseek-v2-lite gpt-oss-20b glm-4.5-air""",
    "torchtitan": "llama-3.1-8b qwen3-8b qwen3-30b-a3b gpt-oss-20b deepseek-v2-lite",
    "deepspeed": "llama-3.2-1b gemma-2-9b gpt2",
    "nanotron": "llama-3.2-1b llama-2-7b qwen2.5-7b mistral-7b",
    "vllm": "llama-3.1-8b qwen3-30b-a3b gpt-oss-20b deepseek-v2-lite gemma-3-27b",
}
MODELS["sglang"] = MODELS["vllm"]
WITH_EXPERTS = ("mixtral", "qwen3-30b", "deepseek", "gpt-oss", "glm")


def random_job(rng, tool):
    pick = lambda *choices: rng.choice(choices)  # noqa: E731
    model = pick(*MODELS[tool].split())
    plan = {"dp": pick(1, 2, 4), "tp": pick(1, 2, 4), "pp": pick(1, 1, 2)}
    job = {"model": model, "system": {"gpu": "b200"}, "software": tool, "plan": plan}
    has_experts = model.startswith(WITH_EXPERTS)
    if tool in ("vllm", "sglang"):
        plan |= (
            {"ep": pick(1, 2, plan["tp"]), "attention_dp": plan["tp"] > 1 and pick(True, False)} if has_experts else {}
        )
        serve = {"input_len": 200, "output_len": 20, "concurrency": 4, "requests": 4, "kv_cache": pick("bf16", "fp8")}
        serve |= {
            "weights": pick("bf16", "fp8", "nvfp4"),
            "max_batch_tokens": pick(None, 256),
            "max_batch_size": pick(2, 64),
        }
        return job | {"serve": serve | pick({}, {}, {"draft_tokens": 2, "draft_acceptance": 0.7})}

    plan |= {"cp": pick(1, 1, 2), "micro_batch": pick(1, 2), "recompute": pick("none", "selective", "full")}
    plan |= {"pp": pick(1, 1, 2, 4)} | ({"ep": pick(1, 2, 4)} if has_experts else {})
    train = {"seq_len": 1024, "global_batch": 32}
    is_split = plan["tp"] > 1 and (tool == "torchtitan" or has_experts or pick(True, False))
    plan |= {"sequence_parallel": is_split, "tp_overlap": is_split and pick(True, False)}
    chunks = {"virtual_stages": pick(1, 2, 3) if plan["pp"] > 1 else 1}
    match tool:
        case "megatron":
            plan |= chunks | {"zero": pick(0, 1, 1, 2, 3), "cp_style": pick("ring", "all-to-all", "all-gather")}
            plan["dp_overlap"] = plan["zero"] > 1 or pick(True, False)
            plan |= pick({}, {}, {"offload": "optimizer"}, {"shard_group": 2}, {"ep_overlap": has_experts})
            plan |= {"recompute_layers": pick(None, 6)} if plan["recompute"] == "full" else {}
            train |= {"precision": pick("bf16", "fp16", "fp8-tensorwise", "fp8-blockwise", "mxfp8")}
            train |= {"dropout": pick(True, False), "fused_cross_entropy": pick(True, False)}
            half = "fp16" if train["precision"] == "fp16" else "bf16"
            train |= pick({}, {"grad_dtype": half}, {"optimizer_dtype": "bf16"}, {"attention": "unfused"})
        case "torchtitan":
            plan |= chunks | {"zero": pick(0, 2, 3, 3), "cp_style": "all-gather", "dp_overlap": True}
            plan |= pick({}, {}, {"offload": "parameters"}, {"shard_group": 2})
            train |= {"precision": pick("bf16", "bf16", "mxfp8", "fp8-tensorwise", "fp8-rowwise")}
            train |= {"compiled": pick(True, False)}
            train |= {} if train["precision"].startswith("fp8") else {"loss_chunks": pick(None, 8)}
        case "deepspeed":
            plan |= {"zero": pick(0, 1, 2, 3), "cp_style": "all-to-all", "dp_overlap": pick(True, False), "pp": 1}
            plan |= {"sequence_parallel": False, "tp_overlap": False, "offload": pick(None, "optimizer", "parameters")}
            train |= {"precision": pick("bf16", "fp16"), "grad_dtype": pick(None, "fp32")}
        case "nanotron":  # which cuts a pipeline by a rule of its own
            plan |= {"zero": (zero := pick(0, 1)), "dp_overlap": zero == 0, "pp": 1}
    return job | {"train": train}


def read_back(exported, job, tool):
    """With only those facts added that no file of the tool can hold."""
    fields = {"system.gpu": job["system"]["gpu"]}
    plan = job["plan"]
    if tool in ("deepspeed", "vllm", "sglang"):
        fields["system.gpus"] = plan["dp"] * plan["tp"] * plan["pp"] * plan.get("cp", 1)
    if tool == "deepspeed":
        fields |= {"model": job["model"], "train.seq_len": job["train"]["seq_len"], "plan.recompute": plan["recompute"]}
    if serve := job.get("serve"):
        load = ("input_len", "output_len", "concurrency", "requests", "draft_acceptance")
        fields |= {f"serve.{name}": serve[name] for name in load if name in serve}
        fields |= {"model": job["model"]} if "${MODEL" in exported.text else {}
    return import_launch(exported.text, fields, name=exported.file_name).complete()
