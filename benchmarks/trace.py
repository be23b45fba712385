"""Trace Llama 3.1 70B from transformers, both passes, in a fresh process on one core. Compare it with the preset.

pip install '.[torch]' transformers
python benchmarks/trace.py

Exits 1 if a target is missed.
"""

import json
import sys
import time

from harness import Figure, process, report, use_one_core

import flopcast

SEQ_LEN = 8192
CONFIG = {
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 131072,
}


def forecast(model: object, gpus: int, **plan: object) -> flopcast.Prediction:
    train = {"seq_len": SEQ_LEN, "global_batch": gpus}
    return flopcast.predict({"model": model, "system": {"gpu": "h100-sxm", "gpus": gpus}, "train": train, "plan": plan})


def traced() -> dict[str, float]:
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    with torch.device("meta"):
        model = LlamaForCausalLM(LlamaConfig(**CONFIG)).to(torch.bfloat16)
        tokens = torch.empty(1, SEQ_LEN, dtype=torch.long)
    started_s = time.perf_counter()
    trace = flopcast.trace_torch(model, tokens, labels=tokens, backward=True)
    result = trace.predict("h100-sxm", software="megatron")
    seconds = time.perf_counter() - started_s

    alone = forecast("llama-3.1-70b", 1)
    own, as_job = (forecast(each, 512, pp=8, zero=1, recompute="full") for each in ("llama-3.1-70b", trace))
    return {
        "seconds": seconds,
        "unpriced": len(trace.unpriced),
        "flops": trace.matmul_flops / (alone.model_flops_per_token * SEQ_LEN),
        "time": result.time_s / (alone.step_time_s - alone.step_breakdown_s["optimizer"]),
        "step": as_job.step_time_s / own.step_time_s,
        "memory": as_job.peak_memory_gib / own.peak_memory_gib,
    }


def main() -> int:
    use_one_core()
    run = process([sys.executable, __file__, "--child"])
    found = json.loads(run.output)
    off = {name: 100 * abs(ratio - 1) for name, ratio in found.items()}
    return report(
        [
            Figure("Llama 70B: the whole process, imports included, s", run.wall_s, under=20),
            Figure("Llama 70B: tracing and pricing alone, s", found["seconds"]),
            Figure("Llama 70B: peak memory of the process, GB", run.peak_bytes / 1e9, under=2),
            Figure("Ops without a rule", found["unpriced"], under=1),
            Figure("Off the preset: matmul FLOPs, %", off["flops"], under=1),
            Figure("Off the preset: time of both passes, %", off["time"], under=10),
            Figure("Off the preset: step time of a job on 512 GPUs, %", off["step"], under=10),
            Figure("Off the preset: peak memory of that job, %", off["memory"]),
        ]
    )


if __name__ == "__main__":
    sys.exit(print(json.dumps(traced())) if "--child" in sys.argv else main())
