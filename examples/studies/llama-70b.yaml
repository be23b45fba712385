# A job with its plan left open: flopcast whatif examples/studies/llama-70b.yaml
model: llama-3.1-70b
system: {gpu: h100-sxm, gpus: 512, usd_per_gpu_hour: 2.5}
train: {seq_len: 8k, batch_tokens: 4M, tokens: 15T}
