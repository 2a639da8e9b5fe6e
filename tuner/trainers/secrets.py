"""What counts as a secret, and the `{secret:NAME}` that is stored in place of one.

Ranks get the values, from variables. No script, log or study does.
"""

import json
import re
from collections.abc import Iterable, Mapping

from tuner.trainers.naming import words_in_name

REFERENCE = re.compile(r"\{secret:([A-Za-z_][A-Za-z0-9_]*)\}")
URL_PASSWORD = re.compile(r"""(?<=://)[^\s/:@"']*:([^\s/"']+)@""")
SHORTEST = 8  # a shorter value is a setting, as in MAX_TOKEN_LENGTH
SHORTEST_PASSWORD = 4
_VARIABLE = re.compile(
    r"(?i)(^|[_-])(token|secret|pass(word|wd)|credentials?|(api)?key|pat)([_-]|$)"
)
_PASSWORD = re.compile(r".*pass(word|wd|phrase)|.* (pass|pwd)")
_SERVICES = "api|access|secret|private|auth|account|license|app|wandb|comet|openai|hf|sas"
_CREDENTIAL = re.compile(
    rf".*(token|secret|credentials?|authorization|({_SERVICES}) ?key( id)?)|(.* )?(pat|auth)"
)
_OF_A_TOKENIZER = re.compile(
    r".*\b(eo[sdt]|bos|pad(ding)?|unk|sep|cls|mask|special|start|end|stop|image|video|audio|per"
    r"|placeholder|response|instance|class|trigger|initializer|max|min|num) ?token"
)
_SETTING = re.compile(r"(?i)true|false|none|null|auto|[<\[].*[>\]]|[$/~].*/.*|\.\.?/.*|\$\{?\w+\}?")


def is_credential(name: str, value: str) -> bool:
    """For a flag or a key. Trainers have many with `token` or `key` in their names."""
    words = " ".join(words_in_name(name))
    if _SETTING.fullmatch(value):
        return False
    if _PASSWORD.fullmatch(words):
        return len(value) >= SHORTEST_PASSWORD
    is_named_so = _CREDENTIAL.fullmatch(words) and not _OF_A_TOKENIZER.fullmatch(words)
    return bool(is_named_so) and len(value) >= SHORTEST


def is_secret(name: str, value: str) -> bool:
    """For a variable."""
    is_setting = len(value) < SHORTEST or re.search(r"(?i)(file|path|dir)$", name)
    return (_VARIABLE.search(name) is not None and not is_setting) or is_credential(name, value)


def secret_values(env: Mapping[str, str], named: Iterable[str] = ()) -> list[str]:
    """With the passwords in URLs. The longest first, as one may hold another."""
    names = {*named, *(name for name, value in env.items() if is_secret(name, value))}
    passwords = (found for value in env.values() for found in URL_PASSWORD.findall(value))
    values = {*(env[name] for name in names if env.get(name)), *passwords}
    return sorted(values, key=lambda value: (-len(value), value))


def references_in(texts: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(name for text in texts for name in REFERENCE.findall(text)))


def revealed(text: str, env: Mapping[str, str], *, is_json: bool = False) -> str:
    def value(match: re.Match[str]) -> str:
        found = env.get(match[1], match[0])
        return json.dumps(found)[1:-1] if is_json else found

    return REFERENCE.sub(value, text)
