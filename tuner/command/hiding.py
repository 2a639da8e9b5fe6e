"""Moves a spec's secrets to variables of this process, and leaves `{secret:NAME}` behind."""

import json
import os
import re
from collections.abc import Mapping, Sequence
from functools import partial

from tuner.command.line import is_python
from tuner.command.secrets import (
    REFERENCE,
    SHORTEST,
    SHORTEST_PASSWORD,
    URL_PASSWORD,
    is_credential,
    is_secret,
    new_variable,
    pattern_of,
    plain_part,
    references_in,
)
from tuner.spec.fields import PLACEHOLDER
from tuner.spec.schema import Spec

_ASSIGNMENT = re.compile(r"(-{0,2}[A-Za-z_][\w.-]*)=(.*)", re.DOTALL)
# Inside a longer word: a shell's line, JSON, a URL's query or a header.
_NAME = r"(?<![\w.-])(?=(?P<name>--[\w.-]+(?= )|[\w.-]+(?=\\?[\"']?\s*[=:]))"
_VALUE = r"""(?:"((?:[^"\\]|\\.)+)"|'([^']+)'|(?:Bearer |Basic )?([^\s"'&,;}\\]+))"""
_PAIR = re.compile(rf"""{_NAME}\\?["']?\s*[=: ]\s*(?:\\(?="))?{_VALUE})""")
_KNOWN_SHAPES = re.compile(
    r"(?<![\w-])(hf_[A-Za-z0-9]{30,}|gh[pousr]_[A-Za-z0-9]{30,}|github_pat_\w{30,}|glpat-[\w-]{20,}"
    r"|sk-[\w-]{32,}|xox[abp]-[\w-]{20,}|AKIA[A-Z0-9]{16}|(?<=hooks\.slack\.com/services/)[\w/]+)"
)


class SecretHider:
    """Replaces secrets in text with `{secret:NAME}`, and collects their values in `found`.

    `known` holds secret variables, whose values are hidden wherever they appear.
    """

    def __init__(self, known: Mapping[str, str]) -> None:
        self._known = dict(sorted(known.items(), key=lambda item: (-len(item[1]), item[0])))
        self.found: dict[str, str] = {}

    def words(self, words: Sequence[str]) -> tuple[str, ...]:
        """A command's words with secrets hidden. Each value is judged by its flag's name."""
        hidden = []
        for before, word in zip(("", *words), words, strict=False):
            if match := _ASSIGNMENT.fullmatch(word):
                hidden.append(f"{match[1]}={self.value(match[1], match[2])}")
            else:
                is_a_value = re.fullmatch(r"--?[\w.-]+", before) and not word.startswith("--")
                hidden.append(self.value(before if is_a_value else "", word))
        return tuple(hidden)

    def json(self, text: str) -> str:
        """A JSON text with the secrets in its strings hidden; unchanged if it has none."""

        def walk(key: str, value: object) -> object:
            if isinstance(value, dict):
                return {name: walk(name, each) for name, each in value.items()}
            if isinstance(value, list):
                return [walk(key, each) for each in value]
            return self.value(key, value) if isinstance(value, str) else value

        content = json.loads(text)
        return text if (hidden := walk("", content)) == content else json.dumps(hidden)

    def value(self, name: str, text: str) -> str:
        """The value of the flag, key or variable `name`, with any secret in it hidden."""
        if len(text) >= SHORTEST and self._known.get(name) == text:
            self.found[name] = text  # by its own name, though another may hold the same
            return f"{{secret:{name}}}"
        if self._is_whole_secret(name, text):
            return self._reference(name, text)
        for variable, secret in self._known.items():
            if len(secret) >= SHORTEST_PASSWORD and plain_part(secret) in text:
                either = f"{REFERENCE.pattern}|{pattern_of(secret)}"
                text = re.sub(either, partial(self._replacement, variable), text)
        text = self._without_pairs(text)
        for pattern in (URL_PASSWORD, _KNOWN_SHAPES):
            for match in reversed(list(pattern.finditer(text))):
                if "{" not in match[0] and not match[1].startswith("$"):
                    start, end = match.span(1)
                    text = text[:start] + self._reference(name.lower(), match[1]) + text[end:]
        return text

    def _without_pairs(self, text: str) -> str:
        """Hides the secret values of `name=value` and similar pairs inside a longer text."""
        kept, done = "", 0
        for match in _PAIR.finditer(text):  # they overlap, as one's value may hold another
            start, end = match.span(next(n for n in (2, 3, 4) if match[n] is not None))
            if start >= done and self._is_whole_secret(match["name"], text[start:end]):
                kept += text[done:start] + self._reference(match["name"], text[start:end])
                done = end
        return kept + text[done:]

    def _is_whole_secret(self, name: str, text: str) -> bool:
        """True if all of `text` is a secret, and it holds no reference or placeholder."""
        if "{secret:" in text or "\0" in text or name == "secret" or PLACEHOLDER.search(text):
            return False
        return is_secret(name, text) if _is_a_variable(name) else is_credential(name, text)

    def _replacement(self, variable: str, match: re.Match[str]) -> str:
        """The replacement for a known secret's match. A match that is a reference stays."""
        return match[0] if match[1] else self._reference(variable, match[0])

    def _reference(self, name: str, value: str) -> str:
        """The `{secret:NAME}` for a value: by the variable that holds it, or else a new one."""
        taken = self._known | self.found
        variable = next((each for each in taken if taken[each] == value), None)
        if variable is None:
            is_free = _is_a_variable(name) and name not in taken
            variable = name if is_free else new_variable(name, self.found)
        self.found[variable] = value
        return f"{{secret:{variable}}}"


