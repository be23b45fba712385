# Published training runs, which `flopcast validate` scores when it is given no file. It is also an example of the
# format: in each document, `job` holds what the runs share, and a run adds or replaces fields section by section.
# The runs are evenly spaced rows of larger tables, chosen without regard to their forecasts. The figures belong to
# those named under `credit`, and are second-hand. Settings that a source does not state are under `assumed`.

suite: narayanan-2021
credit: NVIDIA, on Selene. Narayanan et al. 2021, Tables 1 and 2; times follow from the published TFLOP/s
assumed: Dropout is on. Without a pipeline, DDP overlaps. ZeRO-3 prefetches and recomputes in full
job:
  system: {gpu: a100-sxm-80gb}
  software: megatron-2021
  train: {seq_len: 2048, precision: fp16, attention: unfused, dropout: true}
  plan: {recompute: full}
runs:
  - id: narayanan-2021/3.6b
    job:
      model: {base: gpt3-175b, n_embd: 3072, n_layer: 30, n_head: 32}
      train: {global_batch: 512}
      plan: {dp: 32, tp: 2, micro_batch: 16, dp_overlap: true}
    measured: {step_time_s: 3.697}
  - id: narayanan-2021/145b
    job:
      model: {base: gpt3-175b, n_layer: 80}
      train: {global_batch: 2304}
      plan: {dp: 24, tp: 8, pp: 8, virtual_stages: 2, micro_batch: 2}
    measured: {step_time_s: 24.82}
  - id: narayanan-2021/530b
    job: {model: gpt-530b, train: {global_batch: 2520}, plan: {dp: 9, tp: 8, pp: 35, virtual_stages: 3}}
    measured: {step_time_s: 54.08}
  - id: narayanan-2021/175b-zero3
    job:
      model: gpt3-175b
      software: deepspeed
      train: {global_batch: 1536}
      plan: {dp: 384, micro_batch: 4, zero: 3, dp_overlap: true}
    measured: {step_time_s: 81.58}
  - id: narayanan-2021/530b-zero3
    job: {model: gpt-530b, software: deepspeed, train: {global_batch: 2240}, plan: {dp: 2240, zero: 3, dp_overlap: true}}
    measured: {step_time_s: 183.7}
---
suite: korthikanti-2022
credit: NVIDIA, on Selene. Korthikanti et al. 2022, Table 5
assumed: Dropout is on
job:
  system: {gpu: a100-sxm-80gb}
  software: megatron-2021
  train: {seq_len: 2048, precision: fp16, attention: unfused, dropout: true}
  plan: {tp: 8, recompute: full}
runs:
  - id: korthikanti-2022/175b-full
    job: {model: gpt3-175b, train: {global_batch: 64}, plan: {pp: 8, virtual_stages: 3}}
    measured: {step_time_s: 18.13}
  - id: korthikanti-2022/530b-full
    job: {model: gpt-530b, train: {global_batch: 280}, plan: {pp: 35, virtual_stages: 3}}
    measured: {step_time_s: 49.05}
  - id: korthikanti-2022/1t-selective
    job: {model: gpt-1t, train: {global_batch: 512}, plan: {pp: 64, recompute: selective, sequence_parallel: true}}
    measured: {step_time_s: 71.49}
---
suite: dgxc
credit: NVIDIA, on DGX H100. NVIDIA/dgxc-benchmarking, releases 25.02 and 25.04
assumed: FP8 scales per tensor. Context parallelism is a ring. Release 25.04 keeps the settings of 25.02
job:
  system: {gpu: h100-sxm}
  software: megatron
  train: {seq_len: 8192, precision: fp8-tensorwise, grad_dtype: bf16, fused_cross_entropy: true}
  plan: {zero: 1, sequence_parallel: true, tp_overlap: true, dp_overlap: true}
