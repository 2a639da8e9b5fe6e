# ViT-B/16 (Dosovitskiy et al. 2021), on ImageNet's classes.
version: 1
model:
  arch: vit
  layers: 12
  hidden: 768
  heads: 12
  image: 224
  patch: 16
  vocab: 1000  # classes
gbs: 1024
knobs:
  mbs: [16, 32, 64, 128, 256]
  interleave: [1, 2, 3]
  recompute_layers: 1
