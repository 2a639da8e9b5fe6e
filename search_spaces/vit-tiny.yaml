# Small enough to tune on a laptop's CPU.
version: 1
model:
  arch: vit
  layers: 4
  hidden: 128
  heads: 4
  image: 32
  patch: 4
  vocab: 10  # classes
gbs: 16
knobs:
  mbs: [1, 2, 4, 8]
  recompute_layers: 1
budget:
  trials: 10
final:
  finalists: 2
trial:
  startup_timeout: 3m
  step_timeout: 2m
