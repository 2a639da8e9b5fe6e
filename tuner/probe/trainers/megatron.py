"""The probe in Megatron: the arguments that it resolves, and its verdict on each candidate."""

from __future__ import annotations

import argparse
import sys
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

from .. import after_import
from ..asking import answer, candidates, judge, plain_fields


def install() -> None:
    """Registers the patches."""
    after_import("torch.cuda", _assume_a_gpu)
    for name in ("megatron.training.arguments", "megatron.arguments"):
        after_import(name, _patch_arguments)


def _assume_a_gpu(cuda: Any) -> None:
    """Some checks ask for the GPU's generation. Blackwell passes the most, so none is lost."""
    cuda.get_device_capability = lambda *_, **__: (10, 0)
    cuda.get_device_properties = lambda *_, **__: SimpleNamespace(major=10, minor=0)


def _patch_arguments(module: Any) -> None:
    if not hasattr(module, "validate_args"):
        return
    parse, validate = module.parse_args, module.validate_args
    parsers, parse_known = [], argparse.ArgumentParser.parse_known_args
    calls = []

    def remembering_parser(parser: Any, *positional: Any, **named: Any) -> Any:
        parsers.append(parser)
        return parse_known(parser, *positional, **named)

    def remembering_call(*positional: Any, **named: Any) -> Any:
        calls.append((positional, named))
        return parse(*positional, **named)

    def check(args: Any, *defaults: Any) -> None:
        validate(args, *defaults)
        if hasattr(module, "core_transformer_config_from_args"):
            module.core_transformer_config_from_args(args)

    def validate_and_answer(args: Any, *defaults: Any) -> None:
        check(args, *defaults)
        answer(arguments=plain_fields(args), names=list(vars(args)))
        if not candidates:
            _answer_vocabulary(args)
        positional, named = calls[-1]
        if hasattr(module, "add_megatron_arguments"):  # building the parser costs the most
            parser, positional, named = parsers[-1], (), {}
            module.add_megatron_arguments = lambda _: parser
        judge(lambda: check(parse(*positional, **named), *defaults))

    argparse.ArgumentParser.parse_known_args = remembering_parser  # type: ignore[method-assign,assignment]
    module.parse_args, module.validate_args = remembering_call, validate_and_answer


def _answer_vocabulary(args: Any) -> None:
    """Builds the tokenizer as Megatron would, if its files are on this machine."""
    for name in ("megatron.training.global_vars", "megatron.global_vars"):
        with suppress(Exception):
            answer(vocab=sys.modules[name].build_tokenizer(args).vocab_size)
