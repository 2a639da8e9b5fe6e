"""What the report says of a study. tests/system/test_report.py opens it in a browser."""

import html
import json
import re
from itertools import count

import pytest

from tests.support.jobs import gpu_job, make_spec, ran
from tests.support.logged import study_of, template_job
from tests.support.ranks import ROOT
from tests.support.searches import run_search
from tuner.records import Outcome, Result
from tuner.report import page
from tuner.store.folder import StudyFolder
from tuner.store.imported import add_imported
from tuner.store.rehearsals import Rehearsal, write_rehearsals
from tuner.store.study import Study
from tuner.tables.rows import Run


@pytest.fixture(autouse=True)
def without_plotlys_megabytes(monkeypatch):
    monkeypatch.setattr(page, "get_plotlyjs", str)


@pytest.fixture
def folder(tmp_path):
    return StudyFolder(tmp_path)


def report(folder):
    return page.report_of(folder, None)


def part(markup, name):
    return re.search(rf'<(\w+) id="{name}".*?</\1>', markup, re.S)[0]


def words(markup):
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", markup)).split())


def rows(markup, name):
    found = re.findall(r"<tr.*?</tr>", part(markup, name).partition("<tbody>")[2], re.S)
    return [[words(cell) for cell in re.findall(r"<td.*?</td>", row, re.S)] for row in found]


def traces(markup, title):
    figure = re.search(rf'<h2>{title}.*?application/json">(.*?)</script>', markup, re.S)[1]
    return {trace.get("name"): trace for trace in json.loads(figure)["data"]}


def four_sizes(folder):
    """mbs 1 is the user's, 4 is four times as fast, and 8 is faster still but trains otherwise."""

    def lines(trial):
        mbs = trial.layout.mbs
        for n in count(1):
            loss = 11.0 if mbs == 8 else 7 - 0.02 * n
            yield {"step_s": 9.001 if n == 1 else 4.004 / mbs, "loss": loss}

    folder.write_job(job := template_job((1, 2, 4, 8)))
    return study_of(job, lines, Study.open(folder))


def test_it_gives_each_change_with_its_worth_and_its_words_in_the_script(folder):
    four_sizes(folder)
    markup = report(folder)
    assert rows(markup, "changes") == [["mbs 1 → 4", "", "4.00x", "measured"]]
    (removed,), (added,) = (re.findall(f"<{tag}>(.*)</{tag}>", markup) for tag in ("del", "ins"))
    assert (removed.endswith("t.py 1"), added.endswith("t.py 4")) == (True, True)
    assert [row[0].split()[3] for row in rows(markup, "final")] == ["mbs4", "mbs2", "mbs1"]


def test_it_shows_the_loss_check_and_marks_the_layout_that_failed_it_everywhere(folder):
    four_sizes(folder)
    markup = report(folder)
    assert "it agrees with the baseline's" in words(part(markup, "loss"))
    first_losses = {name: line["y"][0] for name, line in traces(markup, "The same job").items()}
    assert first_losses == {"your layout": 6.98, "best": 6.98, "failed the check": 11}
    by_size = {row[2].split()[3]: row for row in rows(markup, "trials")}
    results = [by_size[f"mbs{n}"][9] for n in (1, 2, 4, 8)]
    assert results == ["reference", "agrees", "agrees", "FAILED"]
    assert by_size["mbs8"][10].startswith("its loss over steps")
    progress = traces(markup, "Throughput by trial")
    assert progress["trains another job"]["y"] == [pytest.approx(32 / 0.5005)]
    assert progress[None]["y"][-1] == pytest.approx(32 / 1.001)  # the best so far
    assert "Throughput against memory" not in markup  # it logged none


def test_the_intervals_are_named_after_the_finals_confidence(folder, monkeypatch):
    four_sizes(folder)
    monkeypatch.setattr(page, "CONFIDENCE", 0.8)
    assert set(re.findall(r"(\d+)% interval", report(folder))) == {"80"}


def test_a_large_study_still_has_its_measured_changes(folder, monkeypatch):
    four_sizes(folder)
    monkeypatch.setattr("tuner.study.changes._MOST_FITTED", 1)
    markup = report(folder)
    assert rows(markup, "changes")[0][2] == "4.00x"


