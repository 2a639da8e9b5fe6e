"""A Trainer script on samples of uneven lengths. It takes each step when its stdin says so."""

import random
import sys
import time

import transformers

WORDS, LONGEST = 200, 512


class InTurn(transformers.TrainerCallback):
    began = 0.0

    def on_step_end(self, *_: object, **__: object) -> None:
        print(f"\ntook {time.perf_counter() - self.began}", flush=True)
        if not sys.stdin.readline():
            sys.exit()
        self.began = time.perf_counter()


def sample(draw: random.Random) -> dict[str, list[int]]:
    length = min(LONGEST, 4 + int(draw.lognormvariate(4, 1)))
    tokens = draw.choices(range(WORDS), k=length)
    return {"input_ids": tokens, "labels": tokens, "attention_mask": [1] * length}


(arguments,) = transformers.HfArgumentParser(
    transformers.TrainingArguments
).parse_args_into_dataclasses()
sizes = {"hidden_size": 256, "intermediate_size": 704, "num_hidden_layers": 4}
config = transformers.LlamaConfig(vocab_size=WORDS, num_attention_heads=4, **sizes)
transformers.set_seed(0)
draw = random.Random(0)
transformers.Trainer(
    transformers.LlamaForCausalLM(config),
    arguments,
    train_dataset=[sample(draw) for _ in range(2000)],
    callbacks=[InTurn()],
).train()
