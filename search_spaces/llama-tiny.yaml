# Small enough to tune on a laptop's CPU.
version: 1
model:
  arch: llama
  layers: 4
  hidden: 128
  heads: 4
  kv_heads: 2
  ffn: 352
  vocab: 512
  seq: 64
gbs: 16
knobs:
  mbs: [1, 2, 4, 8]
  recompute_layers: 1
  sequence_parallel: free
  cp: free
budget:
  trials: 10
final:
  finalists: 2
trial:
  startup_timeout: 3m
  step_timeout: 2m
