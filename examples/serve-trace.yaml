# Your own arrivals and lengths: flopcast run examples/serve-trace.yaml
model: qwen3-30b-a3b
system: {gpu: h200}
serve: {trace: serve-trace.csv, prefix_hit_rate: 0.3}