runs:
  - id: dgxc/llama-405b-1152
    job:
      model: {base: llama-3.1-405b, num_key_value_heads: 16}
      train: {global_batch: 504, precision: bf16}
      plan: {dp: 8, tp: 8, pp: 9, cp: 2, virtual_stages: 7}
    measured: {step_time_s: 17.6}
  - id: dgxc/llama-70b-512
    job: {model: llama-3.1-70b, train: {global_batch: 1024}, plan: {dp: 16, tp: 4, pp: 4, cp: 2, virtual_stages: 5}}
    measured: {step_time_s: 10.76}
  - id: dgxc/nemotron-340b-128
    job:
      model: nemotron-4-340b
      train: {seq_len: 4096, global_batch: 32}
      plan: {dp: 2, tp: 8, pp: 8, virtual_stages: 12, recompute: selective}
    measured: {step_time_s: 3.16}
  - id: dgxc/llama-405b-8-layers-32
    job:
      model: {base: llama-3.1-405b, num_hidden_layers: 8}
      train: {global_batch: 64, precision: bf16}
      plan: {dp: 2, tp: 8, cp: 2}
    measured: {step_time_s: 5.4}
  - id: dgxc/llama-70b-64
    job: {model: llama-3.1-70b, train: {global_batch: 128}, plan: {dp: 2, tp: 4, pp: 8, virtual_stages: 5}}
    measured: {step_time_s: 9.86}
---
suite: megatron-bridge
credit: NVIDIA. NVIDIA-NeMo/Megatron-Bridge 067f987, releases 25.11 to 26.06; the load on experts is forced even
assumed: The network. ZeRO, overlaps, gradient type and stage sizes are the recipes' defaults
job:
  system: {gpu: gb200}
  software: megatron
  train: {seq_len: 8192, precision: mxfp8, grad_dtype: bf16, fused_cross_entropy: true}
  plan: {zero: 1, dp_overlap: true}
runs:
  - id: megatron-bridge/llama-8b-gb200
    job: {model: llama-3-8b, train: {global_batch: 128, precision: fp8-tensorwise}, plan: {dp: 8, micro_batch: 2}}
    measured: {step_time_s: 4.16}
  - id: megatron-bridge/llama-70b-gb200
    job:
      model: llama-3-70b
      train: {global_batch: 256}
      plan: {dp: 8, tp: 2, pp: 4, virtual_stages: 5, sequence_parallel: true, tp_overlap: true}
    measured: {step_time_s: 8.828}
  - id: megatron-bridge/llama-405b-b200
    job:
      model: llama-3.1-405b
      system: {gpu: b200}
      train: {global_batch: 64, precision: fp8-tensorwise}
      plan: {dp: 2, tp: 4, pp: 8, cp: 2, virtual_stages: 8, sequence_parallel: true, tp_overlap: true,
             stage_layers: [15, 16, 16, 16, 16, 16, 16, 15]}
    measured: {step_time_s: 6.197}
  - id: megatron-bridge/llama-405b-gb200
    job:
      model: llama-3.1-405b
      train: {global_batch: 1536, precision: nvfp4}
      plan: {dp: 4, tp: 4, pp: 16, virtual_stages: 8, sequence_parallel: true,
             stage_layers: [7, 8, 8, 8, 8, 8, 8, 8, 8, 8, 8, 8, 8, 8, 8, 7]}
    measured: {step_time_s: 42.15}
  - id: megatron-bridge/deepseek-v3-gb200
    job:
      model: deepseek-v3
      train: {seq_len: 4096, global_batch: 4096}
      plan: {dp: 64, pp: 4, ep: 64, virtual_stages: 4, stage_layers: [16, 16, 16, 13], recompute: selective}
    measured: {step_time_s: 15.4}
  - id: megatron-bridge/qwen3-235b-b300
    job:
      model: qwen3-235b-a22b
      system: {gpu: b300}
      train: {seq_len: 4096, global_batch: 8192}
      plan: {dp: 32, pp: 8, ep: 8, micro_batch: 2, stage_layers: [11, 12, 12, 12, 12, 12, 12, 11]}
    measured: {step_time_s: 22.08}
  - id: megatron-bridge/qwen3-30b-b200
    job:
      model: qwen3-30b-a3b
      system: {gpu: b200}
      train: {seq_len: 4096, global_batch: 512}
      plan: {dp: 8, ep: 8, micro_batch: 4}
    measured: {step_time_s: 9.66}
---
suite: llm-foundry
credit: MosaicML. mosaicml/llm-foundry 8c8dd48
assumed: No dropout. FSDP prefetches. The network of the H100 nodes
job:
  system: {gpu: h100-sxm}
  software: fsdp
  plan: {dp: 8, zero: 3, dp_overlap: true}
