# Step time over compute x memory: flopcast sweep examples/studies/compute-map.yaml -o compute.csv
model: gpt-1t
system: {gpu: b200, gpus: 8192}
train: {seq_len: 2k, global_batch: 4096}
sweep:
  points: # capacity and bandwidth grow together, as from one generation to the next
    - {system.gpu.memory_gb: 40, system.gpu.memory_gb_s: 1560}
    - {system.gpu.memory_gb: 80, system.gpu.memory_gb_s: 3350}
    - {system.gpu.memory_gb: 141, system.gpu.memory_gb_s: 4800}
    - {system.gpu.memory_gb: 180, system.gpu.memory_gb_s: 7700}
    - {system.gpu.memory_gb: 288, system.gpu.memory_gb_s: 12000}
    - {system.gpu.memory_gb: 384, system.gpu.memory_gb_s: 16000}
  grid:
    system.gpu.bf16_flops: {from: 750e12, to: 4500e12, step: 750e12}
