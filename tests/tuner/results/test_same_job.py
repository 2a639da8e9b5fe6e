"""The same-job check, through the real loop. Larger micro-batches are faster."""

import json
import random
from dataclasses import replace
from itertools import repeat

import pytest

from tests.support.jobs import make_job
from tests.support.logged import template_job, timed
from tests.support.searches import run_search
from tuner.adapters.pinning import allowing
from tuner.errors import InputError
from tuner.export.script import launch_script
from tuner.records import Batch, Fingerprint
from tuner.results.formats import to_json
from tuner.results.notes import notes, warnings
from tuner.results.sameness import on_the_job
from tuner.store.folder import StudyFolder
from tuner.store.study import Study

USUAL = Fingerprint(
    settings=(("learning rate", (1e-4,)),),
    schedule=(("planned number of steps", (500,)), ("steps in an epoch", (31.25,))),
    batch=Batch(samples=32, tokens=640, variance=9, digest=1.5),
    sums=(("trained", 1000), ("idle", 0), ("rates", 0.1), ("decays", 0)),
    weights=(3, 4),
    gradient=(1, 0),
    rounding=2**-24,
)


def studied(changes, floor=1e-6, sizes=(1, 2, 4), study=None, said=None, ranks=1, **spec):
    """`changes(layout)` gives a fingerprint's differences from the usual one."""
    job = make_job(template_job(sizes, **spec).spec, ranks, sampler="grid")

    def script(trial, terms):
        found = replace(USUAL, **changes(trial.layout))
        if terms.checks.perturbs:
            found = replace(found, gradient=(1, floor), is_perturbed=True)
        steps = repeat(1 / trial.layout.mbs / (1 + trial.layout.zero))
        return replace(timed(job, trial, terms, steps), fingerprint=found)

    emit = (said if said is not None else []).append
    return run_search(job, script, study, emit, with_terms=True)[0]


def beyond_the_baseline(**changes):
    return lambda layout: changes if layout.mbs > 1 else {}


def other_samples(**changes):
    return {"batch": replace(USUAL.batch, digest=7, **changes)}


def sums(**changes):
    return {"sums": tuple((dict(USUAL.sums) | changes).items())}


@pytest.mark.parametrize(
    ("changes", "why"),
    [
        (other_samples(samples=8, tokens=160), "takes 8 samples with 160 tokens, and not 32"),
        (other_samples(tokens=400), "32 samples with 400 tokens, and not 32 samples with 640"),
        ({"settings": (("learning rate", (8e-4,)),)}, "learning rate is 0.0008, and not 0.0001"),
        ({"schedule": (("planned number of steps", (501,)),)}, "steps is 501, and not 500"),
        ({"schedule": (("steps in an epoch", (62.5,)),)}, "an epoch is 62.5"),
        (sums(trained=900), "it trains 900 parameters, and not 1,000"),
        (sums(idle=1), "0.1% of the trained parameters get no gradient"),
        (sums(rates=0.2), "other rates or decays"),
        ({"rounding": 2**-11}, "11 significant bits, and not 24"),
        ({"gradient": (1, 0.01)}, "its gradient is 0.01 off, where rounding explains 0.0001"),
        ({"gradient": (0.5, 0)}, "its gradient is 0.5 off"),
        ({"neighbours": "BatchNorm"}, "through BatchNorm"),
    ],
)
def test_a_knob_that_changes_the_job_is_held_after_one_trial(changes, why):
    said = []
    ranking = studied(beyond_the_baseline(**changes), sizes=(1, 2, 4, 8), said=said)
    assert ranking.best.layout.mbs == 1
    assert sum(trial.layout.mbs > 1 for trial in ranking.trials) == 1
    (held,) = (note for note in notes(ranking) if note.startswith("mbs is held"))
    assert why in held
    assert said.count(held) == 1


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"gradient": (1, 1e-6)}, "gradient (all of one step's, 1e-06 off"),
        ({"schedule": (("steps in an epoch", (31,)),)}, "optimizer's settings, schedule"),
        (other_samples(tokens=700) | {"gradient": (0, 1)}, "draws other samples or noise"),
        (other_samples(samples=35, tokens=644), "batch (35 samples with 644 tokens)"),
        (other_samples(tokens=999, has_padding=True), "batch (32 samples)"),
        ({"weights": (4, 3), "gradient": (0, 1)}, "Not compared: the gradient, as the weights"),
    ],
)
def test_an_honest_layout_wins_with_no_further_launch_and_the_result_says_on_what(changes, said):
    ranking = studied(beyond_the_baseline(**changes))
    assert ranking.best.layout.mbs == 4
    assert not any(trial.fingerprint.is_perturbed for trial in ranking.trials)
    assert said in on_the_job(ranking, ranking.best)


