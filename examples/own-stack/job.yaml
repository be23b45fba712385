# A job on a software profile of your own.
model: llama-3.1-8b
system: {gpu: h200, gpus: 32}
software: our-trainer.toml
train: {seq_len: 8k, global_batch: 64}
plan: {zero: 3, dp_overlap: true}
