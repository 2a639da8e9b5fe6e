"""What a study says as it runs."""

import io
import random
import re

import pytest
from rich.console import Console

from tests.support.jobs import ran
from tests.support.program import wait_until
from tests.support.searches import run_search
from tests.support.logged import template_job
from tuner.cli.display.activity import Activity, showing
from tuner.cli.display.progress import Progress
from tuner.knobs.layout import Layout
from tuner.logs.readings import Step
from tuner.records import Trial
from tuner.search.running import Stage, Stepped, TrialStarted
from tuner.store.folder import StudyFolder
from tuner.study.job_search import on_the_final

TRIAL = Trial(3, Layout(dp=2, mbs=4), None)


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.parametrize("is_colour_forced", [False, True])
def test_a_log_gets_plain_signs_of_life(is_colour_forced, monkeypatch, tmp_path):
    monkeypatch.setattr("tuner.cli.display.activity.SILENCE_S", 0.01)
    out = Console(file=(log := io.StringIO()), force_terminal=is_colour_forced, highlight=False)
    with showing(out, "opening") as activity:
        progress = Progress(activity, StudyFolder(tmp_path))
        for event, line in (
            (Stage("rehearsing"), r"rehearsing: 0:00:\d\d so far"),
            (TrialStarted(TRIAL, 4, 9), r"trial 3: 0:00:\d\d so far, still starting"),
            (Stepped(TRIAL, Step(2, 1500.0)), r"trial 3: 0:00:\d\d so far, step 2 took 1,500 s"),
        ):
            progress(event)
            wait_until(lambda line=line: re.search(f"(?m)^    {line}$", log.getvalue()), 10)
    assert f"\n[4/9] trial 3: {TRIAL.layout}\n" in log.getvalue()
    assert log.getvalue().replace("\n", "").isprintable()


def test_short_work_adds_no_line_to_a_log():
    with showing(Console(file=(log := io.StringIO())), "opening") as activity:
        activity.say("done")
    assert log.getvalue() == "done\n"


def test_the_live_view_cuts_nothing_off_at_80_columns(monkeypatch, tmp_path):
    monkeypatch.setenv("TERM", "xterm")
    out = Console(file=(screen := Terminal()), width=80, soft_wrap=True, highlight=False)
    trial = Trial(0, Layout().with_own(tuple((f"a_long_switch_{n}", 2) for n in range(9))), None)
    with showing(out, "opening") as activity:
        progress = Progress(activity, StudyFolder(tmp_path))
        progress(TrialStarted(trial, 1, 9))
        progress(Stepped(trial, Step(5, 0.25)))
        activity.say("a notice, which draws the view again")
        wait_until(lambda: "step 5 took 0.2500 s" in screen.getvalue(), 10)
    assert all(word in screen.getvalue() for word in str(trial.layout).split())


@pytest.mark.parametrize("noise", [0, 0.02, 0.3])
def test_the_finals_total_is_steady_and_never_passed(noise, tmp_path):
    job = template_job(sizes=(1, 2, 4))
    assert on_the_final(job.spec, 3).endswith("in up to 6 runs, or more if they are disturbed")
    for seed in range(3):
        log, draw = io.StringIO(), random.Random(seed).random

        def script(trial, draw=draw):
            slowed = noise * draw() * (trial.phase == "confirm")
            return ran(1 + slowed - trial.layout.mbs / 75)

        progress = Progress(Activity(Console(file=log, markup=False), ""), StudyFolder(tmp_path))
        ranking, _ = run_search(job, script, emit=progress)
        runs = sum(trial.phase == "confirm" for trial in ranking.trials)
        counted = re.findall(r"\[final (\d+)/(\d+)\]", log.getvalue())
        assert counted == [(str(place + 1), "15") for place in range(runs)]
        assert 0 < runs <= (15 if noise else 6)
        assert log.getvalue().count("The final ends once") == 1


@pytest.mark.parametrize(
    ("changes", "ending"),
    [
        ({}, "in up to 8 runs, or more if they are disturbed"),
        ({"budget": {"trials": 1}}, "in up to 2 runs, or more if they are disturbed"),
        ({"baseline": None, "final": {"finalists": 1, "rounds": 1, "extra_rounds": 0}}, " 1 run"),
    ],
)
def test_the_opening_counts_the_finals_runs(changes, ending):
    assert on_the_final(template_job(**changes).spec, 6).endswith(ending)


def test_a_final_that_grows_says_so(tmp_path):
    log = io.StringIO()
    progress = Progress(Activity(Console(file=log, markup=False), ""), StudyFolder(tmp_path))
    trial = run_search(template_job(), lambda _: ran(1))[0].trials[-1]
    for place, most in enumerate((10, 10, 20, 20), 1):
        progress(TrialStarted(trial, place, most))
    assert re.findall(r"(\w+) .*: (\d+) runs at most", log.getvalue()) == [
        ("The", "10"),
        ("More", "20"),
    ]
