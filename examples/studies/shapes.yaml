# Three shapes of about 8B parameters on two GPUs: flopcast sweep examples/studies/shapes.yaml
model: llama-3.1-8b
system: {gpu: h100-sxm, gpus: 16}
train: {seq_len: 8k, global_batch: 64, tokens: 100B}
plan: {pp: 1, cp: 1}
sweep:
  points:
    - {model.num_hidden_layers: 56, model.hidden_size: 3072, model.intermediate_size: 11264}
    - {model.num_hidden_layers: 32, model.hidden_size: 4096, model.intermediate_size: 14336}
    - {model.num_hidden_layers: 14, model.hidden_size: 6144, model.intermediate_size: 20480}
  grid:
    system.gpu: [a100, h100]
  minimize: [days, energy_kwh]
  maximize: [parameters]
