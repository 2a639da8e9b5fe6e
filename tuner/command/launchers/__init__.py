"""What torchrun, deepspeed, accelerate, srun and the fine-tuning tools give each rank."""
