# Step time over domain size x GPU count: flopcast sweep examples/studies/domain-map.yaml -o domain.csv
model: gpt-1t
system: {gpu: b200}
train: {seq_len: 2k, global_batch: 4096}
sweep:
  grid:
    system.gpus: 1k..16k
    system.nvlink_domain: 4..128
