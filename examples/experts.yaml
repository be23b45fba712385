# Experts spread over two nodes: flopcast run examples/experts.yaml
model: qwen3-30b-a3b
system: {gpu: h100, gpus: 32}
software: megatron
train: {seq_len: 4k, global_batch: 256, expert_imbalance: 1.2}
plan: {ep: 16, zero: 1, dp_overlap: true, ep_overlap: true, pp: 2, virtual_stages: 4}
