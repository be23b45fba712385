# How much of a chip's power should its memory get? flopcast sweep examples/studies/chip-budgets.yaml
model: llama-3.1-8b
system: {gpu: ../chips/h100.yaml, gpus: 1}
serve: {input_len: 1k, output_len: 256, concurrency: 64}
sweep:
  grid:
    system.gpu.hbm.power: {from: 10%, to: 30%, step: 5%}
    system.gpu.power: [500 W, 700 W]
