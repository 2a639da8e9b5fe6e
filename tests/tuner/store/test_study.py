import json
import random
import shutil
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
from optuna_dashboard._storage_url import get_storage

from tests.support.jobs import make_job, make_spec, ran
from tests.support.logged import template_job
from tests.support.program import wait_until
from tests.support.ranks import ROOT
from tuner.errors import InputError
from tuner.knobs.layout import Layout
from tuner.records import Outcome, Result
from tuner.search.sampling.samplers import Grid
from tuner.store import ledger
from tuner.store.compatibility import refuse_changes
from tuner.store.folder import StudyFolder
from tuner.store.study import Study, read_trials


def add(study, result):
    sampler = Grid([Layout(dp=4, gbs=16), Layout(dp=4, gbs=16, mbs=2)], 0)
    trial = study.begin(sampler, sampler.coding, "search")
    if result:
        study.finish(trial.number, result)


@pytest.fixture
def folder(tmp_path):
    made = StudyFolder(tmp_path)
    made.write_job(make_job())
    study = Study.open(made)
    for result in (ran(2.0), Result(Outcome.OOM_DEVICE), Result(Outcome.UNKNOWN, cause="boom")):
        add(study, result)
    return made


def test_optuna_dashboard_shows_the_study(folder):
    from optuna_dashboard import wsgi

    environ = {"REQUEST_METHOD": "GET", "PATH_INFO": "/api/studies/0", "wsgi.errors": sys.stderr}
    page = json.loads(b"".join(wsgi(get_storage(str(folder.journal)))(environ, lambda *_: None)))
    assert [trial["state"] for trial in page["trials"]] == ["Complete", "Pruned", "Fail"]
    assert page["best_trials"][0]["values"] == [512.0]


def test_a_journal_cut_at_any_record_or_inside_it_opens_and_takes_more(folder):
    whole, before = folder.journal.read_bytes(), read_trials(folder)
    ends = [at + 1 for at, byte in enumerate(whole) if byte == ord("\n")]
    for cut in [0, *ends, *(end - 9 for end in ends)]:
        folder.journal.write_bytes(whole[:cut])
        finished = whole[: whole.rfind(b"\n", 0, cut) + 1].count(b'"result"')
        add(Study.open(folder), ran(7.0))
        after = read_trials(folder)
        assert after[:finished] == before[:finished]
        assert all(trial.outcome is Outcome.INTERRUPTED for trial in after[finished:-1])
        assert after[-1].result == ran(7.0)


WRITER = """
import pathlib, sys
from tests.tuner.store.test_study import Study, StudyFolder, add, ran
folder = StudyFolder(pathlib.Path(sys.argv[1]))
with folder.locked():
    study = Study.open(folder)
    add(study, None)
    while True:
        add(study, ran(1.0))
        print(study.trials()[-1].number, flush=True)
"""


def test_one_writer_at_a_time_and_kill_9_frees_the_study(folder):
    rng = random.Random(0)
    for _ in range(3):
        command = [sys.executable, "-c", WRITER, folder.path]
        with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE) as writer:
            try:
                confirmed = [int(writer.stdout.readline())]
                with pytest.raises(InputError, match="another tune is running"), folder.locked():
                    pass
                assert "running" in {trial.state for trial in read_trials(folder)}
                time.sleep(rng.uniform(0, 0.1))
            finally:
                writer.kill()
            confirmed += map(int, writer.stdout.read().split())
        trials = {trial.number: trial for trial in read_trials(folder)}
        assert all(trials[number].state == "complete" for number in confirmed)
        assert "running" not in {trial.state for trial in trials.values()}


def test_reading_writes_nothing(folder):
    add(Study.open(folder), None)
    before = folder.journal.read_bytes()
    assert read_trials(folder)[-1].outcome is Outcome.INTERRUPTED
    assert folder.journal.read_bytes() == before


def test_a_study_in_format_1_opens(tmp_path):
    folder = StudyFolder(shutil.copytree(Path(__file__).parent / "format1", tmp_path / "study"))
    assert folder.read_job().spec.model.hidden == 256
    trials = Study.open(folder).trials()
    assert {trial.state for trial in trials} == {"complete", "pruned"}
    assert all(trial.measurement.step_s > 0 for trial in trials if trial.state == "complete")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("study.json", '{"format": 2}', "Upgrade tune"),
        ("study.json", '{"format": 1, "job": {}}', "job.spec"),
        ("study.json", "[", "study.json is damaged"),
        (
            "spent.json",
            '{"format": 1, "wall_s": -1}',
            r"spent.json is damaged \(wall_s: .*from zero",
        ),
        ("spent.json", '{"format": 2}', "Upgrade tune"),
        ("journal.log", "junk\n{}\n", "journal.log is damaged"),
    ],
)
def test_files_that_cannot_be_read_are_named(folder, name, content, message):
    (folder.path / name).write_text(content)
    with pytest.raises(InputError, match=message):
        folder.read_job(), read_trials(folder)


def test_an_edited_launch_script_is_kept(folder):
    assert [folder.write_script(text) for text in ("one", "two")] == [None, None]
    folder.script.write_text("two, edited")
    assert folder.write_script("three").read_text() == "two, edited"
    assert folder.script.read_text() == "three"


def test_a_new_study_never_moves_into_a_folder_in_use(tmp_path):
    (tmp_path / "launch.sh").touch()
    with pytest.raises(InputError, match="not a study and not empty"):
        StudyFolder(tmp_path).refuse_if_taken()


def test_a_specs_name_cannot_lead_out_of_runs():
    assert StudyFolder.default_for("../../etc/x y", 8).path == Path("runs/etc-x-y-8gpu")


@pytest.mark.parametrize(
    ("job", "message"),
    [
        (make_job(make_spec(model={"layers": 6})), "model.layers: was 4, now 6"),
        (make_job(make_spec(gbs=32)), "gbs: was 16, now 32"),
        (make_job(make_spec(precision="bf16")), "precision: was fp32, now bf16"),
        (make_job(make_spec(env={"A": "1"})), "env.A: was not set, now 1"),
        (make_job(memory_mib=64), "--memory: was no cap, now 64 MiB"),
        (make_job(per_node=2), "GPUs per node: was 4, now 2"),
    ],
)
def test_other_conditions_are_refused_by_name(folder, job, message):
    with pytest.raises(InputError, match=message):
        refuse_changes(folder, make_job(), job)


@pytest.mark.parametrize(
    "change", [{"directory": "/other"}, {"trial_args": ("--b",)}, {"step_time": "(.*) s"}]
)
def test_another_checkout_or_another_way_to_time_it_is_refused(folder, change):
    job = template_job()
    other = template_job(trainer=job.spec.trainer.model_dump() | change)
    with pytest.raises(InputError, match=f"trainer.{next(iter(change))}: was"):
        refuse_changes(folder, job, other)


def test_a_writer_on_another_machine_is_seen_where_locks_do_not_reach(folder, monkeypatch):
    add(Study.open(folder), None)
    monkeypatch.setattr(ledger, "_RENEWAL_S", 0.2)
    here = threading.current_thread()
    monkeypatch.setattr(
        socket, "gethostname", lambda: "here" if threading.current_thread() is here else "there"
    )
    with ledger.CostMeter(folder).running():
        wait_until(lambda: ledger.read_ledger(folder).writer == "there")
        assert read_trials(folder)[-1].state == "running"
        with pytest.raises(InputError, match="on there"):
            ledger.refuse_a_remote_writer(folder)
    assert read_trials(folder)[-1].outcome is Outcome.INTERRUPTED
    assert ledger.read_ledger(folder).wall_s > 0.5
