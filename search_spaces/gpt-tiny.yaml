# Small enough to tune on a laptop's CPU.
version: 1
model:
  layers: 4
  hidden: 128
  heads: 4
  vocab: 512
  seq: 64
  dropout: 0.1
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
