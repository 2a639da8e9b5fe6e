# A GPT of 9.9 billion parameters.
version: 1
model:
  layers: 48
  hidden: 4096
  heads: 64
  vocab: 50257
  seq: 2048
  dropout: 0.1
gbs: 1024
knobs:
  mbs: [1, 2, 4, 8, 16]
  interleave: [1, 2, 3, 4]
  recompute_layers: 1
