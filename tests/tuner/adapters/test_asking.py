"""Asking a trainer, through the probe in a real process. tests/system asks the real trainers."""

import json
import shutil
import sys
from pathlib import Path

import pytest

from tests.support.commands import Reading, write
from tests.support.kernels import allowing
from tests.support.program import ProcessWatch, tune
from tests.support.ranks import ROOT
from tuner.errors import InputError
from tuner.study import asking
from tuner.study.judging import judged

SCRIPT = """from megatron.training import arguments
arguments.validate_args(arguments.parse_args({"tensor_model_parallel_size": 2}))
open("trained", "w")
"""
GPT = f"""{sys.executable} pretrain_gpt.py --num-layers 8 --hidden-size 1024 --seq-length 2048
    --num-attention-heads 8 --bf16 --micro-batch-size 1 --global-batch-size 64 --save ckpt"""


@pytest.fixture(autouse=True)
def checkout(own_folder):
    write({"pretrain_gpt.py": SCRIPT, "megatron/training/__init__.py": ""})
    stand_in = ROOT / "tests/support/trainers/megatron_arguments.py"
    shutil.copy(stand_in, "megatron/training/arguments.py")
    yield
    assert not [*own_folder.glob("trained"), *own_folder.rglob("*.pyc")]


def asked(command):
    said = []
    job = Reading.of(command, asking=said.append)
    return job.with_spec(judged(job.job, said.append).spec), "\n".join(said)


def test_what_the_script_resolves_goes_over_the_flags():
    job, said = asked(GPT)
    assert (Reading.of(GPT).baseline.mp, job.baseline.mp) == (1, 2)
    assert "--no-ask prevents that" in said


def test_the_trainers_own_checks_remove_what_it_rejects():
    job, said = asked(f"MOST_PP=2 {GPT}")
    everything = Reading.of(GPT).layouts()
    assert set(job.layouts()) == {x for x in everything if x.pp <= 2} != set(everything)
    assert "The commonest reason: this fork has N stages at most" in said


def test_checks_that_reject_the_users_own_command_are_not_trusted():
    command = f"MOST_PP=2 {GPT} --pipeline-model-parallel-size 4"
    job, said = asked(command)
    assert job.layouts() == Reading.of(command).layouts()
    assert "could not be asked, as it ended with `AssertionError: this fork has 2" in said


def test_a_script_that_hangs_is_ended_with_all_that_it_started(monkeypatch):
    monkeypatch.setattr(asking, "LIMIT_S", 2)
    write({"pretrain_gpt.py": "import os, time; os.fork(); time.sleep(100)"})
    watch = ProcessWatch()
    assert "it took over 2 s" in asked(GPT)[1]
    assert not watch.alive()


@pytest.mark.parametrize(
    ("command", "why"),
    [
        (GPT.replace(" pretrain", " -E pretrain"), "the probe does not load in its Python"),
        (GPT.replace("pretrain", "other/pretrain"), "is not on this machine"),
        (f"srun --container-image a.sqsh {GPT}", "its container starts only inside a job"),
    ],
)
def test_a_script_that_the_probe_cannot_guard_is_not_run(command, why):
    write({"pretrain_gpt.py": "open('trained', 'w')"})
    assert why in asked(command)[1]


def test_the_users_own_sitecustomize_still_runs():
    write({"site/sitecustomize.py": "import os; os.environ['MOST_PP'] = '1'"})
    assert {x.pp for x in asked(f"PYTHONPATH=site {GPT}")[0].layouts()} == {1}


@pytest.mark.parametrize(
    "words", [["init"], ["plan", "--hardware", "h100-80g"], ["run", "--dry-run"]]
)
def test_no_ask_runs_nothing(words):
    write({"pretrain_gpt.py": "open('trained', 'w')"})
    options = ("--gpus", 8, "--no-ask", "--no-sandbox")
    assert "Asking" not in tune(*words, *options, "--", *GPT.split()).stderr


