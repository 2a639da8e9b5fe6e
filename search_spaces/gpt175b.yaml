# GPT-3 175B (Brown et al. 2020).
version: 1
model:
  layers: 96
  hidden: 12288
  heads: 96
  vocab: 50257
  seq: 2048
  dropout: 0.1
gbs: 1536
knobs:
  mbs: [1, 2, 4, 8, 16]
  interleave: [1, 2, 3, 4, 6]
  recompute_layers: 1
