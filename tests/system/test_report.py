"""The report, in Chromium."""

import shutil
from dataclasses import replace

import pytest

from tests.support.jobs import gpu_job, make_spec, ran
from tests.support.program import tune
from tests.support.searches import run_search
from tuner.records import Outcome, Result, StepRecord
from tuner.store.folder import StudyFolder
from tuner.store.rehearsals import Rehearsal, write_rehearsals
from tuner.store.study import Study

pytestmark = pytest.mark.system
NASTY = "</script><script>window.ran = 1</script><img src=http://127.0.0.1:9/x>"
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]


def result_of(trial):
    if trial.number in (1, 2):
        return Result((Outcome.OOM_DEVICE, Outcome.UNKNOWN)[trial.number - 1], cause=NASTY)
    is_baseline = trial.layout.mp == 8
    step_s = 40 if is_baseline else 20 + trial.layout.pp / 100
    steps = (StepRecord(90, 7.2), *(StepRecord(step_s, 7.1, is_timed=True),) * 3)
    return replace(ran(step_s, 1024 * 2048, 60_000), steps=steps)


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    playwright = pytest.importorskip("playwright.sync_api")
    if not shutil.which("chromium"):
        pytest.skip("needs chromium")
    folder = StudyFolder(tmp_path_factory.mktemp("study"))
    changes = {
        "baseline": {"mp": 8},
        "knobs": {"mp": [1, 2]},
        "budget": {"trials": 12, "min_gain": 0},
    }
    folder.write_job(job := gpu_job(make_spec("gpt13b", name=NASTY, **changes), 32))
    ranking, _ = run_search(job, result_of, Study.open(folder))
    write_rehearsals(folder, [Rehearsal(layout=ranking.best.layout, outcome="failed", cause=NASTY)])
    (folder.path / "t.csv").write_text(f"case,step_s\n{NASTY},2\n=1+1,3\n")
    tune("import", folder.path / "t.csv", "--study", folder.path)
    tune("report", folder.path, "--tokens", "1T")
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET)
        opened = browser.new_page()
        opened.set_default_timeout(120_000)  # for a busy machine
        opened.seen = []
        opened.on("request", lambda request: opened.seen.append(request.url))
        opened.on("console", lambda message: opened.seen.append(message.text))
        opened.on("pageerror", lambda error: opened.seen.append(str(error)))
        opened.goto((folder.path / "report.html").as_uri())
        opened.wait_for_selector(".chart .main-svg")
        yield opened
        browser.close()


def test_it_draws_every_chart_with_no_request_and_no_error(page):
    assert page.locator("#search .chart:has(.point)").count() == 6
    assert page.locator("#loss .scatterlayer .js-line").count() == 2
    assert set(page.seen) == {page.url}


def test_it_leads_with_what_the_winner_is_worth(page):
    cards = page.inner_text(".cards")
    # 2,097,152 tokens in about 20 s, against 40 s; 82 GFLOPs a token on 32 GPUs of 312 TFLOPs.
    assert all(text in cards for text in ("2.00x", "104,", "86.", "110.", "1T tokens")), cards
    assert "torch.distributed.run" in page.inner_text("#script")


def test_users_text_stays_text(page):
    assert page.evaluate("window.ran") is None
    parts = ("h1", "#trials", "#rehearsals", "#imported", "#script")
    assert all(NASTY in page.inner_text(part) for part in parts)


def test_the_chart_of_steps_shows_the_best_trial_and_then_the_chosen_one(page):
    drawn = "chart => chart.data.filter(bars => bars.visible).map(bars => [bars.name, bars.y])"
    best = page.inner_text("#trials .best td")
    assert page.inner_text("#steps output").startswith(f"trial {best}: ")
    page.click("#trials .steps[value='0']")
    assert page.inner_text("#steps output").endswith("(yours)")
    assert page.eval_on_selector("#steps .chart", drawn) == [
        ["warm-up", [90, None, None, None]],
        ["timed", [None, 40, 40, 40]],
    ]


def test_a_phone_need_not_scroll_sideways(page):
    usual = page.viewport_size
    page.set_viewport_size({"width": 360, "height": 740})
    page.reload()
    width = page.evaluate("document.documentElement.scrollWidth")
    page.set_viewport_size(usual)
    assert width == 360


def test_a_heading_sorts_by_number_with_empty_cells_last(page):
    for is_descending in (False, True):
        page.click("#trials th:nth-child(1)")
        numbers = list(map(int, page.locator("#trials td:nth-child(1)").all_inner_texts()))
        assert numbers == sorted(range(len(numbers)), reverse=is_descending)
    page.click("#trials th:nth-child(5)")
    assert page.locator("#trials td:nth-child(5)").all_inner_texts()[-3:] == ["40.00", "-", "-"]
