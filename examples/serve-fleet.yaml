# The cheapest fleet of H100 or H200 within limits on p90: flopcast search examples/serve-fleet.yaml --top 2
model: llama-3.1-70b
system: {gpu: h100, usd_per_gpu_hour: 2.5}
serve:
  input_len: 2k
  output_len: 256
  length_spread: 0.5
  rate: 20
  weights: fp8
  max_ttft_s: 1s
  max_tpot_s: 30ms
  limits_on: p90
  other_gpus: [{gpu: h200, usd_per_gpu_hour: 3.5}]
