"""A user's Hugging Face Trainer script. It knows nothing of tune."""

import os
import sys
from dataclasses import dataclass

import deepspeed
import torch
import transformers

deepspeed.ops.__compatible_ops__ = {}  # on CPU it would compile for half a minute


@dataclass
class Data:
    config_name: str
    block_size: int


data, arguments = transformers.HfArgumentParser(
    (Data, transformers.TrainingArguments)
).parse_args_into_dataclasses()
config = transformers.AutoConfig.from_pretrained(data.config_name)
tokens = torch.randint(config.vocab_size, (4096, data.block_size), generator=torch.manual_seed(0))
trainer = transformers.Trainer(
    transformers.AutoModelForCausalLM.from_config(config),
    arguments,
    train_dataset=[{"input_ids": row, "labels": row} for row in tokens],
)
trainer.train(arguments.resume_from_checkpoint)
trainer.save_model()
if arguments.world_size > 1:  # gloo may abort as Python shuts down
    trainer.accelerator.wait_for_everyone()
    sys.stdout.flush()
    os._exit(0)