def test_the_jobs_own_floor_decides():
    rng = random.Random(0)
    for _ in range(12):
        floor, is_within = 10 ** rng.uniform(-3.5, -1), rng.random() < 0.5
        gap = floor * (rng.uniform(0.5, 2) if is_within else rng.uniform(3, 9))
        ranking = studied(beyond_the_baseline(gradient=(1, gap)), floor)
        assert ranking.best.layout.mbs == (4 if is_within else 1)
        assert [trial.fingerprint.is_perturbed for trial in ranking.trials[:3]] == [0, 0, 1]


def test_a_high_floor_proves_little_and_says_so():
    ranking = studied(beyond_the_baseline(gradient=(1, 0.37)), floor=0.61)
    assert ranking.best.layout.mbs == 4
    assert "moves it by 0.61, so it shows little" in on_the_job(ranking, ranking.best)


def test_a_job_whose_samples_mix_tries_no_other_micro_batch():
    ranking = studied(lambda _: {"neighbours": "BatchNorm"})
    assert {trial.layout.mbs for trial in ranking.trials} == {1}


def test_only_the_value_at_fault_is_left_out():
    trainer = template_job().spec.trainer.model_dump() | {"command": ["t.py", "{mbs}", "{zero}"]}
    job = {"trainer": trainer, "knobs": {"mbs": [1, 2, 4], "zero": [0, 1, 2]}}
    ranking = studied(lambda x: {"gradient": (1 / 2.9, 0)} if x.zero == 2 else {}, ranks=2, **job)
    assert (ranking.best.layout.mbs, ranking.best.layout.zero) == (4, 1)
    assert [(hold.knob, hold.values) for hold in ranking.same_job.holds] == [("zero", {2})]


def test_an_allowed_knob_is_searched_also_on_a_resume_and_every_output_says_what_differs(tmp_path):
    study, changes = Study.in_memory(), beyond_the_baseline(settings=(("learning rate", (1,)),))
    assert studied(changes, study=study).best.layout.mbs == 1
    ranking = studied(changes, study=study, allow=["mbs"])
    assert ranking.best.layout.mbs == 4
    assert "as you allowed: its learning rate is 1, and not 0.0001" in warnings(ranking)[0]
    assert "# Job:      NOT THE SAME as your layout: its" in launch_script(ranking, ranking.best)
    found = json.loads(to_json(ranking, StudyFolder(tmp_path)))["same_job"]
    assert [x["aspect"] for x in found["findings"] if x["state"] == "differs"] == [
        "optimizer's settings"
    ]


def test_allow_takes_only_knobs():
    spec = template_job().spec
    assert allowing(spec, 1, ["MBS,recompute"]).allow == ("mbs", "recompute")
    with pytest.raises(InputError, match=r"--allow: 'mbz' is no knob.*mbs"):
        allowing(spec, 1, ["mbz"])


def test_with_no_baseline_the_layout_with_the_stated_batch_is_the_reference():
    def by_size(x):
        return {"batch": Batch(16 * x.mbs, 320 * x.mbs, 9, digest=x.mbs)}

    assert studied(by_size, baseline=None).best.layout.mbs == 2


def test_a_template_with_no_optimizer_is_told_that_its_batch_is_not_verified():
    job = template_job((1, 2))
    script = lambda trial, terms: timed(job, trial, terms, repeat(1 / trial.layout.mbs))  # noqa: E731
    ranking = run_search(job, script, with_terms=True)[0]
    assert ranking.best.layout.mbs == 2
    assert "# Job:      its batch is not verified" in launch_script(ranking, ranking.best)


def test_a_scalar_whose_gradient_rounds_to_zero_is_no_other_job():
    ranking = studied(lambda layout: sums(trained=50_000, idle=20_000 + (layout.mbs > 1)))
    assert ranking.best.layout.mbs == 4
