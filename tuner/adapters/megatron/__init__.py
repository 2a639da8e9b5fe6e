"""Megatron-LM, and Megatron-DeepSpeed, which forked from it."""
