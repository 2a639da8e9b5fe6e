"""Which of a trainer's knobs a job searches, and with which values."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

from tuner.adapters.base import Description
from tuner.knobs.knob import Knob, Value
from tuner.knobs.switches import OF_EXPERTS, OFFLOAD, SWITCHES

Scope = Literal["all", "cpu", "none"]  # `cpu` leaves out the switches that need a GPU


class Offer(NamedTuple):
    """A trainer's own knobs for one job, and what a spec has of them unless it says otherwise."""

    knobs: list[Knob]
    on: dict[str, Value]  # the switches that the command has on
    offered: dict[str, tuple[Value, ...]]
    values: dict[str, Sequence[Value]]  # to search, of the core knobs too


def offer_of(
    knobs: Sequence[Knob], found: Description, content: Mapping[str, Any], scope: Scope
) -> Offer:
    """The offer for a command and a spec's content, which is not yet known to be valid."""
    model, users = (
        each if isinstance(each := content.get(key), dict) else {} for key in ("model", "own_knobs")
    )
    is_dense = str({**(found.model or {}), **model}.get("experts", 1)) == "1"
    offer = Offer([], {}, {}, {k.name: v for k, v in found.knobs.items() if k.level != "switch"})
    for knob in knobs:
        name, own = knob.name, found.values.get(knob.name, knob.default)
        # A knob of the user's own replaces the switch of its name.
        if (knob.level == "switch" and name in users) or (is_dense and knob in OF_EXPERTS):
            continue
        offer.knobs.append(knob)
        if knob.level != "switch":
            offer.values.setdefault(name, knob.values if knob.is_searched else (own,))
            continue
        if own != knob.default:
            offer.on[name] = own
        # The user's optimisations are kept, and not tried without.
        others = found.knobs.get(knob, () if knob in SWITCHES else knob.values)
        if own is True and knob is OFFLOAD:  # which is no optimisation, but buys memory
            offer.offered[name] = knob.values
        elif own is not True and knob.is_searched and others:
            offer.offered[name] = tuple(v for v in knob.values if v == own or v in others)
        is_left_out = scope == "none" or (scope == "cpu" and knob.needs_gpu)
        offer.values[name] = (own,) if is_left_out else offer.offered.get(name, (own,))
    return offer