runs:
  - id: llm-foundry/mpt-1b-a100
    job:
      model: {<<: &mpt {model_type: mpt, vocab_size: 50368, no_bias: false, learned_pos_emb: true},
              d_model: 2048, n_heads: 16, n_layers: 24, max_seq_len: 32768}
      system: {gpu: a100-sxm-40gb, scale_out: roce}
      train: {seq_len: 32768, global_batch: 32, grad_dtype: bf16}
      plan: {recompute: full}
    measured: {step_time_s: 25.72}
  - id: llm-foundry/mpt-7b-a100
    job:
      model: {<<: *mpt, d_model: 4096, n_heads: 32, n_layers: 32, max_seq_len: 1024}
      system: {gpu: a100-sxm-40gb, scale_out: roce}
      train: {seq_len: 1024, global_batch: 768, grad_dtype: bf16}
      plan: {micro_batch: 24, recompute: full}
    measured: {step_time_s: 25.51}
  - id: llm-foundry/mpt-350m-a100
    job:
      model: {<<: *mpt, d_model: 1024, n_heads: 16, n_layers: 24, max_seq_len: 4096}
      system: {gpu: a100-sxm-80gb, scale_out: roce}
      train: {seq_len: 4096, global_batch: 256}
      plan: {micro_batch: 16}
    measured: {step_time_s: 2.645}
  - id: llm-foundry/mpt-1b-h100
    job:
      model: {<<: *mpt, d_model: 2048, n_heads: 16, n_layers: 24, max_seq_len: 512}
      train: {seq_len: 512, global_batch: 1792}
      plan: {micro_batch: 56}
    measured: {step_time_s: 2.194}
  - id: llm-foundry/mpt-70b-h100
    job:
      model: {<<: *mpt, d_model: 8192, n_heads: 64, n_layers: 80, max_seq_len: 2048}
      train: {seq_len: 2048, global_batch: 1024}
      plan: {dp: 32, micro_batch: 2, recompute: full}
    measured: {step_time_s: 74.26}
---
suite: torchtitan
credit: The PyTorch team. pytorch/torchtitan b5bcd76
assumed: A 500 W H100 with HBM2e. Lengths and pipeline micro-batches are the defaults of each commit
job:
  system: {gpu: {base: h100-sxm, memory_gb: 96, memory_gb_s: 2400, power_w: 500}}
  software: torchtitan
  train: {seq_len: 8192, grad_dtype: fp32}
  plan: {tp: 8, zero: 3, recompute: full, sequence_parallel: true, tp_overlap: true, dp_overlap: true}
runs:
  - id: torchtitan/llama-405b-128
    job: {model: llama-3.1-405b, train: {global_batch: 32, precision: fp8-tensorwise}, plan: {dp: 16, micro_batch: 2}}
    measured: {step_time_s: 11.07}
  - id: torchtitan/llama-405b-512
    job:
      model: llama-3.1-405b
      train: {global_batch: 256, precision: fp8-tensorwise, compiled: true}
      plan: {dp: 8, pp: 8, micro_batch: 4}
    measured: {step_time_s: 40.96, peak_reserved_gib: 82.5}
  - id: torchtitan/llama-8b-8
    job:
      model: llama-3.1-8b
      train: {global_batch: 16, precision: fp8-tensorwise, compiled: true}
      plan: {dp: 8, tp: 1, micro_batch: 2, recompute: selective, sequence_parallel: false, tp_overlap: false}
    measured: {step_time_s: 1.92, peak_reserved_gib: 76.8}
  - id: torchtitan/llama-70b-256
    job:
      model: llama-3.1-70b
      train: {global_batch: 512, compiled: true}
      plan: {dp: 32, micro_batch: 16, tp_overlap: false}
    measured: {step_time_s: 27.43}
  - id: torchtitan/llama-8b-64
    job:
      model: llama-3.1-8b
      train: {global_batch: 96, compiled: true}
      plan: {dp: 8, micro_batch: 12, recompute: selective}
    measured: {step_time_s: 2.555}
---
suite: maxtext
credit: NVIDIA, on DGX H100. NVIDIA/dgxc-benchmarking
assumed: Full recomputation is the nearest to the run's, which keeps the QKV projections
job:
  model: llama-3-70b
  system: {gpu: h100-sxm}
  software: maxtext
  train: {seq_len: 8192, precision: fp8-tensorwise, compiled: true}
  plan: {micro_batch: 2, zero: 3, shard_group: 128, recompute: full, dp_overlap: true}
