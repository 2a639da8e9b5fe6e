"""A trainer's own YAML or JSON file, read as that trainer reads it."""

import hashlib
import json
from itertools import islice
from pathlib import Path
from typing import Any

import yaml

from tuner.command.deepspeed_json import read_json
from tuner.errors import InputError
from tuner.spec.document import MAX_MIB, MAX_VALUES, read_text

CONFIG_SUFFIXES = (".yaml", ".yml", ".json")


def read_config(path: Path) -> dict[str, Any]:
    """The mapping in a YAML or JSON file. Any other content is an input error."""
    if path.suffix == ".json":
        return read_json(path)
    try:
        content = yaml.safe_load(read_text(path, MAX_MIB, "config file"))
        pieces = json.JSONEncoder(default=str).iterencode(content)
        is_too_large = any(islice(pieces, MAX_VALUES, None))  # with its aliases expanded
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise InputError(f"{path}, line {line}: is not YAML: {error.problem}.") from None
    except (yaml.YAMLError, ValueError, TypeError, RecursionError):
        raise InputError(f"{path}: is not YAML that can be read. Is it the right file?") from None
    if is_too_large:
        raise InputError(f"{path}: expands to over {MAX_VALUES} values. Is it the right file?")
    if not isinstance(content, dict):
        raise InputError(f"{path}: must hold `key: value` lines.")
    return {str(name): value for name, value in content.items()}


def digest_of(config: dict[str, Any]) -> str:
    """A digest of a config's settings, which a comment or a blank line does not change."""
    return hashlib.sha256(json.dumps(config, default=str).encode()).hexdigest()[:16]
