# Serving on a derived chip: flopcast search examples/chips/serve.yaml
model: llama-3.1-8b
system: {gpu: h100.yaml}
serve: {input_len: 1k, output_len: 256, concurrency: 64, requests: 256}
plan: {tp: 1, pp: 1}
