# Step time over memory capacity x bandwidth, 32 x 28: flopcast sweep examples/studies/memory-map.yaml -o memory.csv
model: gpt-1t
system: {gpu: b200, gpus: 8192}
train: {seq_len: 2k, global_batch: 4096}
sweep:
  grid:
    system.gpu.memory_gb: {from: 32, to: 1024, count: 32}
    system.gpu.memory_gb_s: {from: 1150, to: 16000, count: 28}
