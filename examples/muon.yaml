# Muon in place of Adam: flopcast run examples/muon.yaml
model: llama-3.1-8b
system: {gpu: h100, gpus: 16}
software: megatron
train: {seq_len: 4k, global_batch: 256, optimizer: muon}
plan: {tp: 2, sequence_parallel: true, zero: 1, dp_overlap: true}
