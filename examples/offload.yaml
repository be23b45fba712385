# The optimizer on the host: flopcast run examples/offload.yaml
model: llama-3.1-8b
system: {gpu: h100, gpus: 2}
software: deepspeed
train: {seq_len: 4k, global_batch: 32}
plan: {zero: 2, offload: optimizer, recompute: full}
