"""What counts as a secret, how programs may spell one, and the `{secret:NAME}` in its place.

Ranks get the values, from variables. No script, log or study does.
"""

import base64
import json
import os
import re
from collections.abc import Container, Iterable, Mapping
from itertools import count

REFERENCE = re.compile(r"\{secret:([A-Za-z_][A-Za-z0-9_]*)\}")
URL_PASSWORD = re.compile(r"""(?<=://)[^\s/:@"']*:([^\s/"']+)@""")
NOT_STORED = "TUNE_NOT_STORED"  # in a command, it lists variables as a spec's `secrets` does
SHORTEST = 8  # a shorter value is a setting, as in MAX_TOKEN_LENGTH
SHORTEST_PASSWORD = 4
_VARIABLE = re.compile(
    r"(?i)(^|[_-])(token|secret|pass(word|wd)|credentials?|(api)?key|pat)([_-]|$)"
)
# Names in which the word is about text or attention, as in MOE_TOKEN_DISPATCHER.
_OF_A_MODEL = re.compile(r"(?i)token_(dispatch|drop|len|loss|budget|count)|key_value|per_token")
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
_CONTROLS = {"\n": "n", "\r": "r", "\t": "t"}
_ESCAPES = r"\\{1,8}"  # each round of quoting doubles them


def is_credential(name: str, value: str) -> bool:
    """True if a flag or a key with this name and value holds a secret.

    Stricter than `is_secret`, since trainers have many flags with `token` or `key` in their names.
    """
    words = " ".join(words_in_name(name))
    if _SETTING.fullmatch(value):
        return False
    if _PASSWORD.fullmatch(words):
        return len(value) >= SHORTEST_PASSWORD
    is_named_so = _CREDENTIAL.fullmatch(words) and not _OF_A_TOKENIZER.fullmatch(words)
    return bool(is_named_so) and len(value) >= SHORTEST


def is_secret(name: str, value: str) -> bool:
    """True if an environment variable with this name and value holds a secret."""
    is_setting = len(value) < SHORTEST or re.search(r"(?i)(file|path|dir)$", name)
    is_named_so = _VARIABLE.search(_OF_A_MODEL.sub("", name)) is not None
    return (is_named_so and not is_setting) or is_credential(name, value)


def words_in_name(name: str) -> list[str]:
    """A name's words, without digits: `--save-dir`, `SAVE_DIR` and `saveDir` give save and dir."""
    return [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)]


def new_variable(name: str, taken: Container[str]) -> str:
    """A variable for the secret of the flag or key `name`, such as TUNE_SECRET_API_KEY."""
    stem = "_".join(["TUNE_SECRET", *map(str.upper, words_in_name(name))])
    numbered = (f"{stem}_{n}" if n > 1 else stem for n in count(1))
    return next(each for each in numbered if each not in taken)


def secret_values(env: Mapping[str, str], named: Iterable[str] = ()) -> list[str]:
    """The values of secret and `named` variables, and the passwords in URLs.

    The longest comes first, since one may contain another.
    """
    names = {*named, *(name for name, value in env.items() if is_secret(name, value))}
    passwords = (found for value in env.values() for found in URL_PASSWORD.findall(value))
    values = {*(env[name] for name in names if env.get(name)), *passwords}
    return sorted(values, key=lambda value: (-len(value), value))


def references_in(texts: Iterable[str]) -> list[str]:
    """The variables that `{secret:NAME}` names in the texts, each once and in order."""
    return list(dict.fromkeys(name for text in texts for name in REFERENCE.findall(text)))


def revealed(text: str, env: Mapping[str, str], *, is_json: bool = False) -> str:
    """The text with each `{secret:NAME}` that `env` has filled in; JSON-escaped if `is_json`."""

    def value(match: re.Match[str]) -> str:
        found = env.get(match[1], match[0])
        return json.dumps(found)[1:-1] if is_json else found

    return REFERENCE.sub(value, text)


def pattern_of(value: str) -> str:
    """A regex for the value, plain or escaped as by JSON, `repr`, a shell, a URL or HTML."""
    pattern = "".join(map(_character, value))
    # A short one must not be found inside a word or a number, such as a step's time.
    return pattern if len(value) >= SHORTEST else rf"(?<![\w.]){pattern}(?!\w|\.\d)"


def plain_part(value: str) -> str:
    """The value's longest run of ASCII letters and digits, which no escaping changes."""
    parts: list[str] = re.findall(r"[A-Za-z0-9]*", value)
    return max(parts, key=len)


def in_base64(value: str) -> list[str]:
    """The value in base64 at each of the three byte offsets, as inside a Basic header.

    The ends, which depend on the neighbouring bytes, are left off. A short value gives none.
    """
    if len(value) < SHORTEST:
        return []
    raw = os.fsencode(value)
    whole = (raw[skip : skip + (len(raw) - skip) // 3 * 3] for skip in range(3))
    return [base64.b64encode(each).decode() for each in whole]


def _character(char: str) -> str:
    """A regex for one character, plain or in any of its escaped forms."""
    if char.isascii() and char.isalnum():
        return char
    raw, units = os.fsencode(char), char.encode("utf-16-be", "surrogatepass").hex()
    coded = [
        "".join(f"%(?:25)?{byte:02x}" for byte in raw),
        "".join(f"{_ESCAPES}(?:x{byte:02x}|{byte:03o})" for byte in raw),
        "".join(f"{_ESCAPES}u{units[at : at + 4]}" for at in range(0, len(units), 4)),
        f"{_ESCAPES}(?:x{ord(char):02x}|U{ord(char):08x})",
        f"&#(?:0*{ord(char)}|x0*{ord(char):x});",
    ]
    others = {
        "'": ["'\"'\"'", r"'\\''", "''", "&apos;"],
        '"': ['""', "&quot;"],
        " ": [r"\+"],
        "&": ["&amp;"],
        "<": ["&lt;"],
        ">": ["&gt;"],
    }.get(char, [])
    control = [_ESCAPES + _CONTROLS[char]] if char in _CONTROLS else []
    # The plain one first would take the & of &amp; and leave the rest.
    plain = rf"\\{{0,8}}{re.escape(char)}" if char != "\\" else r"(?:\\{8}|\\{4}|\\{2}|\\)"
    return f"(?:(?i:{'|'.join(coded)})|{'|'.join([*others, *control, plain])})"
