"""A trial leaves the user's checkpoints alone, or says which one it could reach."""

import json
import shlex
import sys
from pathlib import Path, PurePath

import pytest

from tests.support.jobs import make_job
from tuner.dispatch.trial.output_watch import Snapshot
from tuner.knobs.layout import Layout
from tuner.trainers.outputs import unguarded_outputs
from tuner.trainers.registry import trainer_of
from tuner.trainers.specs import load_spec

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
    assert not unguarded_outputs(job, launch)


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


@pytest.mark.parametrize(
    ("arguments", "trainer", "names"),
    [
        ("--save a --outdir=b -o c --ckptPath d", {}, ["--save", "--outdir", "-o", "--ckptPath"]),
        (
            "trainer.default_root_dir=a checkpoints/7",
            {},
            ["trainer.default_root_dir", "checkpoints/7"],
        ),
        ("--where a/model.pt --there old --lr 1", {}, ["--where", "--there"]),
        ("--save-interval 5 --log-level info --save_strategy epoch --checkpoint true", {}, []),
        ("--data runs/a --config ckpt.yaml --out {scratch} --log /dev/null", {}, []),
        ("--save_dir a --out b", {"trial_args": "--save-dir={scratch}"}, ["--out"]),
        ("--save a/b --out c", {"may_write": ["a"]}, ["--out"]),
        ("-c 'cd x; train --save-to a'", {}, ["--save-to"]),
    ],
)
def test_a_templates_output_paths_are_found(arguments, trainer, names):
    Path("old").mkdir()
    Path("old/latest").touch()
    job, launch, _ = launched(f"python t.py {{mbs}} {arguments}", **trainer)
    assert [each.name for each in unguarded_outputs(job, launch)] == names


def test_a_variable_may_be_an_output_path(tmp_path):
    job, launch, _ = launched("OUT_DIR=a{mbs} PYTHONPATH=runs python t.py")
    assert [each.path for each in unguarded_outputs(job, launch)] == [tmp_path / "a4"]


@pytest.mark.parametrize(
    ("act", "said"),
    [
        (lambda: Path("c/1/w").write_text("22"), "c/1/w was changed"),
        (lambda: Path("c/1/w").unlink(), "c/1/w was removed"),
        (lambda: Path("elsewhere").rename("c/2"), "c/2/w was created"),
        (lambda: Path("c/1/w").read_text(), None),
        (lambda: Path("c/empty").mkdir(), None),
        (lambda: Path("c/study/journal.log").touch(), None),
    ],
)
def test_a_snapshot_names_what_changed(tmp_path, act, said):
    for folder in ("c/1", "c/study", "elsewhere"):
        Path(folder).mkdir(parents=True)
        Path(folder, "w").write_text("1")
    snapshot = Snapshot(Path("c"), Path("c/study"))
    act()
    assert snapshot.change() == (said and f"{tmp_path}/{said}")


def test_a_path_that_is_not_there_may_become_the_start_of_a_name(tmp_path):
    Path("model.old").touch()
    snapshot = Snapshot(Path("model"), Path("study"))
    assert snapshot.change() is None
    Path("model-100.pt").touch()
    assert snapshot.change() == f"{tmp_path}/model-100.pt was created"


def test_a_huge_folder_is_watched_in_part_and_its_pointer_always(tmp_path):
    for name in (*map(str, range(50)), "latest"):
        Path(name).touch()
    snapshot = Snapshot(tmp_path, Path("study"), most=5)
    assert (len(snapshot), snapshot.is_whole, snapshot.change()) == (5, False, None)
    Path("latest").write_text("4")
    assert snapshot.change() == f"{tmp_path}/latest was changed"
