"""What a trainer's rejection of one layout says about the others."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence

from tuner.knobs.knob import Knob, Value
from tuner.knobs.layout import (
    CORE,
    CP,
    DP,
    EP,
    INTERLEAVE,
    MBS,
    MP,
    PP,
    RECOMPUTE,
    RECOMPUTE_LAYERS,
    SEQUENCE_PARALLEL,
    ZERO,
    Layout,
)
from tuner.records import Outcome, Trial

Suspects = dict[Knob, Value]
# The words by which trainers' messages name a knob.
_WORDS = {
    MP: r"tensor.(model.)?parallel|\be?tp\b",
    PP: r"pipeline|\bpp\b",
    CP: r"context.parallel|\bcp\b",
    DP: r"data.parallel|\bdp\b",
    EP: r"expert.(model.)?parallel|\bep\b",
    MBS: r"micro.?batch|\bmbs\b|\bgbs\b",
    INTERLEAVE: r"virtual|interleav|\bvpp?\b",
    ZERO: r"\bzero\b|stage [123]\b|distributed.optimizer",
    RECOMPUTE: r"recomput|checkpointing",
    RECOMPUTE_LAYERS: r"recompute.num.layers",
    SEQUENCE_PARALLEL: r"sequence.parallel",
}


def suspects(trials: Sequence[Trial]) -> Iterator[Suspects]:
    """Sets of knob values that a trainer has rejected, and that no trial has run with.

    The knobs are those that its message names. If it names none, they are those on which two
    layouts with that message agree.
    """
    proven = {pair for trial in trials if trial.measurement for pair in trial.layout.own}
    by_cause: defaultdict[str, list[Layout]] = defaultdict(list)
    for trial in trials:
        # Where a switch has never run, it is the likelier cause: see culprits.py.
        if (
            trial.result
            and trial.outcome is Outcome.INVALID_CONFIG
            and proven >= {*trial.layout.own}
        ):
            cause = re.sub(r"^rank \d+ on \S+: ", "", trial.result.cause or "")
            by_cause[cause].append(trial.layout.effective())
    accepted = [t.layout.effective() for t in trials if t.state in ("complete", "pruned")]
    for cause, layouts in by_cause.items() if accepted else ():
        named = [knob for knob, words in _WORDS.items() if re.search(words, cause, re.IGNORECASE)]
        agreed = [knob for knob in CORE if len({x[knob] for x in layouts}) == 1]
        for layout in layouts if named or len(set(layouts)) > 1 else ():
            values = {knob: layout[knob] for knob in named or agreed}
            if not any(has_all(other, values) for other in accepted):
                yield values


def has_all(layout: Layout, values: Suspects) -> bool:
    """True if the layout has each of these values."""
    return all(layout[knob] == value for knob, value in values.items())
