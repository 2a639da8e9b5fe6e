"""Which variables hold secrets. Ranks get their values; no script, log or study does."""

import re
from collections.abc import Iterable, Mapping

_NAME = re.compile(r"(?i)(^|[_-])(token|secret|pass(word|wd)|credentials?|(api)?key|pat)([_-]|$)")
_SHORTEST = 8  # a shorter value is a setting, as in MAX_TOKEN_LENGTH


def is_secret(name: str, value: str) -> bool:
    is_setting = len(value) < _SHORTEST or re.search(r"(?i)(file|path|dir)$", name)
    return _NAME.search(name) is not None and not is_setting


def secret_values(env: Mapping[str, str], named: Iterable[str] = ()) -> list[str]:
    """The longest first, as one may hold another."""
    names = {*named, *(name for name, value in env.items() if is_secret(name, value))}
    return sorted((env[name] for name in names if env.get(name)), key=len, reverse=True)
