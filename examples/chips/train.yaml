# Training on a derived chip: flopcast search examples/chips/train.yaml
model: llama-3.1-8b
system: {gpu: h100.yaml, gpus: 32}
train: {seq_len: 8k, global_batch: 64, tokens: 100B}
