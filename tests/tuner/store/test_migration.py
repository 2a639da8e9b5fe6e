"""Records in the shapes of earlier releases. `tests/compatibility` opens their whole studies."""

import os
import shlex

import pytest

from tests.support.jobs import gpu_job, make_job
from tuner.adapters.registry import trainer_of
from tuner.adapters.specs import cautions, load_spec
from tuner.knobs.layout import Layout
from tuner.store.compatibility import as_begun, refuse_changes
from tuner.store.folder import StudyFolder
from tuner.store.migration import migrated_job, migrated_result

TRAINER = "accelerate launch --mixed_precision bf16 clm.py --per_device_train_batch_size 4"


def todays_job():
    return gpu_job(load_spec(None, shlex.split(TRAINER), 2), 2, per_node=2)


def job_of_060790d():
    stored = todays_job().model_dump(mode="json")
    stored["spec"]["env"] = {}
    for key in ("launcher", "notices", "offered"):
        del stored["spec"]["trainer"][key]
    return migrated_job(stored)


def test_a_job_with_no_launcher_keeps_its_launch_and_says_so():
    job = job_of_060790d()
    trainer = trainer_of(job.spec)
    launch = trainer.launch(job, Layout(dp=2, gbs=8, mbs=4), "export")
    assert (launch.env, launch.defaults, launch.rank_env) == ({"OMP_NUM_THREADS": "1"}, {}, {})
    assert "--bf16" in launch.command
    assert not trainer.needs_probe(job.spec)
    assert "began in an earlier tune" in " ".join(cautions(job.spec, 2))


def test_its_command_run_again_gets_nothing_of_the_launcher(tmp_path):
    stored, new = job_of_060790d(), todays_job()
    assert "ACCELERATE_MIXED_PRECISION" in new.spec.env
    again = as_begun(new, stored)
    refuse_changes(StudyFolder(tmp_path), stored, again)
    assert again.spec.trainer == stored.spec.trainer


@pytest.mark.parametrize("make", [todays_job, job_of_060790d, make_job])
def test_a_job_that_is_stored_today_is_read_as_it_is(make):
    job = make()
    assert migrated_job(job.model_dump(mode="json")).model_dump() == job.model_dump()


def test_a_stored_secret_is_hidden_and_replaces_no_variable(monkeypatch):
    monkeypatch.setattr(os, "environ", {"HF_TOKEN": "the-new-token"})
    stored = make_job().model_dump(mode="json")
    stored["spec"]["env"] = {"HF_TOKEN": "the-old-token", "WANDB_API_KEY": "0123456789abcdef"}
    assert migrated_job(stored).spec.env == {}
    assert os.environ == {"HF_TOKEN": "the-new-token", "WANDB_API_KEY": "0123456789abcdef"}


def test_a_measurement_gets_its_error_and_its_start():
    figures = {"steps_s": [2, 2, 2], "tokens_per_step": 8, "slope_error": 0.012}
    found = migrated_result({"outcome": "ok", "measurement": figures, "wall_s": 36}).measurement
    assert (found.mean_error, found.start_s) == (pytest.approx(0.013), 30)


@pytest.mark.parametrize(
    ("stored", "retry"),
    [
        ({"outcome": "unknown"}, "never"),
        ({"outcome": "infra"}, "always"),
        ({"outcome": "oom_host", "is_suspected": True}, "always"),
        ({"outcome": "unknown", "invocation": "a"}, "if new"),
    ],
)
def test_a_failure_is_tried_again_only_if_its_release_would_have(stored, retry):
    assert migrated_result(stored).retry == retry
