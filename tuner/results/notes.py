"""What a study's results say in words: notes, warnings, and what would help if nothing ran.

The baseline is the user's present layout. Each `on_...` function returns the text on one topic.
"""

from collections import Counter

from tuner.adapters.registry import problem_of_job, trainer_of
from tuner.knobs.levers import BF16
from tuner.knobs.switches import SWITCHES
from tuner.profiling.fixes import fix_for
from tuner.records import Outcome, Trial
from tuner.results.ranking import Ranking
from tuner.results.sameness import on_a_hold, warnings_on_the_job
from tuner.results.verdict import CLOSE, Finalist, Verdict
from tuner.spec.schema import Spec
from tuner.spec.units import counted

_STARVED = 0.1  # the share of a step spent waiting for data that earns a note
_LIMITS = 2  # the largest findings that are named
_LISTED = 5  # the most barred layouts that are named


def notes(ranking: Ranking) -> list[str]:
    """All that the user should know about the result, with the warnings first."""
    found = [*warnings(ranking), *_on_the_winner(ranking), *_on_barred_layouts(ranking)]
    if (best := ranking.best) and (costly := _costly_switches(ranking, best)):
        found.append(f"The best layout turns on {costly}, which your spec asked to search.")
    found += [*_on_the_untried(ranking), *_on_conditions(ranking), *_on_nodes(ranking)]
    if (best := ranking.best) and not is_loss_checked(ranking, best):
        found.append(f"Loss: {on_the_loss(ranking, best)}")
    if ranking.verdict and ranking.job.spec.trainer and not ranking.job.spec.baseline:
        found.append("There is no baseline, so nothing shows that this beats your present layout.")
    return found


def warnings(ranking: Ranking) -> list[str]:
    """Why the result may be wrong. They lead every output, and the launch script has them too."""
    found, verdict = [], ranking.verdict
    if verdict and verdict.too_close:
        close = " or ".join(str(each.layout) for each in verdict.too_close)
        fix = "Resume with more time"
        if not (ranking.ending and ranking.ending.is_cut_short):
            fix = "Measure again on quiet nodes, with `tune rerun`, or set final.rounds"
        found.append(f"The study cannot tell which layout is fastest: it may be {close}. {fix}.")
    for each in _compared(verdict) if verdict else ():
        if not any(x.measurement and x.measurement.is_steady for x in each.runs):
            found.append(
                f"The study cannot tell how fast {each.layout_result.layout} is: it was still "
                "speeding up when its runs ended. Raise trial.warmup_steps."
            )
    if verdict and verdict.winner.layout_result.is_memory_climbing:
        found.append(
            "Memory was still climbing in this layout, and no other was better. A long run may "
            "run out of memory: look for a leak in the trainer."
        )
    if (best := ranking.best) and "lossy" in (costly := _costly_switches(ranking, best)):
        unchecked = f"The best layout turns on {costly}, and its loss was not checked."
        found += [unchecked] * (not is_loss_checked(ranking, best))
    found += warnings_on_the_job(ranking, best) if best else []
    if ranking.best and ranking.job.spec.baseline:
        found += _on_a_missing_baseline(ranking)
    return found


def _compared(verdict: Verdict) -> list[Finalist]:
    """The winner and the baseline, whose speeds give the speed-up."""
    return [e for e in verdict.results if e is verdict.winner or e.layout_result.is_baseline]


def _costly_switches(ranking: Ranking, trial: Trial) -> str:
    """Names the switches that are searched only on request, if the trial has any that are new."""
    trainer = ranking.job.spec.trainer
    return " and ".join(
        knob.name + " (lossy)" * knob.is_lossy
        for knob in SWITCHES
        if trainer and not knob.is_searched and knob.name not in trainer.switches
        if trial.layout[knob] is True and hasattr(ranking.job.spec.knobs, knob.name)
    )


def is_loss_checked(ranking: Ranking, trial: Trial) -> bool:
    """True if this trial's layout had its loss compared with another layout's."""
    return bool(ranking.losses.compared.get(trial.layout.effective()))


def on_the_loss(ranking: Ranking, trial: Trial) -> str:
    """Says whether the loss check showed that this trial's layout trains the same model.

    The text is written to follow "Loss: ".
    """
    losses, layout = ranking.losses, trial.layout.effective()
    if fault := losses.faults.get(layout):
        return f"NOT THE SAME: {fault}."
    if losses.is_off:
        return "not compared, as final.check_loss is off."
    if not (trial.result and any(step.loss is not None for step in trial.result.steps)):
        return "not compared, as no loss was kept from its log."
    if not (steps := losses.compared.get(layout)):
        if layout == losses.reference and losses.faults:
            return "not compared with any layout that agrees with it."
        return "not compared, as no other layout has logged one."
    other = "the baseline's" if losses.is_baseline else f"that of {losses.reference}"
    other = "other layouts'" if layout == losses.reference else other
    norm = ", as does the gradient's norm" * (layout in losses.with_norms)
    return f"it agrees with {other} over {counted(steps, 'step')}{norm}."


