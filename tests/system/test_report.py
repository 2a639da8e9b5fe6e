"""The report, in Chromium."""

import shutil

import pytest

from tests.support.jobs import gpu_job, make_spec, ran
from tests.support.program import tune
from tests.support.searches import run_search
from tuner.records import Outcome, Result
from tuner.store.folder import StudyFolder
from tuner.store.study import Study

pytestmark = pytest.mark.system
NASTY = "</script><script>window.ran = 1</script><img src=http://127.0.0.1:9/x>"
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]


def result_of(trial):
    if trial.number in (1, 2):
        return Result((Outcome.OOM_DEVICE, Outcome.UNKNOWN)[trial.number - 1], cause=NASTY)
    is_baseline = trial.layout.mp == 8
    return ran(40 if is_baseline else 20 + trial.layout.pp / 100, 1024 * 2048, 60_000)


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
    run_search(job, result_of, Study.open(folder))
    (folder.path / "t.csv").write_text(f"case,step_s\n{NASTY},2\n=1+1,3\n")
    tune("import", folder.path / "t.csv", "--study", folder.path)
    tune("report", folder.path, "--tokens", "1T")
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET)
        opened = browser.new_page()
        opened.seen = []
        opened.on("request", lambda request: opened.seen.append(request.url))
        opened.on("console", lambda message: opened.seen.append(message.text))
        opened.on("pageerror", lambda error: opened.seen.append(str(error)))
        opened.goto((folder.path / "report.html").as_uri())
        opened.wait_for_selector(".chart .main-svg")
        yield opened
        browser.close()


def test_it_draws_every_chart_with_no_request_and_no_error(page):
    assert page.locator(".chart:has(.point)").count() == 6
    assert page.seen == [page.url]


def test_it_leads_with_what_the_winner_is_worth(page):
    cards = page.inner_text(".cards")
    # 2,097,152 tokens in about 20 s, against 40 s; 82 GFLOPs a token on 32 GPUs of 312 TFLOPs.
    assert all(text in cards for text in ("2.00x", "104,", "86.", "110.", "1T tokens")), cards
    assert "torch.distributed.run" in page.inner_text("#script")


def test_users_text_stays_text(page):
    assert page.evaluate("window.ran") is None
    assert all(NASTY in page.inner_text(part) for part in ("h1", "#trials", "table:not(#trials)"))


def test_a_heading_sorts_by_number_with_empty_cells_last(page):
    for is_descending in (False, True):
        page.click("#trials th:nth-child(1)")
        numbers = list(map(int, page.locator("#trials td:nth-child(1)").all_inner_texts()))
        assert numbers == sorted(range(len(numbers)), reverse=is_descending)
    page.click("#trials th:nth-child(5)")
    assert page.locator("#trials td:nth-child(5)").all_inner_texts()[-3:] == ["40.00", "-", "-"]
