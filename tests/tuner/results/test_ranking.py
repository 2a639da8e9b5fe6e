from tests.support.jobs import make_job, make_spec, ran
from tuner.knobs.layout import Layout
from tuner.records import Outcome, Result, Trial
from tuner.results.notes import advice
from tuner.results.ranking import Ranking


def test_several_batches_rank_by_tokens_a_second_and_not_by_step_time():
    quick_step = Trial(0, Layout(dp=4, gbs=80), ran(1.0, tokens=80))
    more_tokens = Trial(1, Layout(dp=4, gbs=96), ran(1.1, tokens=96))
    ranking = Ranking(make_job(make_spec(gbs=[80, 96])), (quick_step, more_tokens))
    assert ranking.best == more_tokens


def test_advice_names_only_the_knobs_that_the_spec_closed():
    job = make_job(make_spec(knobs={"recompute": "none", "pp": 1}))
    steps = advice(Ranking(job, (Trial(0, Layout(), Result(Outcome.OOM_DEVICE)),)), untried=0)
    assert steps[0] == "allow knobs that save memory: recompute: full, pp: free"
