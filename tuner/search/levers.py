"""The layouts that the leader's profile points to: a lever for each finding, the largest first."""

from collections.abc import Iterator

from tuner.knobs.knob import Knob, Value
from tuner.knobs.layout import Layout
from tuner.knobs.levers import LOADER_WORKERS
from tuner.profiling.fixes import workers_for
from tuner.records import Bottleneck, StepProfile
from tuner.results.ranking import Ranking
from tuner.search.neighbours import Neighbours
from tuner.space.switching import Switches

_CROWDED = 16  # workers of a rank, from which they may take the cores from each other


def levers_for(ranking: Ranking, neighbours: Neighbours) -> dict[Layout, float]:
    """The leader with one lever pulled, and the most that each could gain. Each is tried once."""
    profile = next(filter(None, (ranking.profile_of(x.key) for x in ranking.allowed)), None)
    if not (profile and ranking.leader and neighbours.is_inside(ranking.leader.layout)):
        return {}
    leader, switches, found = ranking.leader.layout, neighbours.switches, dict[Layout, float]()
    tried = {pair for trial in ranking.trials if not trial.is_void for pair in trial.layout.own}
    for each in profile.bottlenecks:
        for knob in (k for k in switches.knobs if (each.kind or each.cause) in k.cures):
            for value in _values(knob, leader, each, profile, switches):
                layout = switches.with_bundle(
                    leader, {**switches.carried(leader), knob.name: value}
                )
                if layout and layout[knob] == value and (knob.name, value) not in tried:
                    found.setdefault(layout, each.speedup - 1)
    return {x: gain for x, gain in found.items() if not ranking.same_job.is_held(x)}


def _values(
    knob: Knob, leader: Layout, finding: Bottleneck, profile: StepProfile, switches: Switches
) -> Iterator[Value]:
    if knob is not LOADER_WORKERS:
        yield from (value for value in switches.values(knob) if value is True)
        return
    own, counts = leader[knob], sorted(map(int, switches.values(knob)))
    # Workers that wait for storage need no core, so only the node's memory limits them.
    more = [count for count in counts if own < count <= own + profile.spare_workers]
    yield from [count for count in more if count >= workers_for(own, finding)][:1] or more[-1:]
    if own >= _CROWDED:
        yield from [count for count in counts if count <= own // 4][-1:]
