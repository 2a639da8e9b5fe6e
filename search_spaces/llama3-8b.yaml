# Llama 3 8B (Grattafiori et al. 2024). The knobs keep to what Megatron-LM can run too.
version: 1
model:
  arch: llama
  layers: 32
  hidden: 4096
  heads: 32
  kv_heads: 8
  ffn: 14336
  vocab: 128256
  seq: 8192
  rope_theta: 500000
gbs: 512
knobs:
  pp: [1, 2, 4, 8, 16]
  cp: [1, 2, 4, 8]
  mbs: [1, 2, 4]
  interleave: [1, 2, 4]
  zero: [0, 1]
  sequence_parallel: true
  scatter_gather: false
  partition_activations: false
  recompute_layers: 1
