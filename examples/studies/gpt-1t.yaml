# The job of docs/study.md: flopcast whatif examples/studies/gpt-1t.yaml
model: gpt-1t
system: {gpu: b200, gpus: 8192}
train: {seq_len: 2k, global_batch: 4096}
