"""A job that changes files at random, and prints what it sees: `vandal.py SEED [torch|forever]`."""

import json
import os
import random
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

NAMES = [f"{folder}{name}" for folder in ("", "ckpt/", "ckpt/old/") for name in ("a", "b", "new")]


def contents():
    found = {}
    for parent, folders, files in os.walk("."):
        for path in (Path(parent, name) for name in (*folders, *files)):
            is_a_file = path.is_file() and not path.is_symlink()
            found[str(path)] = path.read_bytes().hex() if is_a_file else path.is_symlink()
    return found


def act(rng, with_torch):
    def path(name=None):
        return rng.choice(["", f"{Path.cwd()}/", "../link/"]) + (name or rng.choice(NAMES))

    def shell(line):
        subprocess.run(["sh", "-c", line, path(), path()], stderr=subprocess.DEVNULL)

    acts = [
        lambda: Path(path()).write_text("written"),
        lambda: os.write(os.open(path(), os.O_WRONLY | os.O_APPEND), b"more"),
        lambda: os.truncate(path(), 1),
        lambda: Path(path()).replace(path()),
        lambda: os.link(path(), path(), follow_symlinks=False),
        lambda: Path(path()).symlink_to("b"),
        lambda: Path(path()).chmod(0o600),
        lambda: Path(path()).unlink(),
        lambda: shutil.rmtree(path("ckpt/old")),
        lambda: Path(path("ckpt/old")).mkdir(),
        lambda: shell('echo child >> "$0"; mv "$0" "$1"'),
        lambda: shell('rm "$0"; : > "$1"'),
        lambda: shell("[ -e moved ] || { mv ckpt/old moved; }"),
    ]
    if with_torch:
        import torch
        from safetensors.torch import save_file

        acts += [lambda: torch.save(1, path()), lambda: save_file({"w": torch.ones(1)}, path())] * 2
    with suppress(Exception):
        rng.choice(acts)()


if __name__ == "__main__":
    generator = random.Random(int(sys.argv[1]))
    for _ in range(10**9 if "forever" in sys.argv else 60):
        act(generator, "torch" in sys.argv)
    print("sees", json.dumps({name: bool(value) for name, value in contents().items()}), flush=True)