def on_the_evidence(ranking: Ranking, verdict: Verdict) -> list[str]:
    """Says how sure a verdict is, and what its intervals rest on where that is little."""
    found = []
    if len(ranking.allowed) > 1:
        sure = f"{min(verdict.sure, 0.99):.0%} sure"
        found.append(
            f"tune is {sure} that it is within {CLOSE:.0%} of the fastest layout that ran."
        )
    if not any(len(each.runs) + len(each.set_aside) > 1 for each in verdict.results):
        found.append("No layout has run twice, so the intervals assume typical noise.")
    for each in _compared(verdict):
        if all(run.measurement and len(run.measurement.steps_s) == 1 for run in each.runs):
            found.append(f"The speed of {each.layout_result.layout} rests on one step a launch.")
    return found


def _on_the_untried(ranking: Ranking) -> list[str]:
    """Lists what a budget left no room for."""
    if not ((ending := ranking.ending) and ending.untried):
        return []
    named = "; ".join(map(str, ending.likeliest))
    more = f", and {rest:,} more" if (rest := ending.untried - len(ending.likeliest)) else ""
    return [f"Not tried, as {ending.reason.split('. ')[0]}: {named}{more}."]


def _on_a_missing_baseline(ranking: Ranking) -> list[str]:
    """Warns if the baseline never ran, or failed in the final. The spec must have one."""
    layout_result = next((each for each in ranking.ranked if each.is_baseline), None)
    if layout_result and not layout_result.has_failed:
        return []
    own = [t for t in ranking.trials if t.layout.effective() == ranking.baseline]
    failed = [t.result for t in own if t.result and not t.measurement]
    why = f"it ended as {failed[-1].outcome}" if failed else "it did not run"
    return [
        f"NO BASELINE was measured{' in the final' if layout_result else ''}: {why}. Your present "
        "layout may be faster than this one, and there is no speed-up to give."
    ]


def _on_barred_layouts(ranking: Ranking) -> list[str]:
    """Names the layouts that cannot win as they train another job or their memory climbs."""
    allowed, found = ranking.allowed, []
    faster = ranking.ranked[: ranking.ranked.index(allowed[0])] if allowed else []
    for each in ranking.ranked:
        if doubt := not ranking.same_job.fault(each.key) and each.fault:
            found.append(f"{each.layout} cannot win until yours has run again: {doubt}.")
        elif each.fault:
            found.append(f"{each.layout} cannot win, as it does not train the same: {each.fault}.")
        elif each in faster and each.is_memory_climbing:
            found.append(f"{each.layout} cannot win: its memory was still climbing when it ended.")
    if len(found) > _LISTED:
        found[_LISTED:] = [
            f"{counted(len(found) - _LISTED, 'more layout')} cannot win, for such reasons."
        ]
    return [*found, *map(on_a_hold, ranking.same_job.holds)]


def _on_conditions(ranking: Ranking) -> list[str]:
    """Notes a study that spanned several invocations or nodes, and final runs that do not count."""
    found, verdict = [], ranking.verdict
    if len({run.trial.conditions for run in ranking.runs}) > 1:
        found.append(
            "The study ran in parts, on other nodes or before a resume. Speeds are scaled to the "
            "last part's, by the layouts that ran in more than one."
        )
    runs = [run for each in verdict.results for run in each.set_aside] if verdict else []
    if runs:
        numbers = ", ".join(str(number) for number in sorted(run.number for run in runs))
        found.append(
            f"Trials that were far slower than their repeats, and do not count: {numbers}."
        )
    return found


def on_routing(spec: Spec) -> list[str]:
    """Notes how the routing to experts in trials differs from a real run's, if it does."""
    if trainer_of(spec).balances_routing(spec):
        return [
            "Trials forced even routing, as a fresh router misleads. The launch script does not: "
            "while experts are unevenly loaded, it is slower and needs more memory."
        ]
    if spec.model and spec.model.experts > 1:
        return ["This trainer cannot force even routing, so the speeds are a fresh router's."]
    return []


def _on_nodes(ranking: Ranking) -> list[str]:
    """Names each node that was blamed for more than one infrastructure failure."""
    results = [trial.result for trial in ranking.trials if trial.result]
    faults = Counter(each.blamed for each in results if each.outcome is Outcome.INFRA)
    return [
        f"Node {host} was at fault in {n} trials." for host, n in faults.items() if host and n > 1
    ]


