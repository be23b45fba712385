model_name_or_path: Qwen/Qwen3-0.6B
dataset_name: trl-lib/Capybara
attn_implementation: flash_attention_2
max_length: 4096
packing: true
use_peft: true
lora_r: 32
lora_target_modules:
  - q_proj
  - k_proj
per_device_train_batch_size: 4
gradient_accumulation_steps: 2
gradient_checkpointing: false
gradient_checkpointing_kwargs:
  use_reentrant: false
use_liger_kernel: true
max_steps: 1500
bf16: true
