"""`trainer.step_time`, and what else a step's line says."""

import math

import pytest

from tuner.errors import InputError
from tuner.importers.files import Hints, read_runs
from tuner.importers.logged_run import read_run
from tuner.logs.formats.megatron import MegatronLog
from tuner.logs.pattern import PatternLog
from tuner.logs.readings import Step

TOOK = r"took (?P<ms>[\d.]+) ms"


def steps_of(reader, *lines):
    return [each for line in lines for each in reader.read(line) if isinstance(each, Step)]


@pytest.mark.parametrize(
    ("lines", "number", "loss", "norm"),
    [
        (["step 7 loss: 2.5 step took 50 ms"], 7, 2.5, None),
        (["iter 7: loss 2.5, gnorm 0.5, took 50 ms"], 7, 2.5, 0.5),
        (["{'train/loss': 2.5, 'grad_norm': 0.5}", "step=7 took 50 ms"], 7, 2.5, 0.5),
        (["val loss nan, aux_loss 1, loss scale: 8, train_loss=2.5", "took 50 ms"], 1, 2.5, None),
        (["best loss: inf", " 7%|#  | 7/100 [00:01<00:09, took 50 ms]"], 7, None, None),
        (["loss tensor(2.5, device='cuda:0') step 50 ms, took 50 ms"], 1, 2.5, None),
    ],
)
def test_the_usual_words_give_the_step_its_loss_and_its_norm(lines, number, loss, norm):
    (step,) = steps_of(PatternLog(TOOK), *lines)
    assert (step.number, step.step_s, step.loss, step.grad_norm) == (number, 0.05, loss, norm)
    assert step.resolution_s == 0.001


@pytest.mark.parametrize("word", ["nan", "NaN", "inf", "-nan"])
def test_a_loss_that_is_not_finite_is_read(word):
    assert not math.isfinite(steps_of(PatternLog(TOOK), f"loss={word} took 5 ms")[0].loss)


def test_groups_may_name_the_figures():
    (step,) = steps_of(PatternLog(r"#(?P<step>\d+) xent (?P<loss>\S+) (\S+)s"), "#9 xent 3 1.50s")
    assert (step.number, step.loss, step.step_s, step.resolution_s) == (9, 3, 1.5, 0.01)


def test_a_time_after_the_word_step_is_no_step_number():
    assert [s.number for s in steps_of(PatternLog(r"step: (\d+)"), "step: 3", "step: 3")] == [1, 2]


def test_megatron_counts_the_nan_that_it_leaves_out():
    line = " iteration 3/ 9 | elapsed time per iteration (ms): 50.0 | grad norm: nan | "
    (step,) = steps_of(MegatronLog(), line + "number of nan iterations:   1 |")
    assert (math.isnan(step.loss), math.isnan(step.grad_norm)) == (True, True)
    assert step.resolution_s == pytest.approx(1e-4)


KNOWN = [
    "[Rank 0] (after 1 iterations) memory (MB) | max allocated: 700 | max reserved: 900",
    *(
        f" iteration {n}/ 9 | elapsed time per iteration (ms): 50.0 | global batch size: 8 |"
        for n in range(1, 6)
    ),
]


def test_an_imports_pattern_gives_the_times_and_a_known_format_the_rest():
    run = read_run([*KNOWN, *(f"took {ms} ms" for ms in (900, 300, 70, 80, 75))], TOOK)
    assert (run.step_s, run.steps_s) == (0.075, [0.9, 0.3, 0.07, 0.08, 0.075])
    assert (run.framework, run.facts, run.peak.reserved_mib) == ("megatron-lm", {"gbs": 8}, 900)


@pytest.mark.parametrize(
    ("pattern", "problem"),
    [
        (r"took ([\d.]+ s", "is no regular expression"),
        (r"took [\d.]+ s", "needs a group"),
        ("", "needs a group"),
        (TOOK, "finds no time"),
        (r"(elapsed) time", "finds no time"),
        (r"iteration (?P<step>\d+)", "finds no time"),
    ],
)
def test_an_imports_pattern_never_falls_back_on_a_known_format(pattern, problem, tmp_path):
    (log := tmp_path / "train.log").write_text("\n".join(KNOWN))
    with pytest.raises(InputError, match=f"^--step-time: .*{problem}"):
        read_runs(log, Hints.parse(pattern, ()))


def test_a_table_is_still_read_beside_a_pattern(tmp_path):
    (table := tmp_path / "runs.csv").write_text("tp,step_s\n2,1.5\n")
    assert [each.run.step_s for each in read_runs(table, Hints.parse(TOOK, ()))] == [1.5]


def test_a_run_that_failed_before_its_first_match_is_still_imported():
    run = read_run([*KNOWN, "torch.OutOfMemoryError: CUDA out of memory."], TOOK)
    assert (run.step_s, run.failure.pattern.outcome) == (None, "oom_device")
