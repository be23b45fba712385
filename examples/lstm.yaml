# A training step of an LSTM language model: flopcast run examples/lstm.yaml
system: {gpu: a100, gpus: 16}
kernel:
  op: lstm
  batch: 2048
  seq_len: 20
  hidden: 8k
  layers: 2
  vocab: 64k
  pp: 4 # the embedding, each layer and the head
  tp: 2
  sharding: cr
