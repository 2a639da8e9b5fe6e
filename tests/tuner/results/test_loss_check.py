"""A layout that trains another model cannot win, and an honest one is left in peace."""

import json
import random
from itertools import count

import pytest

from tests.support.logged import study_of, template_job
from tuner.export.script import launch_script
from tuner.results.formats import to_json
from tuner.results.notes import notes
from tuner.store.folder import StudyFolder


def usual(step):
    return {"loss": 7 - 0.02 * step, "grad_norm": 1.5}


def with_a_faster(figures, baseline=usual, **spec):
    """mbs 2 is twice as fast as the others."""

    def lines(trial):
        is_fast = trial.layout.mbs == 2
        for step in count(1):
            yield {
                "step_s": 0.051 if is_fast else 0.102,
                **(figures if is_fast else baseline)(step),
            }

    return study_of(template_job(**{"sizes": (1, 2)} | spec), lines)


@pytest.mark.parametrize(
    ("figures", "why"),
    [
        (lambda n: {"loss": 11.0}, "its loss over steps"),
        (lambda n: {"loss": 7.5 - 0.02 * n}, "its loss over steps"),
        (lambda n: {"loss": 3.5 - 0.01 * n}, "its loss over steps"),
        (lambda n: {"loss": 7 - 0.02 * n + 0.2 * max(0, n - 15)}, "its loss over steps"),
        (lambda n: {"loss": 6.7}, "its loss fell by 0,"),
        (lambda n: usual(n) | {"grad_norm": 3}, "its gradient norm is 2 times"),
        (lambda n: usual(n) | {"skipped": n % 3 > 0}, "it skipped"),
        (lambda n: {"skipped": n % 4 == 0}, "it skipped"),
    ],
)
def test_a_layout_that_is_clearly_off_cannot_win_and_the_result_says_why(figures, why):
    ranking = with_a_faster(figures)
    assert ranking.best.layout.mbs == 1
    assert any("mbs2" in note and why in note for note in notes(ranking)), notes(ranking)
    (off,) = (trial for trial in ranking.trials if trial.layout.mbs == 2)
    assert "# Loss:     NOT THE SAME" in launch_script(ranking, off)


def test_rounding_dropout_other_weights_other_batches_and_a_new_loss_scale_raise_no_alarm():
    rng = random.Random(0)
    for figures in (
        lambda n: {"loss": round(7 - 0.02 * n, 1)},
        lambda n: {"loss": 7.12 - 0.022 * n, "grad_norm": 1.8},
        lambda n: {"loss": 7 - 0.02 * n + rng.gauss(0, 0.5)},
        lambda n: usual(max(0, n - 12)) | {"skipped": n <= 12 or n in (15, 17)},
    ):
        ranking = with_a_faster(figures)
        assert (ranking.best.layout.mbs, ranking.losses.faults) == (2, {})


@pytest.mark.parametrize(("share", "winner"), [(1, 2), (0.9, 2), (0.7, 1)])
def test_at_equal_losses_the_norms_must_be_close_however_they_scatter(share, winner):
    def figures(n, share=1):
        rng = random.Random(n)
        return {"loss": rng.uniform(1, 2), "grad_norm": rng.uniform(2, 8) * share ** (1 + n % 2)}

    assert with_a_faster(lambda n: figures(n, share), figures).best.layout.mbs == winner


def test_runs_of_one_layout_that_differ_widen_the_tolerance():
    starts = iter([7.0, 7.6, 7.5])

    def lines(trial):
        start = next(starts)
        return ({"step_s": 0.1 / trial.layout.mbs, "loss": start - 0.01 * n} for n in count())

    assert study_of(template_job(sizes=(1, 2)), lines).best.layout.mbs == 2


@pytest.mark.parametrize("sizes", [(1, 2), (1, 2, 4)])
def test_with_no_baseline_the_majority_or_else_the_slower_is_believed(sizes):
    ranking = with_a_faster(lambda n: {"loss": 2.0}, sizes=sizes, baseline=usual)
    job = ranking.job.model_copy(update={"spec": template_job(sizes, baseline=None).spec})
    assert [x.mbs for x in type(ranking)(job, ranking.trials).losses.faults] == [2]


def test_the_check_can_be_turned_off():
    ranking = with_a_faster(lambda n: {"loss": 11.0}, final={"check_loss": False})
    assert ranking.best.layout.mbs == 2
    assert "Loss: not compared, as final.check_loss is off." in notes(ranking)


@pytest.mark.parametrize(
    ("figures", "said"), [(usual, "it agrees with the baseline's"), (lambda n: {}, "not compared")]
)
def test_the_result_and_the_script_say_whether_the_loss_was_checked(figures, said, tmp_path):
    ranking = with_a_faster(figures)
    found = json.loads(to_json(ranking, StudyFolder(tmp_path)))
    assert found["loss_check"]["summary"].startswith(said)
    assert found["loss_check"]["checked"] == (figures is usual)
    assert found["best"]["steps"][0]["loss"] == figures(1).get("loss")
    assert f"# Loss:     {said}" in launch_script(ranking, ranking.best)


@pytest.mark.parametrize("diverging", [2, 4])
def test_with_no_baseline_a_late_divergence_is_not_hidden_by_a_trial_that_was_cut(diverging):
    def lines(trial):
        mbs = trial.layout.mbs
        for step in count(1):
            rise = 0.3 * max(0, step - 8) * (mbs == diverging)
            yield {"step_s": {8: 0.15, 4: 0.1, 2: 0.11}.get(mbs, 90), "loss": 7 - step / 50 + rise}

    ranking = study_of(template_job((1, 2, 4, 8), baseline=None), lines)
    assert [layout.mbs for layout in ranking.losses.faults] == [diverging]
    assert ranking.best.layout.mbs == 6 - diverging
