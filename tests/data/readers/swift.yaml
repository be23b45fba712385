model: Qwen/Qwen3-0.6B
dataset: a.jsonl
tuner_type: lora
lora_rank: 16
max_length: 2048
torch_dtype: bfloat16
per_device_train_batch_size: 2
deepspeed: zero2
ENV:
  NPROC_PER_NODE: 2
