# 64 users at once: flopcast whatif examples/studies/chat.yaml
model: llama-3.1-70b
system: {gpu: h200, usd_per_gpu_hour: 3.5}
serve: {input_len: 2k, output_len: 256, concurrency: 64, weights: fp8}
