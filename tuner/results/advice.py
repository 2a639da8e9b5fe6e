"""What would help a study that has no working layout."""

from tuner.results.standings import Standings
from tuner.trainers.registry import problem_of_job


def advice(standings: Standings, untried: int) -> list[str]:
    job, knobs = standings.job, standings.job.spec.knobs
    steps = []
    if any(trial.state == "failed" for trial in standings.trials):
        steps.append("mend the failures listed above")
    if untried:
        steps.append(
            f"try more of the {untried} layouts left: `tune resume --keep-going --trials N`"
        )
    if not any(trial.state == "pruned" for trial in standings.trials):
        return steps
    closed = []
    for knob in (knob for knob in problem_of_job(job).knobs if knob.memory != "unknown"):
        frugal = (knob.values or (1,))[0 if knob.memory == "rises" else -1]
        if frugal not in (getattr(knobs, knob.name) or (frugal,)):
            closed.append(f"{knob.name}: {str(frugal).lower()}")
    closed += [f"{name}: free" for name in ("dp", "mp", "pp") if getattr(knobs, name)]
    if closed:
        steps.append(f"allow knobs that save memory: {', '.join(closed)}")
    if job.memory_mib:
        steps.append(f"raise --memory above {job.memory_mib:g} MiB, in a new --study")
    steps.append(f"use more than {job.gpus} devices, or a smaller model.seq, in a new --study")
    return steps
