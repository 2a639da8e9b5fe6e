"""Any PyTorch script, which tune knows only by watching it."""
