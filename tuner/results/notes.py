"""What a reader should know about the winner, and about the nodes."""

from collections import Counter

from tuner.records import Outcome
from tuner.results.standings import Standings
from tuner.spec.schema import Spec
from tuner.trainers.registry import trainer_of

_STARVED = 0.1


def notes(standings: Standings) -> list[str]:
    return [*_on_the_winner(standings), *_on_nodes(standings)]


def on_routing(spec: Spec) -> list[str]:
    if trainer_of(spec).balances_routing(spec):
        return [
            "Trials forced even routing, as a fresh router misleads. The launch script does not: "
            "while experts are unevenly loaded, it is slower and needs more memory."
        ]
    if spec.model and spec.model.experts > 1:
        return ["This trainer cannot force even routing, so the speeds are a fresh router's."]
    return []


def _on_nodes(standings: Standings) -> list[str]:
    results = [trial.result for trial in standings.trials if trial.result]
    faults = Counter(each.blamed for each in results if each.outcome is Outcome.INFRA)
    return [
        f"Node {host} was at fault in {n} trials." for host, n in faults.items() if host and n > 1
    ]


def _on_the_winner(standings: Standings) -> list[str]:
    verdict, headroom = standings.verdict, standings.job.spec.headroom
    if verdict is None:
        if standings.leader is None:
            return []
        return [f"No winner is confirmed yet. In the search, {standings.leader.layout} leads."]
    winner, found = verdict.winner.entrant, []
    if tied := [str(each.entrant.layout) for each in verdict.placings[1:] if each.is_tied]:
        found.append(f"It is tied with {'; '.join(tied)}. A tie goes to the lower memory peak.")
    if close := [str(each.entrant.layout) for each in verdict.too_close]:
        found.append(
            f"Its lead over {'; '.join(close)} is within the noise. Raise final.rounds to be sure."
        )
    if not winner.has_headroom:
        found.append(
            f"It has {winner.spare:.1%} of the device to spare, and no layout that ran has the "
            f"{headroom:.0%} of `headroom`. A long run may run out of memory."
        )
    for each in standings.ranked[: standings.ranked.index(winner)]:
        lead = each.measurement.tokens_per_s / winner.measurement.tokens_per_s - 1
        passed_over = f"{each.layout} was {lead:.1%} faster in the search, but"
        if each.is_eligible and each.has_failed:
            found.append(f"{passed_over} failed when it was measured again.")
        elif each.is_eligible and winner.has_headroom and not each.has_headroom:
            found.append(
                f"{passed_over} has {each.spare:.1%} of the device to spare, under the "
                f"{headroom:.0%} of `headroom`."
            )
    measured = verdict.winner.trial.measurement
    if measured and (share := (measured.data_wait_s or 0) / measured.step_s) > _STARVED:
        found.append(
            f"It waits for data for {share:.0%} of a step. A faster loader would gain that."
        )
    found += on_routing(standings.job.spec)
    if standings.job.spec.baseline and verdict.speedup is None:
        found.append("The baseline did not run, so there is no speed-up to give.")
    return found
