# GPT-3 XL (Brown et al. 2020), with 16 heads of size 128.
version: 1
model:
  layers: 24
  hidden: 2048
  heads: 16
  vocab: 50257
  seq: 2048
  dropout: 0.1
gbs: 512
knobs:
  mbs: [1, 2, 4, 8, 16]
  interleave: [1, 2, 3, 4]
  recompute_layers: 1
