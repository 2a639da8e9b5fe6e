"""Asks Hugging Face's Trainer about its job: the settings, and the model without its weights."""

from __future__ import annotations

import functools
import inspect
import os
import sys
from contextlib import suppress
from typing import Any

from .. import after_import, leave
from ..asking import answer, plain_fields
from ..script.libraries import is_stream
from .huggingface import checkpoints, guard

# What one process with no GPU cannot have. It is reported as given, and then turned off.
_NEEDS_DEVICES = ("deepspeed", "fsdp", "fsdp_config", "tf32", "torch_compile", "ddp_backend")
_BATCH = ("per_device_train_batch_size", "gradient_accumulation_steps")
_ROWS = 8  # that show whether a batch is padded
_given: dict[str, Any] = {}
_finished: list[int] = []  # the ids of the arguments that have been built


def install() -> None:
    """Registers the patches."""
    after_import("transformers.training_args", _patch_arguments)
    after_import("transformers.trainer", _patch_trainer)
    after_import("transformers.modeling_utils", _build_without_weights)


def _guard(args: Any) -> None:
    if getattr(args, "auto_find_batch_size", False):
        answer(finds_batch=True)
    if strays := guard(args):
        answer(set_in_code=strays)


def _patch_arguments(module: Any) -> None:
    original = module.TrainingArguments.__post_init__

    def post_init(args: Any) -> None:
        _guard(args)
        _given.update({name: getattr(args, name, None) for name in _NEEDS_DEVICES})
        for field in args.__dataclass_fields__.values():
            if field.name in _NEEDS_DEVICES:
                setattr(args, field.name, field.default)
        args.use_cpu = True
        original(args)
        version = sys.modules["transformers"].__version__
        answer(arguments={**plain_fields(args), **_given}, version=version, names=list(vars(args)))
        _finished.append(id(args))

    def assign(args: Any, name: str, value: Any) -> None:
        if (
            id(args) in _finished
            and name in _BATCH
            and sys._getframe(1).f_globals["__name__"] == "__main__"
        ):
            answer(sets_batch=True)
        object.__setattr__(args, name, value)

    module.TrainingArguments.__setattr__ = assign
    module.TrainingArguments.__post_init__ = post_init


def _build_without_weights(module: Any) -> None:
    """Has `from_pretrained` build the model on the meta device, from its config alone."""

    def from_pretrained(cls: Any, name: Any = None, *_: Any, **options: Any) -> Any:
        config = options.get("config")
        if config is None or isinstance(config, (str, os.PathLike)):
            where = {k: options[k] for k in ("revision", "cache_dir") if options.get(k)}
            config = cls.config_class.from_pretrained(config or name, **where)
        config.name_or_path = str(name)
        config._attn_implementation = "eager"  # the fused kernels need a GPU
        with sys.modules["torch"].device("meta"):
            model = cls._from_config(config)
        model.to = lambda *_, **__: model
        return model

    module.PreTrainedModel.from_pretrained = classmethod(from_pretrained)


def _patch_trainer(module: Any) -> None:
    answer(recomputes_partly=_recomputes_partly(sys.modules["transformers"].PreTrainedModel))

    signature = inspect.signature(module.Trainer.__init__)

    @functools.wraps(module.Trainer.__init__)
    def init(trainer: Any, model: Any = None, args: Any = None, *more: Any, **named: Any) -> None:
        if args is not None:
            _guard(args)
        steps = (trainer.training_step, trainer.compute_loss)
        answer(loss_modules=[each.__module__ for each in steps], tf32=_has_tf32())
        with suppress(Exception):  # its data may be anything
            _describe_data(signature.bind_partial(trainer, model, args, *more, **named).arguments)
        _describe(model, args, has_loss_function=named.get("compute_loss_func") is not None)
        leave()

    module.Trainer.__init__ = init


def _describe_data(given: dict[str, Any]) -> None:
    """Answers whether workers can load its data, and whether a batch is rows that are padded."""
    data, transformers = given["train_dataset"], sys.modules["transformers"]
    answer(is_indexed=hasattr(data, "__len__") and not is_stream(data))
    collate = given.get("data_collator") or transformers.DataCollatorWithPadding(
        given.get("processing_class")
    )
    rows = [data[place] for place in range(min(_ROWS, len(data)))]
    mask = collate([{k: v for k, v in x.items() if type(v) is not str} for x in rows])[
        "attention_mask"
    ]
    answer(pads=len(mask) == len(rows) and bool(mask[:, 0].all()) and not bool(mask.all()))


def _recomputes_partly(model: type) -> bool:
    """Whether this transformers can checkpoint only every Nth layer."""
    names = ("activation_checkpointing_enable", "gradient_checkpointing_enable")
    methods = [getattr(model, name) for name in names if hasattr(model, name)]
    return any("every_n_layers" in inspect.signature(each).parameters for each in methods)


def _has_tf32() -> bool:
    """Whether the script has turned TF32 on, by its arguments or through torch."""
    matmul = sys.modules["torch"].backends.cuda.matmul
    precision = getattr(matmul, "fp32_precision", None)  # once it is set, `allow_tf32` may raise
    return bool(_given.get("tf32") or (precision == "tf32" if precision else matmul.allow_tf32))


def _has_stock_loss(model: Any) -> bool:
    """Whether it is one of transformers' own causal LMs, with its loss and a bare output layer."""
    forward = type(model).forward
    is_causal = forward.__qualname__.endswith(("ForCausalLM.forward", "LMHeadModel.forward"))
    if not (is_causal and forward.__module__.startswith("transformers.models.")):
        return False
    is_bare = type(model.get_output_embeddings()) is sys.modules["torch"].nn.Linear
    return is_bare and not hasattr(model, "_loss_function")


def _describe(model: Any, args: Any, has_loss_function: bool) -> None:
    if args is not None:
        answer(arguments={**plain_fields(args), **_given})
    if model is not None:
        sizes = [(each.numel(), each.requires_grad) for each in model.parameters()]
        base = model.get_base_model() if hasattr(model, "get_base_model") else model
        kinds = (each.kind for each in inspect.signature(base.forward).parameters.values())
        takes_count = getattr(base, "accepts_loss_kwargs", inspect.Parameter.VAR_KEYWORD in kinds)
        answer(
            config=model.config.to_dict() if hasattr(model, "config") else None,
            trainable=sum(size for size, is_trained in sizes if is_trained),
            frozen=sum(size for size, is_trained in sizes if not is_trained),
            checkpoints=args is not None and checkpoints(model, args),
            weighs_tokens=bool(takes_count or has_loss_function),
            stock_loss=_has_stock_loss(base),
        )