def known_secrets(listed: Sequence[str], environ: Mapping[str, str] = os.environ) -> dict[str, str]:
    """The secret variables: those `listed`, and those that look like secrets."""
    return {
        name: value
        for name, value in environ.items()
        if name in listed or (len(value) >= SHORTEST and is_secret(name, value))
        if name.isascii() and name.isidentifier()
    }


def without_secrets(spec: Spec) -> Spec:
    """The spec with references in place of its secrets, which move to `os.environ`."""
    hidden, secrets = split_secrets(spec, os.environ)
    os.environ.update(secrets)
    return hidden


def split_secrets(spec: Spec, environ: Mapping[str, str]) -> tuple[Spec, dict[str, str]]:
    """The spec with references in place of its secrets, and their values by variable.

    The secrets in `environ` are hidden too, wherever the spec holds them.
    """
    moved = {
        name: value
        for name, value in spec.env.items()
        if (name in spec.secrets or is_secret(name, value)) and not REFERENCE.search(value)
    }
    passed_on = [name for name, value in spec.env.items() if value == f"{{secret:{name}}}"]
    listed = tuple(dict.fromkeys([*spec.secrets, *moved, *passed_on]))
    hider = SecretHider(known_secrets(listed, environ) | moved)
    env = {k: hider.value(k, v) for k, v in spec.env.items() if k not in (*moved, *passed_on)}
    changes: dict[str, object] = {"env": env, "secrets": listed}
    if trainer := spec.trainer:
        kept = int(is_python(trainer.command[0]))  # the driver itself needs that path
        parts = {
            "prefix": hider.words(trainer.prefix),
            "command": (*trainer.command[:kept], *hider.words(trainer.command[kept:])),
            "trial_args": hider.words(trainer.trial_args),
            "captured": hider.words(trainer.captured),
            "captured_from": hider.words(trainer.captured_from),
            "deepspeed_json": trainer.deepspeed_json and hider.json(trainer.deepspeed_json),
        }
        changes["trainer"] = trainer.model_copy(update=parts)
    return spec.model_copy(update=changes), moved | hider.found


def json_without_secrets(text: str) -> str:
    """A JSON text with references in place of its secrets, which move to `os.environ`."""
    hider = SecretHider(known_secrets(()))
    hidden = hider.json(text)
    os.environ.update(hider.found)
    return hidden


def referenced_secrets(spec: Spec) -> list[str]:
    """The variables that `{secret:NAME}` names in the spec's `env` and its trainer's text."""
    trainer = spec.command
    words = [*trainer.prefix, *trainer.command, *trainer.trial_args]
    return references_in([*spec.env.values(), *words, trainer.deepspeed_json or ""])


def _is_a_variable(name: str) -> bool:
    return re.fullmatch(r"[A-Z_][A-Z0-9_]*", name) is not None
