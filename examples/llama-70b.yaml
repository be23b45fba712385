# One fixed plan: flopcast run examples/llama-70b.yaml
model: llama-3.1-70b
system: {gpu: h100-sxm, gpus: 512, scale_out: infiniband, scale_out_gbps_per_gpu: 400, usd_per_gpu_hour: 2.5}
software: megatron
train: {seq_len: 8k, global_batch: 512, tokens: 15T}
plan:
  tp: 4
  pp: 4
  cp: 2
  virtual_stages: 5
  micro_batch: 1
  zero: 1
  sequence_parallel: true
  tp_overlap: true
  dp_overlap: true
