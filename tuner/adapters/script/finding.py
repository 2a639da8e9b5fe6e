"""Finds a script's knobs among its settings. A name only suggests; its value must fit the count.

A setting holds some multiple of a knob's quantity. So a micro-batch that is stated in tokens or
over all ranks is the same case as one in samples, and no convention needs a rule of its own.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any

from tuner.command.line import CommandLine
from tuner.command.sources import line_with, sources_of
from tuner.spec.schema import Setting

ACCUMULATION, WORKERS = "accumulation", "loader_workers"
_NAMES = {
    "mbs": r"batch(?!es|.?norm)|(^|[._-])m?bs$",
    ACCUMULATION: r"accum|(^|[._-])(gas|ga|grad.acc(.steps)?)$|update.freq"
    r"|(^|[._-])(num|n).micro|micro.steps",
    WORKERS: r"workers",
    "recompute": r"(grad(ient)?|act(ivation)?s?|use).(checkpoint|ckpt)|recompute|checkpoint.act",
    "compile": r"(^|[._-])(torch.?|use.|no.|disable.)?compile(.enabled?|.model)?$",
    "zero": r"zero(.stage)?$",
    "mp": r"(^|[._-])(tp(.size|.degree)?|tensor.(model.)?parallel(.size|.degree)?)$",
}
ROLES = tuple(_NAMES)
_NOT_OF_TRAINING = r"(^|[._-])(eval|val|valid|validation|test|infer\w*|preproc\w*|sample)([._-]|$)"
_SPLITS = r"(pipeline|context|sequence).(model.)?parallel(.size|.degree)?$|(^|\.)(pp|cp)(.size)?$"
_OF_A_RANK = r"micro|device|local|rank|gpu|mbs"
_OF_A_STEP = r"global|total|effective"
_IN_CODE = {  # each library's name for a setting, and what its line in the script has
    "transformers": {
        "mbs": ("per_device_train_batch_size", r"per_device_train_batch_size|Trainer\("),
        ACCUMULATION: ("gradient_accumulation_steps", r"gradient_accumulation_steps|Trainer\("),
    },
    "lightning": {
        "mbs": ("batch_size", r"DataLoader\("),
        ACCUMULATION: ("accumulate_grad_batches", r"accumulate_grad_batches|Trainer\("),
    },
    "accelerate": {
        "mbs": ("batch_size", r"DataLoader\("),
        ACCUMULATION: ("gradient_accumulation_steps", r"Accelerator\("),
    },
}
_LEVERS = {  # what any script can get through torch: the override, its name there, and its line
    WORKERS: ("loader", "num_workers", r"DataLoader\("),
    "prefetch": ("loader", "prefetch_factor", r"DataLoader\("),
    "pin_memory": ("loader", "pin_memory", r"DataLoader\("),
    "sync_once": ("ddp", "no_sync", r"\.backward\("),
    "channels_last": ("model", "channels_last", r"\.to\(|\.cuda\("),
    "compile": ("model", "compile", r"\.to\(|\.cuda\("),
    "bf16": ("model", "bf16", r"\.backward\("),
    "fused_optimizer": ("optimizer", "fused", r"(Adam|AdamW|SGD)\("),
}
Parsed = Mapping[str, Mapping[str, Any]]  # each setting's value and spellings, by name


def of_interest(parsed: Parsed, named: Mapping[str, str]) -> Parsed:
    """The settings that may be knobs. Only those are stored."""
    wanted = {_plain(name) for name in named.values()}
    pattern = "|".join(_NAMES.values())
    return {k: v for k, v in parsed.items() if re.search(pattern, k, re.I) or _plain(k) in wanted}


@dataclass(frozen=True)
class Watched:
    """What the first launch showed of a script, and the settings that follow from it."""

    line: CommandLine
    named: Mapping[str, str]  # by the user, for each role

    @property
    def seen(self) -> Mapping[str, Any]:
        """The probe's facts."""
        return self.line.answer

    @property
    def loader(self) -> Mapping[str, Any]:
        """The facts on the loader that it trains on; none if it has no DataLoader."""
        return dict(self.seen.get("loader", {}))

    @cached_property
    def mp(self) -> int:
        """The ranks that share a sample, as its settings say."""
        sizes = (value for _, value in self._candidates("mp"))
        return next((size for size in sizes if size > 0 and self.seen["ranks"] % size == 0), 1)

    @property
    def other_split(self) -> str | None:
        """The setting by which it splits its layers or its sequences over ranks, if it does."""
        names = (k for k, own in self._parsed.items() if own["value"] > 1 and re.search(_SPLITS, k))
        return next(names, None)

    @property
    def dp(self) -> int:
        """Its replicas."""
        return int(self.seen["ranks"] // self.mp)

    @cached_property
    def mbs(self) -> int:
        """The samples in a micro-batch. The model's rows may be crops or pairs, or come second."""
        rows, *more = self.seen.get("shape") or [None]
        loaded = self.loader.get("batch_size")
        # A loaded batch may be split among the micro-batches, or among the ranks.
        if loaded and not (rows and loaded in (rows * self.seen["calls"], rows * self.dp)):
            return int(loaded)
        stated = {value for _, value in self._candidates("mbs")}
        is_second = rows and more and more[0] in stated and not any(x % rows == 0 for x in stated)
        return int(more[0] if is_second else rows or 1)

    @property
    def micro_batches(self) -> int:
        """Its backward passes in a step, or the calls of its model if those are fewer."""
        return int(min(filter(None, [self.seen["passes"], self.seen.get("calls")]), default=1))

    @property
    def gbs(self) -> int:
        """The samples in a step."""
        return self.mbs * self.micro_batches * self.dp

    @cached_property
    def settings(self) -> dict[str, Setting]:
        """The setting for each role that has one. The batch has both of its own, or neither."""
        found = {role: self._setting(role) for role in ROLES}
        if not found["mbs"] or self.why_batch_is_held(found[ACCUMULATION], found["mbs"]):
            found["mbs"] = found[ACCUMULATION] = None
        if not (found[ACCUMULATION] or self._has_total):  # fewer replicas would change the batch
            found["mp"] = None
        settings = {role: setting for role, setting in found.items() if setting}
        for role in (each for each in self._levers if each not in settings):
            library, name, pattern = _LEVERS[role]
            where = line_with(pattern, sources_of(self.line)) or self.line.program
            settings[role] = Setting(spellings=(name,), library=library, where=where)
        return settings

    @property
    def _levers(self) -> list[str]:
        """The levers that the script has not pulled, and that keep its job."""
        seen, loader = self.seen, self.loader
        has_loader = loader.get("dataset") and not loader["is_stream"]
        module, name = seen.get("optimizer", ("", ""))
        is_stock = module.startswith("torch.optim.") and name in ("Adam", "AdamW", "SGD")
        is_plain = "model" in seen and not (seen.get("has_engine") or seen.get("is_sharded"))
        is_possible = {
            WORKERS: has_loader,
            "prefetch": has_loader,
            "pin_memory": has_loader and not loader["pin_memory"],
            "sync_once": seen.get("is_ddp") and not seen.get("library"),
            "channels_last": seen.get("convolves"),
            "compile": is_plain and not seen["compile"],
            "bf16": is_plain and not (seen.get("is_bf16") or seen["scales_loss"]),
            # Under a loss scale a fused optimizer's gradient is scaled, and cannot be compared.
            "fused_optimizer": is_stock and not (seen.get("is_fused") or seen["scales_loss"]),
        }
        return [role for role, is_so in is_possible.items() if is_so]

    def why_batch_is_held(self, accumulation: Setting | None, mbs: Setting | None) -> str | None:
        """The reason that the micro-batch cannot change with these settings, if there is one."""
        if not (accumulation or self._has_total or self.micro_batches > 1):
            return "the script cannot accumulate, so it would change the global batch"
        is_in_code = any(each and each.library == "accelerate" for each in (accumulation, mbs))
        if is_in_code and self.seen.get("reads_length"):
            return "the script counts by its loader's length, which another batch would change"
        return None

    @property
    def why_no_mbs(self) -> str:
        """Why `settings` has no micro-batch."""
        why = self.why_batch_is_held(self._setting(ACCUMULATION), self._setting("mbs"))
        return why or f"none of its settings is {self.mbs}. Name one with --knob mbs=SETTING"

    def value_of(self, role: str) -> int:
        """The value that the script gave a role's setting."""
        return next((value for _, value in self._candidates(role)), 0)

    @cached_property
    def _has_total(self) -> bool:
        """True if a setting states the step's batch, so that the script derives the rest."""
        totals = {self.gbs * each // ranks for each in self._tokens for ranks in (1, self.dp)}
        stated = dict(self._candidates("mbs"))
        fitting = [name for name in stated if stated[name] in totals]
        # Two values may agree by chance, so a name must tell the two batches apart.
        is_apart = re.search(f"{_OF_A_STEP}|{_OF_A_RANK}", " ".join(stated), re.I)
        return bool(is_apart and fitting) and (self.micro_batches > 1 or len(fitting) > 1)

    @property
    def _tokens(self) -> Sequence[int]:
        """What a sample may count as: one, or its tokens."""
        return [1, *self.seen.get("shape", [])[1:]]

    def _setting(self, role: str) -> Setting | None:
        """The first setting whose value fits what was counted, or else the library's own."""
        units = {
            "mbs": [(self.mbs, scale) for scale in self._tokens],
            ACCUMULATION: [(self.micro_batches, 1)],
            WORKERS: [(self.loader.get("num_workers", -1), 1)],
        }.get(role)
        for name, value in self._candidates(role):
            own = self._parsed[name]
            setting = Setting(spellings=own["spellings"], on=own.get("on"), off=own.get("off"))
            if role in ("recompute", "compile"):
                is_inverse = bool(re.search(r"(^|\.)(no|disable)[_-]", name))
                if is_inverse:
                    setting = setting.model_copy(update={"on": setting.off, "off": setting.on})
                other = setting.off if self.seen[role] else setting.on
                if other is not None and (bool(value) != is_inverse) == self.seen[role]:
                    return setting
            elif units is None:
                return setting
            for quantity, scale in units or ():
                if value in (quantity * scale, quantity * scale * self.dp):
                    is_total = value != quantity * scale
                    return setting.model_copy(update={"scale": scale, "is_total": is_total})
        if named := self.named.get(role):  # the script reads it in a way that the probe misses
            return _as_named(named, is_switch=role in ("recompute", "compile"))
        return self._in_code(role)

    def _in_code(self, role: str) -> Setting | None:
        library = self.seen.get("library", "")
        name, pattern = _IN_CODE.get(library, {}).get(role, ("", ""))
        is_plain = self.loader.get("is_plain") and self.loader["batch_size"] == self.mbs
        can_rebuild = is_plain or role == ACCUMULATION or library == "transformers"
        if not (name and can_rebuild) or (
            library == "accelerate" and self.loader.get("place") is None
        ):
            return None
        where = line_with(pattern, sources_of(self.line)) or self.line.program
        return Setting(spellings=(name,), library=library, where=where)

    def _candidates(self, role: str) -> Iterator[tuple[str, int]]:
        """The settings that a role's name suggests, with their values, the likeliest first."""
        if named := self.named.get(role):
            spelled = {
                k: {_plain(k), *map(_plain, v["spellings"])} for k, v in self._parsed.items()
            }
            names = [name for name in self._parsed if _plain(named) in spelled[name]]
        else:
            names = [name for name in self._parsed if _suggests(name, role)]
        # A deeper or a longer name is of some part, such as `optim.compile` or `probe_workers`.
        names.sort(key=lambda name: (name.count("."), len(name)))
        names.sort(key=lambda x: (not re.search(_OF_A_RANK, x), bool(re.search(_OF_A_STEP, x))))
        is_switch = role in ("recompute", "compile")
        values = ((name, self._parsed[name]["value"]) for name in names)
        return (each for each in values if isinstance(each[1], bool) == is_switch)

    @cached_property
    def _parsed(self) -> Parsed:
        """What it parsed, with the command's own words that no known parser has claimed.

        A script with no such parser may set its own variables from `--name=value`.
        """
        parsed = dict(self.seen["parsed"])
        text = "".join(sources_of(self.line).values())
        if not parsed and re.search(r"sys\.argv|\bexec\(", text):
            parsed = dict(self.seen["globals"])
        claimed = {
            _plain(word) for each in self.seen["parsed"].values() for word in each["spellings"]
        }
        for word, after in pairwise([*map(str, self.line.flags.words), ""]):
            name, equals, value = word.partition("=")
            value = value if equals else after * word.startswith("--")
            if value.isdecimal() and len(value) < 16 and _plain(name) not in claimed:
                parsed[name.lstrip("-")] = {"value": int(value), "spellings": [name + equals]}
        return parsed


def _suggests(name: str, role: str) -> bool:
    is_other = role == "mbs" and re.search(_NAMES[ACCUMULATION], name, re.I)
    is_of_training = not re.search(_NOT_OF_TRAINING, name, re.I)
    return bool(re.search(_NAMES[role], name, re.I)) and is_of_training and not is_other


def _as_named(name: str, *, is_switch: bool) -> Setting:
    """A setting from the user's spelling: `--flag`, or `key` for `key=value`."""
    spelling = name if name.startswith("-") or name.endswith("=") else f"{name}="
    if not is_switch:
        return Setting(spellings=(spelling,))
    if spelling.endswith("="):
        return Setting(spellings=(spelling,), on=(f"{spelling}True",), off=(f"{spelling}False",))
    return Setting(spellings=(spelling,), on=(spelling,), off=())


def _plain(name: str) -> str:
    return name.strip("-+=").replace("-", "_")
