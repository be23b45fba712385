# No layout fits, so the answer lists fixes: flopcast search examples/nothing-fits.yaml
model: qwen3-30b-a3b
system: {gpu: h100, gpus: 4}
software: megatron
train: {seq_len: 32k, global_batch: 8}
