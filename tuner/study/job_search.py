"""A job's search: its layouts, its sampler, and what other studies have shown.

The space is a job's valid layouts, and the baseline is the user's own layout. Imported runs were
measured outside this study. A `Setting` is all that the cost models need beside a layout.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

from tuner.adapters.registry import problem_of_job
from tuner.cost.cases import Case, Setting, guessed_setting, setting_of_job
from tuner.cost.plan import USUAL_TRIALS, Plan
from tuner.errors import InputError
from tuner.knobs.layout import Layout
from tuner.records import Result
from tuner.results.layout_results import has_headroom
from tuner.results.ranking import Ranking
from tuner.search.budget import TimeBudget
from tuner.search.candidates import CandidatePool
from tuner.search.loop import Search
from tuner.search.neighbours import Neighbours
from tuner.search.running import Listener
from tuner.search.sampling.guided import SamplerInputs
from tuner.search.sampling.samplers import make_sampler
from tuner.search.sampling.warm_start import layout_in, result_of
from tuner.space.dominance import Dominance
from tuner.space.enumeration import baseline_of, enumerate_layouts, is_in_space, is_listed
from tuner.space.rules import Problem
from tuner.space.switching import Switches
from tuner.spec.job import Job
from tuner.spec.units import counted
from tuner.store.folder import StudyFolder
from tuner.store.study import Study, read_trials
from tuner.tables.rows import Run

_FIRST_FAILURES = 3  # the search gives up after these, if no trial has run


def search_of(
    job: Job,
    study: Study,
    emit: Listener,
    time_budget: TimeBudget | None = None,
    imported: Sequence[Run] = (),
) -> Search:
    """Builds a job's search, with what its imported runs and warm-start studies teach."""
    problem, setting = problem_of_job(job), guessed_setting(job)
    space = enumerate_layouts(problem)
    usable = [
        (run, layout) for run in imported if (layout := layout_in(run, job, problem.own_knobs))
    ]
    if imported:
        emit(f"{len(usable)} of {len(imported)} imported runs are like enough to learn from")
    sampler = make_sampler(job.sampler, space, job.seed, sampler_inputs(job, setting, usable, emit))
    pool = CandidatePool(
        space,
        Dominance(job.spec.layers, problem.own_knobs),
        _to_try_first(problem, space, usable),
        is_live=True,
        neighbours=(neighbours := _neighbours(problem, setting, space)),
    )
    return Search(
        study,
        pool,
        sampler,
        budget=job.spec.budget.trials,
        min_gain=job.spec.budget.min_gain,
        ranking_of=lambda trials: Ranking(job, tuple(trials), study.ending),
        time_budget=time_budget,
        baseline=(own := baseline_of(problem)) and own.effective(),
        at_once=job.parallel or sampler.at_once,
        first_failures=_FIRST_FAILURES,
        neighbours=neighbours,
    )


def expected_cost(job: Job, search: Search) -> str | None:
    """Says what the whole study should cost, the final included, if that can be predicted."""
    setting, most = setting_of_job(job), job.spec.budget.trials
    plan = setting and Plan.of(problem_of_job(job), setting, list(search.pool.space))
    if not (plan and plan.fitting):
        return None
    cold_start_s = search.time_budget.cold_start_s if search.time_budget else 0
    stops_early = job.sampler == "guided" and job.spec.budget.min_gain
    usual, whole = (
        plan.cost(n, cold_start_s) for n in (USUAL_TRIALS if stops_early else most, most)
    )
    at_most = f". With the whole budget, {whole.total}" * (whole.trials > usual.trials)
    return f"The study should take about {usual}{at_most}"


def _neighbours(problem: Problem, setting: Setting, space: list[Layout]) -> Neighbours | None:
    """What offers other switches than the space's own; None if there are none to try."""
    switches, baseline = Switches(problem), baseline_of(problem)
    if problem.spec.layouts or not switches.are_free:
        return None
    started = baseline and switches.with_bundle(baseline, switches.start)
    is_inside = started and is_listed(started, problem)
    ranked = Plan.of(problem, setting, space).layouts
    return Neighbours(switches, ranked, outside=None if is_inside else baseline)


def _to_try_first(
    problem: Problem, space: Sequence[Layout], imported: Sequence[tuple[Run, Layout]]
) -> list[Layout]:
    """The baseline, and the fastest imported layout, which can win only once it has run here."""
    model, known = problem.spec.model, {x.effective() for x in space} if imported else set()
    rates = {
        layout: run.samples_per_s
        for run, layout in imported
        if run.has_run and run.samples_per_s and layout in known
        if model is None or run.seq in (None, model.seq)
    }
    fastest = max(rates, key=rates.__getitem__, default=None)
    return [layout for layout in (baseline_of(problem), fastest) if layout]


def sampler_inputs(
    job: Job, setting: Setting, imported: Sequence[tuple[Run, Layout]], emit: Listener
) -> SamplerInputs:
    """Builds the guided sampler's inputs, with other studies' trials and the imported runs."""
    warm_start = [each for path in job.warm_start for each in _warm_start_trials(path, job, emit)]
    for run, layout in imported:
        model = job.spec.model and job.spec.model.model_copy(update={"seq": run.seq})
        own = replace(setting, model=model.architecture) if model and run.seq else setting
        warm_start.append((Case(own, layout), result_of(run, own.model.units)))
    problem = problem_of_job(job)
    baseline, is_allowed = baseline_of(problem), cache(partial(is_in_space, problem=problem))
    return SamplerInputs(
        trusted=dict(baseline.own if baseline else ()),
        case_of=lambda layout: Case(setting, layout),
        own_knobs=problem.own_knobs,
        limits=job.spec.trial,
        is_length_stated=bool(job.spec.budget.tokens or job.spec.budget.samples),
        headroom=job.spec.headroom,
        can_win=lambda layout, measurement: is_allowed(layout) and has_headroom(job, measurement),
        warm_start=tuple(warm_start),
    )


def _warm_start_trials(path: str, job: Job, emit: Listener) -> list[tuple[Case, Result]]:
    """Reads another study's search trials. If they do not apply here, it says why and has none."""
    folder = StudyFolder(Path(path))
    try:
        other, trials = folder.read_job(), read_trials(folder)
        setting = guessed_setting(other)
        if other.hardware.name != job.hardware.name:
            raise InputError(f"it ran on another device, {other.hardware.name}")
        if other.spec.model is None or other.spec.trainer_kind != job.spec.trainer_kind:
            raise InputError("it is of another trainer, or an unknown model")
    except InputError as error:  # it may also have been moved since this study began
        emit(f"Not learning from {path}: {error}")
        return []
    usable_trials = [
        (Case(setting, trial.layout), trial.result)
        for trial in trials
        if trial.result and trial.phase == "search" and trial.result.outcome.policy.teaches
    ]
    emit(f"Learning from {counted(len(usable_trials), 'trial')} of {path}")
    return usable_trials
