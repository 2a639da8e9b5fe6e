"""What a torchtitan command and its config say."""

import tomllib
from typing import Any

from tuner.errors import InputError
from tuner.spec.document import MAX_MIB, read_text
from tuner.trainers.command import CommandLine
from tuner.trainers.flags import Flags

COUNTS_TOKENS = "batch-in-tokens"  # a feature of releases after 0.2
RECOMPUTE_WORDS = ("activation-checkpoint:", "activation_checkpoint:")
_SHAPE = ("layers", "hidden", "heads", "kv_heads", "ffn", "vocab")
_LLAMA3 = {
    "debugmodel": (6, 256, 16, 16, 768, 2048),
    "8b": (32, 4096, 32, 8, 14336, 128256),
    "70b": (80, 8192, 64, 8, 28672, 128256),
    "405b": (126, 16384, 128, 8, 53248, 128256),
}
# What the stock config functions set, since only torchtitan itself could run them.
_STOCK_NAMES = ("training.max_context_length", "training.num_tokens_per_microbatch_per_dp_rank")
STOCK: dict[str, dict[str, Any]] = {
    "llama3_debugmodel": dict(zip(_STOCK_NAMES, (2048, 8 * 2048), strict=True)),
    "llama3_8b": dict(zip(_STOCK_NAMES, (8192, 8192), strict=True)),
    "llama3_70b": dict(zip(_STOCK_NAMES, (8192, 8 * 8192), strict=True))
    | {"parallelism.tensor_parallel_degree": 8, "activation_checkpoint.mode": "full"},
}


class Settings:
    """The flags, over the file or the stock config."""

    def __init__(self, line: CommandLine) -> None:
        self.counts_tokens = line.flags.has("module", "config")
        self._flags, mode = without_recompute_word(line.flags)
        self._given = dict(STOCK.get(self._flags.value("config") or "", {}))
        if name := self._flags.value("job.config_file"):
            path = line.directory / name
            try:
                sections = tomllib.loads(read_text(path, MAX_MIB, "config file"))
            except tomllib.TOMLDecodeError as error:
                raise InputError(f"{path}: is not TOML: {error}.") from None
            for section, keys in sections.items():
                for key, value in keys.items() if isinstance(keys, dict) else ():
                    self._given[f"{section}.{key}"] = value
        if mode:
            self._given["activation_checkpoint.mode"] = mode

    @property
    def compiles(self) -> bool:
        """By the config file. A flag speaks for itself."""
        return any(self._given.get(name) is True for name in ("compile.enable", "training.compile"))

    def text(self, name: str, default: object = "") -> str:
        return self._flags.value(name) or str(self._given.get(name, default))

    def size(self, name: str, default: int = 1) -> int:
        """-1, which leaves it to torchtitan, gives the default too."""
        size = Flags((f"--{name}", self.text(name, default))).count(name)
        return size if size and size > 0 else default


def batch_of(settings: Settings, line: CommandLine, dp: int, pp: int) -> tuple[int, int, int]:
    """The sequence length, mbs and gbs."""
    if not settings.counts_tokens:
        local = settings.size("training.local_batch_size", 8)
        mbs = settings.size("parallelism.pipeline_parallel_microbatch_size") if pp > 1 else local
        gbs = settings.size("training.global_batch_size", local * dp)
        return settings.size("training.seq_len", 2048), mbs, gbs
    seq, tokens = (settings.size(name, 0) for name in _STOCK_NAMES)
    rounds = settings.size("parallelism.num_pp_microbatches") if pp > 1 else 1
    step_tokens = settings.size("training.num_tokens_per_train_step", tokens * rounds * dp)
    if not (seq and step_tokens) or step_tokens % seq:
        raise InputError(
            f"the batch of --config {line.flags.value('config')} is not known. Give "
            "--training.max_context_length, and --training.num_tokens_per_train_step as a multiple."
        )
    return seq, max(1, tokens // seq), step_tokens // seq


def model_of(settings: Settings, seq: int) -> dict[str, Any] | None:
    name = f"{settings.text('model.name', 'llama3')}_{settings.text('model.flavor', 'debugmodel')}"
    family, _, flavour = (settings.text("config") or name).lower().partition("_")
    sizes = _LLAMA3.get(flavour.partition("_")[0]) if family == "llama3" else None
    common = {"arch": "llama", "tied_embeddings": False, "seq": seq}
    return dict(zip(_SHAPE, sizes, strict=True)) | common if sizes else None


def without_recompute_word(flags: Flags) -> tuple[Flags, str | None]:
    """Later releases choose recomputation by a last word, which is no flag's value."""
    for place, word in enumerate(flags.words):
        if isinstance(word, str) and word.startswith(RECOMPUTE_WORDS):
            rest = Flags(flags.words[:place] + flags.words[place + 1 :])
            return rest.without("activation_checkpoint.*"), word.partition(":")[2]
    return flags, None
