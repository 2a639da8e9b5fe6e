"""A Trainer script on samples of one length. It knows nothing of tune."""

from dataclasses import dataclass

import torch
import transformers
from _fsdp_on_cpu import allow_engines_on_cpu


@dataclass
class Data:
    config_name: str
    block_size: int


allow_engines_on_cpu()
parser = transformers.HfArgumentParser((Data, transformers.TrainingArguments))
data, arguments = parser.parse_args_into_dataclasses()
config = transformers.AutoConfig.from_pretrained(data.config_name)
tokens = torch.randint(config.vocab_size, (512, data.block_size), generator=torch.manual_seed(0))
transformers.Trainer(
    transformers.AutoModelForCausalLM.from_config(config),
    arguments,
    train_dataset=[{"input_ids": row, "labels": row} for row in tokens.tolist()],
).train()