runs:
  - id: maxtext/llama-70b-512
    job: {train: {global_batch: 1024, precision: bf16}, plan: {dp: 512}}
    measured: {step_time_s: 15.52}
  - id: maxtext/llama-70b-1024
    job: {train: {global_batch: 2048}, plan: {dp: 1024}}
    measured: {step_time_s: 9.483}
  - id: maxtext/llama-70b-2048
    job: {train: {global_batch: 4096}, plan: {dp: 2048}}
    measured: {step_time_s: 9.339}
---
suite: ultrascale
credit: Hugging Face, for the Ultra-Scale Playbook; read from a copy in gkarfakis19/Rapid-LLM 317a2cb
assumed: 400 Gb/s a GPU. No recomputation. Runs that failed had the benchmark script's settings
job:
  system: {gpu: h100-sxm, scale_out: efa}
  software: nanotron
  train: {seq_len: 4096, global_batch: 256, grad_dtype: fp32}
  plan: {sequence_parallel: true, tp_overlap: true, dp_overlap: true}
runs:
  - id: ultrascale/1b-tp8
    job:
      model: {base: llama-3.2-1b, num_key_value_heads: 32, vocab_size: 131072}
      plan: {dp: 2, tp: 8, micro_batch: 4}
    measured: {step_time_s: 2.673, peak_reserved_gib: 12.88, stages.0.state_gib: 3.32}
  - id: ultrascale/3b-tp4
    job:
      model: {base: llama-3.2-3b, num_attention_heads: 32, num_key_value_heads: 32, head_dim: 96, vocab_size: 131072}
      plan: {dp: 16, tp: 4}
    measured: {step_time_s: 2.152, peak_reserved_gib: 22.93, stages.0.state_gib: 16.79}
  - id: ultrascale/8b-tp16
    job:
      model: {base: llama-3-8b, num_key_value_heads: 32, vocab_size: 131072}
      plan: {tp: 16, micro_batch: 128}
    measured: {oom: true}
  - id: ultrascale/80b-tp32
    job: {model: &80b {base: llama-3-70b, num_key_value_heads: 64, vocab_size: 131072}, plan: {tp: 32}}
    measured: {step_time_s: 312.2, peak_reserved_gib: 51.73, stages.0.state_gib: 42.2}
  - id: ultrascale/80b-tp2
    job: {model: *80b, plan: {dp: 4, tp: 2}}
    measured: {oom: true}
---
suite: simumax
credit: Moore Threads, on one node, with models cut to a few layers. MooreThreads/SimuMax 4dcaae5
assumed: The loss is fused, going by the names of the cases and the release notes
job:
  system: {gpu: b200}
  software: megatron
  train: {seq_len: 4096, grad_dtype: fp32, fused_cross_entropy: true}
  plan: {zero: 1, sequence_parallel: true}
runs:
  - id: simumax/deepseek-v3-ep8
    job:
      model: {base: deepseek-v3, num_hidden_layers: 4, first_k_dense_replace: 1, num_nextn_predict_layers: 0}
      train: {global_batch: 256}
      plan: {dp: 8, ep: 8, sequence_parallel: false}
    measured: {step_time_s: 4.141, peak_memory_gib: 104.3, peak_reserved_gib: 110.18}
  - id: simumax/llama-405b-cp4
    job:
      model: &405b {base: llama-3.1-405b, num_hidden_layers: 4, num_key_value_heads: 16}
      train: {seq_len: 131072, global_batch: 4}
      plan: {tp: 2, cp: 4, cp_style: all-to-all}
    measured: {step_time_s: 10.58, peak_memory_gib: 118.13, peak_reserved_gib: 127.5}
  - id: simumax/llama-405b-tp8
    job: {model: *405b, train: {global_batch: 8}, plan: {tp: 8}}
    measured: {step_time_s: 0.4881, peak_memory_gib: 38.57, peak_reserved_gib: 39.83}
  - id: simumax/llama-70b-tp4
    job: {model: {base: llama-3-70b, num_hidden_layers: 12}, train: {global_batch: 16}, plan: {dp: 2, tp: 4}}
    measured: {step_time_s: 0.7656, peak_memory_gib: 39.07, peak_reserved_gib: 40.18}
