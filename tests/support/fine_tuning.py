"""A fine-tuning user's folder and Python environment."""

import json
import random
import sys
import sysconfig
import venv
from importlib import metadata
from pathlib import Path

NOT_THEIRS = ("ray", "optuna", "parallelism_tuner", "_parallelism_tuner", "_editable", "tuner")


def own_environment(folder):
    """A venv with this one's packages and their commands, but without tune, Ray and Optuna."""
    venv.create(folder, symlinks=True)
    ours = Path(sysconfig.get_path("purelib"))
    theirs = folder / ours.relative_to(sys.prefix)
    for path in ours.iterdir():
        if not path.name.startswith(NOT_THEIRS):
            (theirs / path.name).symlink_to(path)
    for entry in metadata.entry_points(group="console_scripts"):
        if entry.name in ("trl", "accelerate", "torchrun"):
            script = folder / "bin" / entry.name
            call = f"from {entry.module} import {entry.attr}\n{entry.attr}()\n"
            script.write_text(f"#!{folder}/bin/python\n{call}")
            script.chmod(0o755)
    return folder / "bin"


def write_titan_data(folder):
    """A tokenizer in `words` and texts in `corpus`, for torchtitan."""
    import tokenizers

    words = {f"w{n}": n for n in range(200)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "w0"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    for name in ("words", "corpus"):
        (folder / name).mkdir()
    tokenizer.save(str(folder / "words/tokenizer.json"))
    texts = (" ".join(random.Random(n).choices(list(words), k=99)) for n in range(200))
    (folder / "corpus/train.json").write_text("\n".join(json.dumps({"text": t}) for t in texts))


def contents(folder):
    """Every path below the folder, with a file's bytes."""
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}
