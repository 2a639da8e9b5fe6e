# GPT-3 13B (Brown et al. 2020), with hidden 5120: 40 heads of size 128.
version: 1
model:
  layers: 40
  hidden: 5120
  heads: 40
  vocab: 50257
  seq: 2048
  dropout: 0.1
gbs: 1024
knobs:
  mbs: [1, 2, 4, 8, 16]
  interleave: [1, 2, 3, 4, 5]
  recompute_layers: 1
