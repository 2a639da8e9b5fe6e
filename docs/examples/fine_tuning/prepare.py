"""Writes a toy model and dataset into the current folder, so that sft.yaml needs no download."""

import json
import random
from pathlib import Path


def write_model_and_data(folder, hidden=64, longest=60):
    """A tiny Llama with its tokenizer in `model`, and texts of uneven lengths in `data`."""
    import tokenizers
    import transformers

    words = {f"w{n}": n for n in range(200)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "w0"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    special = {"eos_token": "w1", "pad_token": "w2"}
    fast = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **special)
    fast.save_pretrained(folder / "model")
    sizes = {"hidden_size": hidden, "intermediate_size": 2 * hidden, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(vocab_size=200, num_attention_heads=4, **sizes)
    transformers.set_seed(0)
    transformers.LlamaForCausalLM(config).save_pretrained(folder / "model")
    draw = random.Random(0)
    lengths = (min(longest, 4 + int(draw.lognormvariate(0, 1) * longest / 4)) for _ in range(2000))
    texts = (" ".join(draw.choices(list(words)[3:], k=length)) for length in lengths)
    (folder / "data").mkdir()
    (folder / "data/train.jsonl").write_text("\n".join(json.dumps({"text": t}) for t in texts))


if __name__ == "__main__":
    write_model_and_data(Path())
