#!/bin/bash
#SBATCH --nodes=1
#SBATCH --gres=gpu:4
MODEL="Qwen/Qwen3-0.6B"
ARGS=(--bf16 --max_length 2048)
if [ -z "$RANK" ]; then LORA=16; fi
cat > ds.json <<EOF
{"zero_optimization": {"stage": 2}, "train_batch_size": "auto"}
EOF
accelerate launch --num_processes 4 sft.py \
    --model_name_or_path "$MODEL" "${ARGS[@]}" \
    --per_device_train_batch_size 2 \
    --use_peft --lora_r $LORA \
    --deepspeed ds.json \
    --gradient_accumulation_steps $((2 * 4))