def search(folder, result_of):
    spec = make_spec("gpt13b", knobs={"mp": 8, "pp": 1, "mbs": [1, 2]}, budget={"trials": 2})
    folder.write_job(job := gpu_job(spec, 8, sampler="grid"))
    return run_search(job, result_of, Study.open(folder))[0]


def test_predicted_rehearsed_extrapolated_and_measured_figures_are_apart(folder):
    def result_of(trial):
        source = "extrapolated" if trial.phase == "search" else "measured"
        return ran(10 + trial.number, 2**21, 50_000, source)

    tried = search(folder, result_of).trials[0].layout
    fits = Rehearsal(layout=tried, outcome="ok", mem_alloc_mib=49_000, compute_s=8)
    other = tried.with_micro_batches(1)
    write_rehearsals(folder, [fits, Rehearsal(layout=other, outcome="oom", is_trusted=False)])
    markup = report(folder)
    first, second = rows(markup, "rehearsals")
    assert first[3:7] == ["49,000", "50,000", "8.000", "0: ok"]
    assert first[2] not in ("-", "49,000", "50,000")
    assert (second[1], second[7]) == ("out of memory", "rules nothing out with this trainer")
    points = traces(markup, "Throughput against memory")
    symbols = {name: trace["marker"]["symbol"] for name, trace in points.items()}
    assert symbols.items() >= {"extrapolated": "circle-open", "rehearsed": "diamond-open"}.items()
    assert points["rehearsed"]["x"] == [49_000]
    assert {row[1]: row[7] for row in rows(markup, "trials")} == {
        "search": "extrapolated",
        "final": "measured",
    }


def test_the_labels_of_values_that_are_equally_fast_are_joined(folder):
    times_s = {1: 8.008, 2: 2.002, 4: 2.012, 8: 1.001}
    folder.write_job(job := template_job(times_s))
    study_of(job, lambda trial: ran(times_s[trial.layout.mbs], 32), Study.open(folder))
    assert traces(report(folder), "Each knob")[None]["text"] == ["8", "2, 4", "", "1"]


def test_peaks_of_tensors_are_not_charted_beside_those_of_a_cpu_ranks_process(folder):
    folder.write_job(job := template_job((1,)))
    layout = study_of(job, lambda _: ran(1, 32, 600), Study.open(folder)).baseline
    write_rehearsals(folder, [Rehearsal(layout=layout, outcome="ok", mem_alloc_mib=60)])
    markup = report(folder)
    assert "rehearsed" not in traces(markup, "Throughput against memory")
    assert "it counts tensors alone" in markup


def test_a_warning_leads_the_page_with_its_command_as_code(folder, monkeypatch):
    four_sizes(folder)
    monkeypatch.setattr(page, "warnings", lambda _: ["<b> Use `tune rerun`."])
    assert "&lt;b&gt; Use <code>tune rerun</code>." in report(folder).partition("Speed-up")[0]


def test_a_study_in_which_everything_failed_gives_the_causes(folder):
    search(folder, lambda trial: Result(Outcome.INVALID_CONFIG, cause="<b>no</b>"))
    markup = report(folder)
    assert "No layout has run yet" in markup
    assert {row[-1] for row in rows(markup, "trials")} == {"<b>no</b>"}


def test_an_unfinished_study_names_no_winner(folder):
    def result_of(trial):
        if trial.number:
            raise KeyboardInterrupt
        return ran(10, 2**21)

    with pytest.raises(KeyboardInterrupt):
        search(folder, result_of)
    text = words(report(folder))
    assert "Best so far, not yet confirmed" in text
    assert "The final" not in text


def test_a_study_with_only_imported_runs_lists_them(folder):
    add_imported(folder, [Run(case="old", step_s=2)])
    assert rows(report(folder), "imported")[0][:4] == ["old", "imported", "-", "2000"]


@pytest.mark.parametrize("name", ["builtin", "megatron", "template"])
def test_a_released_study_lists_every_trial(name, monkeypatch):
    monkeypatch.chdir(released := ROOT / "tests/compatibility/released")
    folder = StudyFolder(released / name)
    listed = [(int(row[0]), row[3]) for row in rows(report(folder), "trials")]
    assert listed == [(each.number, each.outcome) for each in page.read_ranking(folder).trials]
    assert listed
