model: qwen3-8b
system:
  gpu: h100
  usd_per_gpu_hour: 2.5
serve:
  input_len: 2048
  output_len: 256
  hourly_rates: [12, 250, 1200.5, 0, 40]
  max_ttft_s: 1.5
