"""The settings that a script really parsed, and the words that would change each."""

from __future__ import annotations

import functools
import re
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from .. import after_import, before

parsed: dict[str, dict[str, Any]] = {}  # by name. Only whole numbers and switches are kept
_takes_more: list[bool] = []  # a parser has left the words that it does not know to the script


def install() -> None:
    """Registers the patches."""
    after_import("argparse", lambda m: _see(m.ArgumentParser, "parse_known_args", _of_argparse))
    after_import("jsonargparse", lambda m: _see(m.ArgumentParser, "parse_args", _of_jsonargparse))
    after_import("omegaconf", _patch_omegaconf)
    after_import("hydra.core.utils", _patch_hydra)
    after_import("torch.optim.optimizer", lambda m: before(m.Optimizer, "__init__", _of_own_config))


def globals_of_the_script() -> dict[str, dict[str, Any]]:
    """The script's own variables, as settings of the form `--name=value`."""
    own = {k: v for k, v in vars(sys.modules["__main__"]).items() if isinstance(v, int)}
    return _joined(own, "--")


def _see(owner: Any, name: str, note: Callable[[Any, Any], None]) -> None:
    """Has a function hand its first argument and its result to `note`."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def function(*given: Any, **named: Any) -> Any:
        result = original(*given, **named)
        note(given[0] if given else None, result)
        return result

    setattr(owner, name, function)


def _of_argparse(parser: Any, result: Any) -> None:
    caller = sys._getframe(2).f_globals.get("__name__")
    if caller not in ("argparse", "transformers.hf_argparser") and parser.add_help:  # these refuse
        _takes_more.append(True)
    for action in parser._actions:
        flags, value = action.option_strings, getattr(result[0], action.dest, "")
        if not (flags and isinstance(value, (int, type(None)))):
            continue
        found = {"value": value, "spellings": sorted(flags, key=lambda flag: flag[1] != "-")}
        if action.nargs == 0 and action.const is None:  # --x and --no-x
            found.update(on=flags[:1], off=flags[-1:])
        elif action.nargs == 0 or (action.nargs == "?" and value is None):
            bare, absent = ("on", "off") if action.const else ("off", "on")
            found.update({"value": bool(value), bare: flags[:1]})
            if bool(action.default) != bool(action.const):
                found[absent] = []
        elif isinstance(value, bool):
            found.update(on=[flags[0], "True"], off=[flags[0], "False"])
        if found["value"] is not None:
            parsed[action.dest] = found


def _of_jsonargparse(_: Any, result: Any) -> None:
    values = result.as_dict()
    parsed.update(_joined(values.get(values.get("subcommand"), values), "--"))


def _patch_omegaconf(module: Any) -> None:
    """A config takes overrides if the script merges words into it."""
    config = module.OmegaConf
    takes_words: list[bool] = []

    def note(_: Any, merged: Any) -> None:
        if takes_words and config.is_dict(merged):
            parsed.update(_joined(config.to_container(merged), ""))

    _see(config, "from_dotlist", lambda *_: takes_words.append(True))
    _see(config, "merge", note)


def _patch_hydra(module: Any) -> None:
    run_job = module.run_job

    @functools.wraps(run_job)
    def note_and_run(*given: Any, **named: Any) -> Any:
        if "config" in named:
            values = sys.modules["omegaconf"].OmegaConf.to_container(named["config"])
            parsed.update(_joined({**values, "hydra": None}, ""))
        return run_job(*given, **named)

    module.run_job = note_and_run


def _of_own_config(*_: Any, **__: Any) -> None:
    """A script that reads `--section.key=value` itself holds its config as it builds an optimizer.

    The config is the outermost such variable. A trial shows whether a setting has any effect.
    """
    has_dotted = any(re.match(r"--\w+\.\w", word) for word in sys.argv)
    if any("." in name for name in parsed) or not (_takes_more or has_dotted):
        return
    found: dict[str, dict[str, Any]] = {}
    frame: Any = sys._getframe()
    while frame := frame.f_back:
        for name in ("conf", "config", "cfg"):
            with suppress(Exception):  # it may be anything
                settings = _joined(_sections_of(frame.f_locals[name]), "--")
                found = {k: v for k, v in settings.items() if "." in k} or found
    parsed.update(found)


def _sections_of(config: Any) -> Any:
    """A config object as a mapping. Any other value is itself."""
    if hasattr(type(config), "__dataclass_fields__"):
        return {
            name: _sections_of(getattr(config, name, None)) for name in config.__dataclass_fields__
        }
    return config.to_dict() if hasattr(type(config), "to_dict") else config


def _joined(values: Mapping[Any, Any], start: str, section: str = "") -> dict[str, dict[str, Any]]:
    """A nested config's settings, each spelled as `start`, its dotted name and `=`."""
    found = {}
    for key, value in values.items():
        spelling = f"{start}{section}{key}="
        if isinstance(value, Mapping):
            found.update(_joined(value, start, f"{section}{key}."))
        elif isinstance(value, int):
            found[f"{section}{key}"] = setting = {"value": value, "spellings": [spelling]}
            if isinstance(value, bool):
                setting.update(on=[f"{spelling}True"], off=[f"{spelling}False"])
    return found
