defaults: grpo_math_1B.yaml
grpo:
  num_prompts_per_step: 16
  num_generations_per_prompt: 8
loss_fn:
  reference_policy_kl_penalty: 0.01
policy:
  model_name: Qwen/Qwen3-0.6B
  train_global_batch_size: 64
  train_micro_batch_size: 2
  max_total_sequence_length: 2048
  dtensor_cfg:
    enabled: true
    tensor_parallel_size: 2
    activation_checkpointing: true
  megatron_cfg:
    enabled: false
  sequence_packing:
    enabled: true
    train_mb_tokens: ${mul:${policy.max_total_sequence_length}, ${policy.train_micro_batch_size}}
  generation:
    max_new_tokens: ${policy.max_total_sequence_length}
    vllm_cfg:
      tensor_parallel_size: 4
      gpu_memory_utilization: 0.6
      enforce_eager: false
cluster:
  gpus_per_node: 4
  num_nodes: 1
