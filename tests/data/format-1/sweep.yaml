format_version: 1
model: gpt2
system: {gpu: h100, gpus: 2}
train: {seq_len: 1k, global_batch: 8}
sweep:
  search: false
  points: [{plan.tp: 1}, {plan.tp: 2}]
  grid:
    train.seq_len: {from: 512, to: 1k}
  minimize: [step_time_s]
