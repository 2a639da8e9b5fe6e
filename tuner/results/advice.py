"""What would help a study that has no working layout."""

from tuner.results.standings import Standings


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
    savers = (
        (knobs.mbs, 1, "mbs: 1"),
        (knobs.recompute, "full", "recompute: full"),
        (knobs.recompute_layers, 1, "recompute_layers: 1"),
        (knobs.partition_activations, True, "partition_activations: true"),
        (knobs.zero, 3, "zero: free"),
    )
    closed = [text for allowed, value, text in savers if allowed and value not in allowed]
    closed += [f"{name}: free" for name in ("dp", "mp", "pp") if getattr(knobs, name)]
    if closed:
        steps.append(f"allow knobs that save memory: {', '.join(closed)}")
    if job.memory_mib:
        steps.append(f"raise --memory above {job.memory_mib:g} MiB, in a new --study")
    steps.append(f"use more than {job.gpus} devices, or a smaller model.seq, in a new --study")
    return steps
