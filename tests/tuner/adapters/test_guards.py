"""A known trainer's trial neither saves, resumes nor logs, also beside a placeholder."""

import json
import shlex
import sys
from pathlib import Path, PurePath

import pytest

from tests.support.jobs import make_job
from tuner.adapters.registry import trainer_of
from tuner.adapters.specs import load_spec
from tuner.knobs.layout import Layout

GPT = """pretrain_gpt.py --num-layers 2 --hidden-size 64 --num-attention-heads 4 --seq-length 64
    --save MINE --load=MINE --tensorboard-dir MINE"""
HF = "t.py --do_train --output_dir MINE --resume_from_checkpoint MINE --report_to MINE"
TITAN = "-m torchtitan.train --job.dump_folder MINE"


@pytest.fixture(autouse=True)
def users_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def launched(command, purpose="search", **trainer):
    line = command.replace("python", sys.executable)
    Path("s.yaml").write_text(json.dumps({"gbs": 8, "trainer": {"command": line, **trainer}}))
    job = make_job(load_spec("s.yaml", gpus=2), 2)
    launch = trainer_of(job.spec).launch(job, Layout(dp=2, mbs=4, gbs=8), purpose)
    return job, launch, shlex.join(launch.spelled(PurePath("out"), "python"))


@pytest.mark.parametrize(
    ("command", "kind", "kept"),
    [
        (f"RUN_NAME=a{{mbs}} python {GPT} --micro-batch-size 1", "megatron-lm", "batch-size 4"),
        (f"python {GPT} --micro-batch-size 1 --name a{{mbs}}", "megatron-lm", "--name a4"),
        (f"python {GPT} --micro-batch-size {{mbs}}", "template", "--micro-batch-size 4"),
        (f"python {GPT} -b {{mbs}}", "template", "-b 4"),
        (f"python {GPT} --deepspeed_config={{deepspeed_config}}", "template", "=out/ds_config"),
        (f"python {GPT} {{mbs?--big}}", "template", "--big"),
        (f"bash {GPT} --name a{{mbs}}", "template", "--name a4"),
        (f"python {HF} --run_name a{{mbs}}", "hf-trainer", "--run_name a4"),
        (f"python {HF} --per_device_train_batch_size {{mbs}}", "template", "size 4"),
        (f"python {TITAN} --training.local_batch_size {{mbs}}", "template", "size 4"),
    ],
)
def test_a_known_trainer_keeps_its_guards_beside_a_placeholder(command, kind, kept):
    (job, launch, trial), (_, _, export) = launched(command), launched(command, "export")
    assert job.spec.trainer_kind == kind
    assert "MINE" not in trial
    assert export.count("MINE") == command.count("MINE")
    assert kept in trial
    assert kept in export
    assert "{" not in trial + export + str(list(launch.env.values()))


def test_a_script_that_only_resembles_a_trainer_gets_no_new_flag():
    trial = launched("python t.py --per_device_train_batch_size {mbs} --output-dir MINE")[2]
    assert trial.endswith("t.py --per_device_train_batch_size 4 --output-dir out/output")


def test_a_templates_own_deepspeed_json_loses_its_trackers():
    Path("ds.json").write_text('{"csv_monitor": {"output_path": "MINE"}, "fp16": {}}')
    _, launch, trial = launched(
        f"python {GPT} --micro-batch-size {{mbs}} --deepspeed_config ds.json"
    )
    ((name, text),) = launch.files.items()
    assert (trial.endswith(f"out/{name}"), json.loads(text)) == (True, {"fp16": {}})
