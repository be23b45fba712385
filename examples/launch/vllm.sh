vllm serve meta-llama/Llama-3.3-70B-Instruct \
    --tensor-parallel-size 8 --quantization fp8 --max-model-len 16K --port 8000
