"""What a study says as it runs."""

import io
import re

import pytest
from rich.console import Console

from tests.support.jobs import ran
from tests.support.logged import template_job
from tests.support.program import wait_until
from tests.support.searches import run_search
from tuner.cli.display.activity import Activity, showing
from tuner.cli.display.progress import Progress
from tuner.knobs.layout import Layout
from tuner.logs.readings import Step
from tuner.measure.rule import Terms
from tuner.records import Trial
from tuner.search.running import Stage, Stepped, TrialStarted
from tuner.store.folder import StudyFolder

TRIAL = Trial(3, Layout(dp=2, mbs=4), None)


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.parametrize("is_colour_forced", [False, True])
def test_a_log_gets_plain_signs_of_life(is_colour_forced, monkeypatch, tmp_path):
    monkeypatch.setattr("tuner.cli.display.activity.SILENCE_S", 0.01)
    out = Console(file=(log := io.StringIO()), force_terminal=is_colour_forced, highlight=False)
    with showing("opening", out) as activity:
        progress = Progress(activity, StudyFolder(tmp_path))
        for event, line in (
            (Stage("rehearsing"), r"rehearsing: 0:00:\d\d so far"),
            (TrialStarted(TRIAL, 4, 9, Terms()), r"trial 3: 0:00:\d\d so far, still starting"),
            (Stepped(TRIAL, Step(2, 1500.0)), r"trial 3: 0:00:\d\d so far, step 2 took 1,500 s"),
        ):
            progress(event)
            wait_until(lambda line=line: re.search(f"(?m)^    {line}$", log.getvalue()), 10)
    assert f"\n[4/9] trial 3: {TRIAL.layout}\n" in log.getvalue()
    assert log.getvalue().replace("\n", "").isprintable()


def test_short_work_adds_no_line_to_a_log():
    with showing("opening", Console(file=(log := io.StringIO()))) as activity:
        activity.say("done")
    assert log.getvalue() == "done\n"


def test_the_live_view_cuts_nothing_off_at_80_columns(monkeypatch, tmp_path):
    monkeypatch.setenv("TERM", "xterm")
    out = Console(file=(screen := Terminal()), width=80, soft_wrap=True, highlight=False)
    trial = Trial(0, Layout().with_own(tuple((f"a_long_switch_{n}", 2) for n in range(9))), None)
    with showing("opening", out) as activity:
        progress = Progress(activity, StudyFolder(tmp_path))
        progress(TrialStarted(trial, 1, 9, Terms()))
        progress(Stepped(trial, Step(5, 0.25)))
        activity.say("a notice, which draws the view again")
        wait_until(lambda: "step 5 took 0.2500 s" in screen.getvalue(), 10)
    assert all(word in screen.getvalue() for word in str(trial.layout).split())


def test_new_layouts_count_against_the_budget_and_repeats_by_themselves(tmp_path):
    log, job = io.StringIO(), template_job(sizes=(1, 2), final={"rounds": 1})
    progress = Progress(Activity(Console(file=log, markup=False), ""), StudyFolder(tmp_path))
    run_search(job, lambda trial: ran(1 / trial.layout.mbs), emit=progress)
    assert re.findall(r"\[(.*?)\] trial", log.getvalue()) == ["1/20", "2/20", "final 1", "final 2"]
