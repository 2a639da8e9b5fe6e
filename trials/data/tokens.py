"""Token files, memory-mapped: flat arrays, Megatron's indexed pairs, and text as bytes."""

import bisect
import struct
from collections.abc import Sequence
from itertools import accumulate
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from trials.config import Config, ConfigError
from trials.models.randomness import derive_seed

_INDEX_HEADER = struct.Struct("<9sQBQQ")  # magic, version, type, sequences, documents
_INDEX_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
Tokens = NDArray[np.integer]


class Corpus:
    """Each file is cut into windows, which come in a new order in each epoch."""

    def __init__(self, config: Config) -> None:
        self._config, seq = config, config.shape.seq
        self._files = [open_tokens(path, config.data_type) for path in config.data]
        for path, tokens in zip(config.data, self._files, strict=True):
            if len(tokens) <= seq:
                raise ConfigError(
                    f"--data {path} has {len(tokens)} tokens; a sample needs {seq + 1}"
                )
        self._starts = [0, *accumulate((len(tokens) - 1) // seq for tokens in self._files)]

    def samples(self, numbers: Sequence[int]) -> NDArray[np.int64]:
        return np.stack([self._sample(number) for number in numbers])

    def _sample(self, number: int) -> NDArray[np.int64]:
        shape, (epoch, place) = self._config.shape, divmod(number, self._starts[-1])
        window = shuffled(place, self._starts[-1], derive_seed(self._config.seed, "order", epoch))
        file = bisect.bisect(self._starts, window) - 1
        start = (window - self._starts[file]) * shape.seq
        sample = self._files[file][start : start + shape.seq + 1].astype(np.int64)
        if len(wrong := sample[(sample < 0) | (sample >= shape.vocab)]):
            raise ConfigError(
                f"--data {self._config.data[file]} has token {wrong[0]}, and the vocabulary has "
                f"{shape.vocab}. Raise --vocab, or check --data-type."
            )
        return sample


def shuffled(place: int, size: int, seed: int) -> int:
    """A permutation that needs no table: a Feistel network, applied until it lands in range."""
    bits = (size.bit_length() + 1) // 2
    while True:
        left, right = divmod(place, 1 << bits)
        for turn in range(4):
            left, right = right, left ^ (derive_seed(seed, turn, right) % (1 << bits))
        if (place := (left << bits) | right) < size:
            return place


def open_tokens(path: Path, data_type: str | None) -> Tokens:
    prefix = str(path.with_suffix("")) if path.suffix in (".bin", ".idx") else str(path)
    try:
        if Path(f"{prefix}.idx").exists():
            return _indexed(Path(f"{prefix}.idx"), Path(f"{prefix}.bin"))
        if path.suffix == ".npy":
            tokens: Tokens = np.load(path, mmap_mode="r").reshape(-1)
            if tokens.dtype.kind not in "iu":
                raise ValueError(f"it holds {tokens.dtype}, and tokens are whole numbers")
            return tokens
        if data_type is None and path.suffix == ".bin":
            raise ValueError("it has no .idx beside it, so give --data-type, such as uint16")
        return np.memmap(path, data_type or "uint8", mode="r")
    except (OSError, ValueError, EOFError, struct.error) as error:
        raise ConfigError(f"--data {path} cannot be read: {error}") from None


def _indexed(index: Path, values: Path) -> Tokens:
    with index.open("rb") as file:
        magic, version, code, sequences, _ = _INDEX_HEADER.unpack(file.read(_INDEX_HEADER.size))
    if (magic, version) != (b"MMIDIDX\0\0", 1) or code not in _INDEX_TYPES:
        raise ValueError(f"{index} is not Megatron's index of a memory-mapped file of tokens")
    lengths = np.memmap(index, "<i4", "r", _INDEX_HEADER.size, (sequences,))
    tokens: Tokens = np.memmap(values, _INDEX_TYPES[code], mode="r")
    if (listed := lengths.sum(dtype=np.int64)) != len(tokens):
        raise ValueError(f"{index} lists {listed} tokens, and {values} has {len(tokens)}")
    return tokens
