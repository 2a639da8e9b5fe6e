# Llama 3 70B (Grattafiori et al. 2024).
version: 1
extends: llama3-8b
model:
  layers: 80
  hidden: 8192
  heads: 64
  ffn: 28672
knobs:
  interleave: [1, 5]  # with every pp, these divide the layers
