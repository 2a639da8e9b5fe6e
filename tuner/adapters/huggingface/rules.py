"""The rules of the Trainer's switches: where tune may change one, and DeepSpeed's known races."""

from collections.abc import Iterator

from tuner.adapters.huggingface.dialects import IMPLY_COMPILE, TRAINER, TRL, dialect_in
from tuner.adapters.huggingface.reading import COMPILED_OVERLAP_RACES, OVERLAP_RACES
from tuner.command.flags import Flags
from tuner.knobs.layout import Layout
from tuner.knobs.switches import COMPILE, OVERLAP_GRAD_REDUCE
from tuner.space.rules import Problem, Rule, switch_needs
from tuner.spec.schema import Spec

_ALONE = "DeepSpeed 0.19.0: before it, the overlap races at ZeRO 1 and 2 (its pull request 7965)"
_PAIRED = (
    "DeepSpeed known to be 0.19.3 or later: before it, compile and the overlap race at ZeRO 1 "
    "and 2 (its issue 8061)"
)


def of_switches(spec: Spec) -> Iterator[Rule]:
    """The rules for this command. A race that the user's own command has is left to them."""
    command, present = spec.command, spec.command.present
    assert present is not None
    has_overlap, has_compile = (k.name in command.switches for k in (OVERLAP_GRAD_REDUCE, COMPILE))

    def adds_no_race(x: Layout, p: Problem) -> bool:
        return x.zero not in (1, 2) or (has_overlap and x.zero == present.zero)

    def adds_no_pair(x: Layout, p: Problem) -> bool:
        return not x[COMPILE] or x.zero not in (1, 2) or (has_compile and adds_no_race(x, p))

    if not has_overlap:
        yield switch_needs(OVERLAP_GRAD_REDUCE, lambda x, p: x.zero in (1, 2), "ZeRO 1 or 2")
    if OVERLAP_RACES in command.features:
        yield switch_needs(OVERLAP_GRAD_REDUCE, adds_no_race, _ALONE)
    if COMPILED_OVERLAP_RACES in command.features:
        yield switch_needs(OVERLAP_GRAD_REDUCE, adds_no_pair, _PAIRED)
        if has_overlap and not has_compile:  # on one replica, the overlap stays in the user's JSON
            yield switch_needs(COMPILE, lambda x, p: x.dp > 1 or x.zero not in (1, 2), _PAIRED)
    if command.deepspeed_json and not has_compile:
        yield switch_needs(COMPILE, lambda x, p: x.zero < 3, "weights that ZeRO 3 does not gather")
    is_in_a_file = Flags(command.resolved).has(*IMPLY_COMPILE)
    if is_in_a_file and dialect_in(command.features) in (TRAINER, TRL):
        why = "the config file names a mode or a backend for compile, which no flag can unset"
        fix = "Move it from the file to the command"
        yield Rule("file-compiles", COMPILE, lambda x, p: x[COMPILE], why, fix)
