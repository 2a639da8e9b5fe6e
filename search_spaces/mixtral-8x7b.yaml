# Mixtral 8x7B (Jiang et al. 2024), at a length that is usual for pretraining.
version: 1
extends: llama3-8b
model:
  vocab: 32000
  seq: 4096
  experts: 8
  top_k: 2
  rope_theta: 1000000
gbs: 256