@pytest.mark.parametrize("kind", ["overlay", "landlock", None])
@pytest.mark.parametrize(
    "words", [["init"], ["plan", "--hardware", "h100-80g"], ["run", "--dry-run"]]
)
def test_a_script_that_starts_afresh_deletes_nothing_while_it_is_asked(words, kind):
    afresh = "import shutil; shutil.rmtree('runs', ignore_errors=True)\n"
    write({"pretrain_gpt.py": afresh + SCRIPT, "runs/v1/model": "three days"})
    command = ("--gpus", 8, "--only", "mbs", "--", *GPT.split())
    said = tune(*words, *command, inside=allowing(kind), status=0 if kind else 2).stderr
    assert Path("runs/v1/model").read_text() == "three days"
    assert ("Nothing was run" in said, "could not be asked" in said) == (not kind, False)


def test_a_dry_run_shows_the_likeliest_as_differences_and_its_json_has_all():
    words = ("run", "--gpus", 8, "--dry-run", "--only", "mp,mbs", "--", *GPT.split())
    lines = tune(*words).stdout.splitlines()
    every = [json.loads(line) for line in tune(words[0], "--json", *words[1:]).stdout.splitlines()]
    shown = [line for line in lines if line.startswith("# dp")]
    assert shown[0].endswith("(baseline)")
    assert sum("pretrain_gpt.py" in line for line in lines) == 1
    assert any(line.startswith("  + ") and "--micro-batch-size" in line for line in lines)
    assert lines[-1].startswith(f"# and {len(every) - len(shown)} more")
    assert {each["layout"]["pp"] for each in every} == {1}


@pytest.mark.parametrize(
    ("flags", "remark"),
    [
        ("--hidden-size 16384", "passed over as too large"),
        ("--pipeline-model-parallel-size 8", "its speed, mostly as it spends"),
        ("--pipeline-model-parallel-size 3", "stages-are-even"),
    ],
)
def test_plan_says_why_the_users_layout_is_passed_over(flags, remark):
    words = ("--gpus", 24 if "3" in flags[-1] else 8, "--hardware", "h100-80g", "--no-ask", "--")
    command = f"{GPT} --global-batch-size 192 {flags}"
    assert remark in " ".join(tune("plan", *words, *command.split()).stdout.split())


RECIPE = """from types import SimpleNamespace as Section
from megatron.bridge.training.pretrain import pretrain
model = Section(
    num_layers=8, hidden_size=512, num_attention_heads=8, num_query_groups=8, seq_length=2048,
    vocab_size=999, tensor_model_parallel_size=2, gated_linear_unit=True, sequence_parallel=True,
)
pretrain(Section(
    model=model, mixed_precision="bf16_mixed", checkpoint=Section(save="MINE", load="MINE"),
    train=Section(micro_batch_size=1, global_batch_size=32), logger=Section(wandb_project="MINE"),
    optimizer=Section(use_distributed_optimizer=True),
))
"""


def test_a_bridge_recipe_is_asked_and_gets_trailing_overrides():
    trains = "def pretrain(config): open('trained', 'w')"
    write({"run_recipe.py": RECIPE, "megatron/bridge/training/pretrain.py": trains})
    command = f"{sys.executable} run_recipe.py --recipe tiny"
    with pytest.raises(InputError, match="must be asked"):
        Reading.of(command)
    job, _ = asked(command)
    assert (job.baseline.mp, job.baseline.gbs, job.spec.model.vocab) == (2, 32, 999)
    assert job.launch().command[1:] == ("run_recipe.py", "--recipe", "tiny")
    assert {
        *("model.tensor_model_parallel_size=1", "model.sequence_parallel=false"),
        *("train.micro_batch_size=4", "checkpoint.save=null", "logger.wandb_project=null"),
    } < {*job.flags("search", mp=1, mbs=4).words}
