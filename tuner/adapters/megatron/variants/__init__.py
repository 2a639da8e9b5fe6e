"""Trainers that are built on Megatron-LM."""
