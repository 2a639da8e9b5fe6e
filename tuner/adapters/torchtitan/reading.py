"""What a torchtitan command and its config say."""

import tomllib
from typing import Any

from tuner.adapters.bindings import Settings
from tuner.adapters.context import COMPILES
from tuner.command.flags import Flags
from tuner.command.launch import Word
from tuner.command.line import CommandLine
from tuner.errors import InputError
from tuner.spec.document import MAX_MIB, read_text

COUNTS_TOKENS = "batch-in-tokens"  # a feature of releases after 0.2
MODE = "activation_checkpoint.mode"
RECOMPUTE_WORDS = ("activation-checkpoint:", "activation_checkpoint:")
# The settings under which the cost models hold. Any other is a fork's or an older release's.
_KNOWN = """
    module config dump_folder *assets_path model.name model.flavor model.*converters model.print_*
    *tokenizer* job.* profil* metrics.* optimizer.* lr_scheduler.* parallelism.* checkpoint.* comm.*
    activation_checkpoint.* compile.* quantize.* float8.* validat* debug.* *dataloader.* loss.*
    memory_estimation.* fault_tolerance.* experimental.custom_* training.dataset* training.seq_len
    training.*al_batch_size training.num_tokens_* training.max_* training.steps training.*dtype
    training.mixed_precision_* training.gc_* training.seed training.deterministic training.compile
    training.*cuda_graphs training.*cpu_offload training.no_*
"""
_SHAPE = ("layers", "hidden", "heads", "kv_heads", "ffn", "vocab")
_LLAMA3 = {
    "debugmodel": (6, 256, 16, 16, 768, 2048),
    "8b": (32, 4096, 32, 8, 14336, 128256),
    "70b": (80, 8192, 64, 8, 28672, 128256),
    "405b": (126, 16384, 128, 8, 53248, 128256),
}
# What the stock config functions set, since only torchtitan itself could run them.
_STOCK_NAMES = ("training.max_context_length", "training.num_tokens_per_microbatch_per_dp_rank")
ANY_MODEL = "the spec's model"  # the config of a plan that has no command
STOCK: dict[str, dict[str, Any]] = {
    ANY_MODEL: {},
    "llama3_debugmodel": dict(zip(_STOCK_NAMES, (2048, 8 * 2048), strict=True))
    | {"parallelism.pipeline_parallel_schedule": "Interleaved1F1B"},
    "llama3_8b": dict(zip(_STOCK_NAMES, (8192, 8192), strict=True)),
    "llama3_70b": dict(zip(_STOCK_NAMES, (8192, 8 * 8192), strict=True))
    | {"parallelism.tensor_parallel_degree": 8, MODE: "full"},
}


def settings_of(line: CommandLine, gpus: int) -> Settings:
    """The command's settings: its flags over its TOML file, its answer or its stock config."""
    flags, recompute_words = split_at_recompute_word(line.flags)
    config = dict(line.answer.get("config") or STOCK.get(flags.value("config") or "", {}))
    if name := flags.value("job.config_file"):
        path = line.located(name)
        try:
            sections = tomllib.loads(read_text(path, MAX_MIB, "config file"))
        except tomllib.TOMLDecodeError as error:
            raise InputError(f"{path}: is not TOML: {error}.") from None
        for section, keys in sections.items():
            for key, value in keys.items() if isinstance(keys, dict) else ():
                config[f"{section}.{key}"] = value
    if recompute_words and (mode := str(recompute_words[0]).partition(":")[2]):
        config[MODE] = mode
    compiles = any(config.get(name) is True for name in ("compile.enable", "training.compile"))
    features = (COUNTS_TOKENS,) * flags.has("module", "config") + (COMPILES,) * compiles
    return Settings(Flags((*Flags.of(config).words, *flags.words)), line.ranks or gpus, features)


def unknown_in(settings: Settings, line: CommandLine) -> list[str]:
    """The settings that tune does not know. One that bears on the batch or layout is refused."""
    stated = line.flags if COUNTS_TOKENS in settings.features else settings.flags
    unknown = stated.without(*_KNOWN.split())
    if names := unknown.only("training.*batch*", "training.*accumulation*", "*_degree").names:
        raise InputError(
            f"{names[0]}: is a setting of a fork or of a torchtitan before 0.2, so tune cannot "
            "read this job's batch and layout. Use the template form, with its own flags."
        )
    return unknown.names


def size_of(settings: Settings, name: str, default: int = 1) -> int:
    """The setting as a positive number, or else `default`, as for -1 (left to torchtitan)."""
    size = settings.flags.count(name)
    return size if size and size > 0 else default


def seq_of(settings: Settings) -> int:
    """The sequence length in tokens; 0 if a config function sets it."""
    if COUNTS_TOKENS in settings.features:
        return size_of(settings, "training.max_context_length", 0)
    return size_of(settings, "training.seq_len", 2048)


def model_of(settings: Settings, seq: int) -> dict[str, Any] | None:
    """The keys of a spec's `model` for a stock Llama 3; None for any other model."""
    value = settings.flags.value
    name = f"{value('model.name') or 'llama3'}_{value('model.flavor') or 'debugmodel'}"
    family, _, flavour = (value("config") or name).lower().partition("_")
    sizes = _LLAMA3.get(flavour.partition("_")[0]) if family == "llama3" else None
    common = {"arch": "llama", "tied_embeddings": False, "seq": seq}
    return dict(zip(_SHAPE, sizes, strict=True)) | common if sizes else None


def has_budget(settings: Settings) -> bool:
    """True if recomputation follows a memory budget."""
    return "budget" in (settings.flags.value(MODE) or "")


def split_at_recompute_word(flags: Flags) -> tuple[Flags, tuple[Word, ...]]:
    """Splits off the word `activation-checkpoint:MODE`, with that mode's own flags.

    Releases after 0.2 choose recomputation by this word, which comes last and is no flag's value.
    """
    for place, word in enumerate(flags.words):
        if isinstance(word, str) and word.startswith(RECOMPUTE_WORDS):
            rest = Flags(flags.words[:place] + flags.words[place + 1 :])
            own = "activation_checkpoint.*"
            return rest.without(own), (word, *rest.only(own).words)
    return flags, ()
