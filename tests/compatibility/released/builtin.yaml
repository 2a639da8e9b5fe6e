version: 1
name: every-field
model:
  arch: llama
  layers: 4
  hidden: 64
  heads: 4
  kv_heads: 2
  head_size: 16
  ffn: 96
  vocab: 256
  seq: 32
  dropout: 0
  tied_embeddings: true
  experts: 2
  top_k: 1
  positions: 64
  qkv_bias: true
  qk_norm: true
  rope_theta: 50000
  rotary_share: 0.5
  norm_eps: 1e-6
gbs: [8, 16]
precision: fp32
knobs:
  dp: free
  tp: [1, 2]
  pp: [1, 2]
  mbs: [1, 2]
  interleave: [1, 2]
  scatter_gather: free
  zero: [0, 1, 3]
  recompute: free
  recompute_layers: [1, 2]
  partition_activations: free
  sequence_parallel: [false, true]
  cp: [1, 2]
  ep: free
mp_across_nodes: true
baseline: {dp: 2, mp: 2, gbs: 8, mbs: 2, zero: 1, recompute: full, partition_activations: true}
headroom: 10%
budget: {trials: 30, time: 2h, gpu_hours: 9, min_gain: 0.1%}
trial:
  steps: 4
  max_steps: 8
  timed_for: 30s
  shorten: false
  real_data: false
  warmup_steps: 3
  startup_timeout: 5m
  step_timeout: 2m
  gpu_in_use: 1GB
final: {finalists: 2, rounds: 2}
training:
  steps: 50
  data_type: uint16
  lr: 0.002
  min_lr: 0.0001
  lr_warmup: 5
  lr_decay: cosine
  weight_decay: 0.05
  clip: 0.5
  save_every: 25
  keep: 2
env: {NCCL_DEBUG: WARN}
