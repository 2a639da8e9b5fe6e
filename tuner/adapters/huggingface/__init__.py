"""Hugging Face's Trainer, and the tools on top of it: TRL, LLaMA-Factory, ms-swift and axolotl."""
