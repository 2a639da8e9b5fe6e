"""A trainer's own YAML or JSON file, read as that trainer reads it."""

import hashlib
import json
from itertools import islice
from pathlib import Path
from typing import Any

import yaml

from tuner.errors import InputError
from tuner.spec.document import MAX_MIB, MAX_VALUES, parsing, read_json, read_text

CONFIG_SUFFIXES = (".yaml", ".yml", ".json")


def read_config(path: Path) -> dict[str, Any]:
    """The mapping in a YAML or JSON file. Any other content is an input error."""
    if path.suffix == ".json":
        return read_json(path)
    text = read_text(path, MAX_MIB, "config file")
    with parsing(path, text):
        content = yaml.safe_load(text)
        pieces = json.JSONEncoder(default=str).iterencode(content)  # with its aliases expanded
        if any(islice(pieces, MAX_VALUES, None)):
            raise InputError(f"{path}: expands to over {MAX_VALUES} values. Is it the right file?")
    if not isinstance(content, dict):
        raise InputError(f"{path}: must hold `key: value` lines.")
    return {str(name): value for name, value in content.items()}


def digest_of(config: dict[str, Any]) -> str:
    """A digest of a config's settings, which a comment or a blank line does not change."""
    return hashlib.sha256(json.dumps(config, default=str).encode()).hexdigest()[:16]
