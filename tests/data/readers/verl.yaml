defaults:
  - ppo_trainer
  - _self_
algorithm:
  adv_estimator: grpo
data:
  train_batch_size: 1024
  max_prompt_length: 1024
  max_response_length: 2048
actor_rollout_ref:
  model:
    path: Qwen/Qwen3-0.6B
    enable_gradient_checkpointing: false
  actor:
    ppo_mini_batch_size: 256
    ppo_micro_batch_size_per_gpu: 2
    use_kl_loss: true
  rollout:
    name: vllm
    n: 4
    gpu_memory_utilization: 0.6
trainer:
  n_gpus_per_node: 4
  nnodes: 2
