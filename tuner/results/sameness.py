"""What the same-job check found, in words. Each sentence names what was compared."""

from collections import defaultdict

from tuner.measure.same_job import EVERYTHING, LOSS, Finding
from tuner.records import Trial
from tuner.results.ranking import Ranking
from tuner.results.same_job import Hold


def on_the_job(ranking: Ranking, trial: Trial) -> str:
    """Says how this trial's job compares with the reference's. It is written to follow "Job: "."""
    same, layout = ranking.same_job, trial.layout.effective()
    found = [each for each in same.findings(layout) if each.aspect != LOSS]
    other = "your layout" if same.reference == ranking.baseline else str(same.reference)
    if unseen := next((each for each in found if each.aspect == EVERYTHING), None):
        return f"its batch is not verified, nor are its optimizer and gradient, as {unseen.detail}."
    sentences = []
    if layout == same.reference:
        is_own = layout == ranking.baseline
        sentences.append("it is your own" if is_own else "the others were compared with this one")
    if differs := [each.detail for each in found if each.state in ("differs", "in doubt")]:
        sentences.append(f"NOT THE SAME as {other}: {'; '.join(differs)}")
    if alike := [_named(each) for each in found if each.state == "same"]:
        sentences.append(f"the same as {other} in {', '.join(alike)}")
    unknown = defaultdict(list)
    for each in found:
        if each.state == "not compared":
            unknown[each.detail].append(each.aspect)
    sentences += [f"not compared: the {' and '.join(x)}, as {why}" for why, x in unknown.items()]
    if survived := same.survived(layout):
        sentences.append(f"it had memory for {' and '.join(survived)}")
    elif same.has_uneven_samples(layout):
        sentences.append("its longest sample was not tried")
    first, *others = sentences
    return ". ".join([first, *(each[0].upper() + each[1:] for each in others)]) + "."


def _named(finding: Finding) -> str:
    return f"{finding.aspect} ({finding.detail})" if finding.detail else finding.aspect


def on_a_hold(hold: Hold) -> str:
    """Says in a line why a knob is held."""
    values = " or ".join(sorted(str(each).lower() for each in hold.values))
    what = f"{hold.knob} {values} is left out" if values else f"{hold.knob} is held"
    return f"{what}: {hold.why}. --allow {hold.knob} searches it all the same."


def warnings_on_the_job(ranking: Ranking, trial: Trial) -> list[str]:
    """Warns of a difference that the user has allowed, and of a batch that fits no layout."""
    same, layout = ranking.same_job, trial.layout.effective()
    differs = [each.detail for each in same.findings(layout) if each.state == "differs"]
    found = [f"The best layout trains another job, as you allowed: {why}." for why in differs[:1]]
    if case := same.fatal_case:
        found.append(
            f"Your own layout runs out of memory on {case}, so no layout was held to that. "
            "A run that meets such a batch will fail."
        )
    return found