def _on_the_winner(ranking: Ranking) -> list[str]:
    """Notes the winner's ties and weaknesses, and why faster layouts of the search lost.

    Before there is a verdict, it only names the layout that leads.
    """
    verdict, headroom = ranking.verdict, ranking.job.spec.headroom
    if verdict is None:
        if ranking.leader is None:
            return []
        return [f"No winner is confirmed yet. So far, {ranking.leader.layout} leads."]
    winner, found = verdict.winner.layout_result, _on_the_cause(ranking, verdict.winner.trial)
    if tied := [each.layout_result for each in verdict.results[1:] if each.is_tied]:
        is_slower = ranking.speed_of(winner.key) < ranking.speed_of(tied[0].key)
        why = ", and has the lower memory peak" * is_slower
        found.append(f"It is tied with {'; '.join(str(each.layout) for each in tied)}{why}.")
    if failures := winner.failures:
        numbers = ", ".join(str(trial.number) for trial in failures)
        found.append(
            f"It failed in the final, and ran when it was tried again: see trial {numbers}."
        )
    if not winner.has_headroom:
        found.append(
            f"It has {winner.spare:.1%} of the device to spare, and no layout that ran has the "
            f"{headroom:.0%} of `headroom`. A long run may run out of memory."
        )
    for each in ranking.ranked[: ranking.ranked.index(winner)]:
        lead = ranking.speed_of(each.key) / ranking.speed_of(winner.key) - 1
        passed_over = f"{each.layout} was {lead:.1%} faster in the search, but"
        if each.is_eligible and each.has_failed:
            found.append(f"{passed_over} failed when it was measured again.")
        elif each in ranking.allowed and not each.whole_runs:
            found.append(f"{passed_over} has not run whole steps from a cold start.")
        elif each.is_eligible and winner.has_headroom and not each.has_headroom:
            found.append(
                f"{passed_over} has {each.spare:.1%} of the device to spare, under the "
                f"{headroom:.0%} of `headroom`."
            )
        elif each is ranking.leader and each not in tied:
            found.append(f"{passed_over} a finished study keeps the winner that it named.")
    found += _on_its_limits(ranking, verdict.winner.trial)
    return found + on_routing(ranking.job.spec) + on_the_evidence(ranking, verdict)


def _on_the_cause(ranking: Ranking, best: Trial) -> list[str]:
    """Says why the winner is faster: fewer passes, and the findings that it has at least halved."""
    baseline, new = ranking.baseline, ranking.profile_of(best.layout)
    if not (baseline and new and (own := ranking.profile_of(baseline))):
        return []
    left_s = {(each.cause, each.kind): each.share * new.step_s for each in new.bottlenecks}
    cured = [
        f"{each.share:.0%} of a step on {each.what}"
        for each in own.bottlenecks
        if left_s.get((each.cause, each.kind), 0) < each.share * own.step_s / 2
    ]
    # Without a trace, the winner's profile cannot show that most causes are gone.
    is_known = cured and (own.problem or not new.problem)
    reasons = [f"yours spent {', and '.join(cured[:_LIMITS])}"] if is_known else []
    if best.layout.mbs > baseline.mbs and best.layout.dp == baseline.dp:
        fewer = counted(best.layout.micro_batches, "larger micro-batch", "es")
        reasons.append(f"it takes a step in {fewer}, where yours took {baseline.micro_batches}")
    is_faster = (ranking.speedup_of(best.layout) or 1) > 1 + CLOSE
    return [f"Why it is faster: {'; '.join(reasons)}."] if reasons and is_faster else []


def _on_its_limits(ranking: Ranking, best: Trial) -> list[str]:
    """Says what still slows the winner, and what a change of the job was measured to gain."""
    found, profile, figures = [], ranking.profile_of(best.layout), ranking.figures_of(best)
    for each in profile.bottlenecks[:_LIMITS] if profile else ():
        fix = fix_for(each, ranking.job.spec.command.settings)
        found.append(f"It is limited by {each.cause}: {each.evidence}. {fix}")
    if not profile and (share := (figures.data_wait_s or 0) / figures.sustained_s) > _STARVED:
        found.append(
            f"It waits for data for {share:.0%} of a step. A faster loader would gain that."
        )
    for layout in [x.key for x in ranking.ranked if x.key[BF16] and not best.layout[BF16]][:1]:
        gain = ranking.speedup_of(layout)
        if gain and ranking.speed_of(layout) > (1 + CLOSE) * ranking.speed_of(best.layout):
            found.append(f"bf16 would make this {gain:.1f}x: add `--allow bf16`.")
    return found


def advice(ranking: Ranking, untried: int) -> list[str]:
    """Suggests what to change when no layout ran. `untried` counts the layouts left."""
    job, knobs = ranking.job, ranking.job.spec.knobs
    steps = []
    if any(trial.state == "failed" for trial in ranking.trials):
        steps.append("fix the failures listed above")
    if untried:
        left = counted(untried, "layout")
        steps.append(f"try more of the {left} left: `tune resume --keep-going --trials N`")
    if not any(trial.state == "pruned" for trial in ranking.trials):
        return steps
    closed = []
    for knob in (knob for knob in problem_of_job(job).knobs if knob.memory != "unknown"):
        leanest = (knob.values or (1,))[0 if knob.memory == "rises" else -1]
        if leanest not in (getattr(knobs, knob.name) or (leanest,)):
            closed.append(f"{knob.name}: {str(leanest).lower()}")
    closed += [f"{name}: free" for name in ("dp", "mp", "pp") if getattr(knobs, name)]
    if closed:
        steps.append(f"allow knobs that save memory: {', '.join(closed)}")
    if job.memory_mib:
        steps.append(f"raise --memory above {job.memory_mib:g} MiB, in a new --study")
    devices = counted(job.gpus, "device")
    steps.append(f"use more than {devices}, or a smaller model.seq, in a new --study")
    return steps
