# Mamba layers with a few of attention: flopcast run examples/hybrid.yaml
model: nemotron-h-56b
system: {gpu: h100, gpus: 64}
software: megatron
train: {seq_len: 8k, global_batch: 128}
plan: {tp: 8, sequence_parallel: true, zero: 1, dp_overlap: true, pp: 2}
