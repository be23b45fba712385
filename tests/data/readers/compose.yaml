services:
  vllm:
    image: vllm/vllm-openai:latest
    environment:
      TP: 2
    command:
      - --model
      - Qwen/Qwen3-8B
      - --tensor-parallel-size
      - 2
      - --max-model-len
      - 8192
      - --gpu-memory-utilization
      - 0.85
