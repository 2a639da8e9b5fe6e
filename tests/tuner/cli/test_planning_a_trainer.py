"""`plan --trainer`, for today's models and GPUs."""

import json
import shlex
from pathlib import Path

import pytest
from typer.testing import CliRunner

from tests.support.configs import PUBLISHED
from tuner.cli.app import app
from tuner.errors import InputError
from tuner.spec.profile import profiles


def plan(line):
    done = CliRunner().invoke(app, ["plan", *shlex.split(line)], catch_exceptions=False)
    assert done.exit_code == 0, done.output
    return json.loads(done.stdout) if "--json" in line else " ".join(done.stdout.split())


@pytest.mark.parametrize("trainer", ["megatron-lm", "megatron-bridge", "torchtitan", "hf-trainer"])
def test_each_trainer_is_planned_by_its_own_rules(trainer):
    rows = plan(f"llama3-8b --gpus 16 --hardware h100-80g --trainer {trainer} --json")["layouts"]
    assert rows[0]["fits"]
    assert any(row["layout"]["pp"] > 1 for row in rows) == (trainer != "hf-trainer")
    assert ("compile" in rows[0]["layout"]) == (not trainer.startswith("megatron"))


def test_a_trainer_and_a_command_are_refused_together():
    with pytest.raises(InputError, match="--trainer"):
        plan("gpt1.3b --gpus 8 --hardware h100-80g --trainer torchtitan -- python x.py")


def test_nvidias_layout_for_deepseek_v3_is_valid_and_fits(tmp_path):
    Path(config := tmp_path / "config.json").write_text(json.dumps(PUBLISHED["deepseek-v3"][0]))
    layout = "tp2 pp8 ep64 interleave4 mbs1 zero1 sequence_parallel recompute=selective"
    job = f"{config} --gpus 1024 --gbs 8192 --seq 4096 --hardware h100-80g --trainer megatron-lm"
    (row,) = plan(f"{job} --layout '{layout}' --json")["layouts"]
    assert row["fits"]
    assert row["layout"]["etp"] == 1


@pytest.mark.parametrize("name", sorted(profiles()))
def test_each_profile_gives_a_plan(name):
    assert plan(f"gpt-tiny --gpus 2 --hardware {name} --json")["layouts"][0]["fits"]


def test_a_rack_carries_experts_faster_than_nodes_do(tmp_path):
    (nodes := tmp_path / "nodes.yaml").write_text("extends: gb200-186g\nlink_domain: 4")
    job = "mixtral-8x7b --gpus 64 --trainer megatron-lm --layout 'ep8 pp2 mbs1 zero1' --json"
    rack, apart = (plan(f"{job} --hardware {each}") for each in ("gb200-186g", nodes))
    assert rack["layouts"][0]["step_s"] < 0.9 * apart["layouts"][0]["step_s"]


def test_the_range_says_how_many_published_runs_back_it():
    job = "llama3-8b --gpus 8 --trainer megatron-bridge --hardware"
    known, unknown = (plan(f"{job} {gpu} --json")["backing"] for gpu in ("h100-80g", "mi300x-192g"))
    assert known["low"] < 1 < known["high"]
    assert known["runs"] > 0 == unknown["runs_on_gpu"]
    assert "further off" in plan(f"{job} mi300x-192g")
    assert "further off" not in plan(f"{job} h100-80g")


@pytest.mark.parametrize(("name", "is_known"), [("Torchtitan", True), ("torchtitan.", False)])
def test_a_tables_unknown_trainer_is_named(name, is_known, tmp_path):
    table = tmp_path / "runs.csv"
    table.write_text(f"framework,gpu,gpus,layers,hidden,seq,mbs,gbs\n{name},H100,8,4,512,64,1,8\n")
    done = CliRunner().invoke(app, ["predict", str(table), "--json"])
    assert json.loads(done.stdout)["fits"]
    assert (f"{name!r} is not known" in done.stderr) != is_known
