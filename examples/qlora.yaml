# Adapters on 4-bit weights, on one GPU: flopcast run examples/qlora.yaml
model: llama-3.1-70b
system: {gpu: h100, gpus: 1}
software: fsdp
train: {seq_len: 2k, global_batch: 16, lora_rank: 16, frozen_dtype: nf4, loss_chunks: 8}
plan: {recompute: full}
