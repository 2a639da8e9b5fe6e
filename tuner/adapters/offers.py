"""Which of a trainer's switches a job searches, and with which values."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from tuner.adapters.users import Description
from tuner.knobs.knob import Knob, Value
from tuner.knobs.switches import OF_EXPERTS, SWITCHES

Scope = Literal["all", "cpu", "none"]  # `cpu` leaves out the switches that need a GPU


@dataclass(frozen=True)
class Offer:
    """A trainer's own knobs for one job, and what a spec has of them unless it says otherwise."""

    knobs: tuple[Knob, ...]
    on: Mapping[str, Value]  # the switches that the command has on
    offered: Mapping[str, tuple[Value, ...]]
    values: Mapping[str, Sequence[Value | None]]

    @classmethod
    def of(
        cls,
        knobs: Sequence[Knob],
        found: Description,
        scope: Scope,
        users: Collection[str],
        *,
        has_experts: bool,
    ) -> "Offer":
        """`users` names the user's own knobs. One of them replaces the switch of its name."""
        kept = tuple(
            knob
            for knob in knobs
            if knob.level != "switch" or knob.name not in users
            if has_experts or knob not in OF_EXPERTS
        )
        on, offered, values = {}, {}, dict[str, Sequence[Value | None]]()
        for knob in kept:
            own = {**(found.present or {}), **found.switches}.get(knob.name, knob.default)
            if knob.level != "switch":
                values[knob.name] = knob.values if knob.is_searched else (own,)
                continue
            assert own is not None
            if own != knob.default:
                on[knob.name] = own
            # The user's optimisations are kept, and not tried without.
            others = found.offered.get(knob, () if knob in SWITCHES else knob.values)
            if own is not True and knob.is_searched and others:
                offered[knob.name] = tuple(v for v in knob.values if v == own or v in others)
            is_left_out = scope == "none" or (scope == "cpu" and knob.needs_gpu)
            values[knob.name] = (own,) if is_left_out else offered.get(knob.name, (own,))
        return cls(kept, on, offered, values)
