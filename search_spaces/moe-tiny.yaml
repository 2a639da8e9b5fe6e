# Small enough to tune on a laptop's CPU.
version: 1
extends: llama-tiny
model:
  ffn: 192
  experts: 4
  top_k: 2
