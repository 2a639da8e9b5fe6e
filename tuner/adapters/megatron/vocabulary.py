"""The size of a Megatron job's vocabulary, from its flags or its tokenizer's files."""

import json
from contextlib import suppress
from pathlib import Path

from tuner.command.line import CommandLine
from tuner.command.sources import model_config
from tuner.errors import InputError
from tuner.spec.document import read_text

_MOST_MIB = 128
_PIECE = 0x0A  # the tag of a piece in a SentencePiece model, whose pieces come first


def vocabulary_of(line: CommandLine) -> int | None:
    """The number of tokens; None if neither a flag nor a file on this machine gives it."""
    flags = line.flags
    if stated := line.answer.get("vocab") or flags.count("vocab-size", "padded-vocab-size"):
        return int(stated)
    if name := flags.value("vocab-file") or flags.value("tokenizer-model"):
        with suppress(InputError, OSError, ValueError, LookupError, TypeError, RecursionError):
            return _size_in(line, name) or None
    return None


def _size_in(line: CommandLine, name: str) -> int:
    path = line.located(name)
    if path.is_file() and path.suffix == ".model":
        with path.open("rb") as file:
            return _pieces(file.read(_MOST_MIB * 2**20))
    if not path.exists():
        cached = model_config(line, name, line.flags)
        path = cached.parent if cached else path
    if path.is_dir():
        path = next(filter(Path.is_file, (path / "tokenizer.json", path / "config.json")), path)
    text = read_text(path, _MOST_MIB, "vocabulary")
    if path.suffix != ".json":
        return text.count("\n") + (not text.endswith("\n"))
    content = json.loads(text)
    if path.name == "config.json":
        return int(content["vocab_size"])
    if "added_tokens" in content and isinstance(content.get("model"), dict):
        added = (token["id"] + 1 for token in content["added_tokens"])
        return max([len(content["model"]["vocab"]), *added])
    return len(content)


def _pieces(model: bytes) -> int:
    """Counts the pieces of a SentencePiece model, a protobuf. Any other file has none."""
    count = place = 0
    while model[place : place + 1] == bytes([_PIECE]):
        length = shift = 0
        while True:  # a varint
            place += 1
            length, shift = length | (model[place] & 0x7F) << shift, shift + 7
            if model[place] < 0x80:
                break
        count, place = count + 1, place + 1 + length
    return count
