#!/bin/bash
# Llama 3.1 70B on 16 nodes, as a first attempt might lay it out.
export CUDA_DEVICE_MAX_CONNECTIONS=1
NODES=${NODES:-16}
TP=8
PP=8

MODEL_ARGS=(
    --num-layers 80 --hidden-size 8192 --ffn-hidden-size 28672
    --num-attention-heads 64 --group-query-attention --num-query-groups 8
    --swiglu --normalization RMSNorm --disable-bias-linear
    --position-embedding-type rope --max-position-embeddings 131072
    --untie-embeddings-and-output-weights --vocab-size 128256
    --attention-dropout 0 --hidden-dropout 0
)
TRAINING_ARGS="--seq-length 8192 --micro-batch-size 1 --global-batch-size $((NODES * 16)) --bf16"
TRAINING_ARGS+=" --lr 1.5e-4 --train-iters 100000 --use-distributed-optimizer"

torchrun --nnodes "$NODES" --nproc_per_node 8 --master_addr "$MASTER_ADDR" pretrain_gpt.py \
    "${MODEL_ARGS[@]}" $TRAINING_ARGS \
    --tensor-model-parallel-size $TP \
    --pipeline-model-parallel-size $PP \
    --data-path "$DATA" --save "runs/$(date +%F)"
