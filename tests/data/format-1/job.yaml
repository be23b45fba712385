# yaml-language-server: $schema=../../../docs/job.schema.json
format_version: 1
model: llama-3.1-8b
system: {gpu: hardware.toml, gpus: 16, scale_out: roce, usd_per_gpu_hour: 2.5}
software: profile.toml
calibration: calibration.json
train: {seq_len: 8k, batch_tokens: 1M, tokens: 1T, precision: bf16}
plan: {tp: 2, pp: 2, micro_batch: 1, zero: 1, recompute: selective, sequence_parallel: true}
