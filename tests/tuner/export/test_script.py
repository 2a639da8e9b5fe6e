import json
import os
import subprocess
import sys

import pytest

from tests.support.jobs import make_job, make_spec, ran
from tests.support.program import ProcessWatch, shellcheck, trainer_lines, wait_until
from tests.support.ranks import free_port
from tuner.adapters.specs import load_spec
from tuner.errors import InputError
from tuner.export.script import launch_script
from tuner.export.transfer import for_command
from tuner.knobs.layout import Layout
from tuner.records import Trial
from tuner.results.ranking import Ranking

NASTY = "a b 'c' \"d\" $(touch pwned) `touch pwned` $HOME \\ * ; \nnext ’"  # noqa: RUF001
RECORDER = f"""#!{sys.executable}
import json, os, pathlib, sys
config = pathlib.Path(sys.argv[sys.argv.index("--deepspeed-config") + 1])
print(json.dumps([sys.argv[1:], os.environ["TEXT"], json.loads(config.read_text()), str(config)]))
"""


def write_script(folder, job, layout, launcher="torchrun"):
    path = folder / "launch.sh"
    trial = Trial(0, layout, ran(1.0))
    path.write_text(launch_script(Ranking(job, (trial,)), trial, launcher))
    shellcheck(path)
    return path


@pytest.fixture
def run_recorded(tmp_path):
    python = tmp_path / "my $python"
    python.write_text(RECORDER)
    python.chmod(0o755)
    job = make_job(make_spec(name=f"x\n{NASTY}", env={"TEXT": NASTY}), 32, 8, python=str(python))
    script = write_script(tmp_path, job, Layout(dp=4, mp=8, gbs=16, zero=1))

    def run(*arguments, **env):
        command = ["bash", script, *arguments]
        return subprocess.run(command, cwd=tmp_path, env=os.environ | env, capture_output=True)

    return run


def test_text_stays_text_and_the_json_travels_inside(run_recorded, tmp_path):
    done = run_recorded("--note", NASTY, NODE_RANK="3", MASTER_ADDR="head")
    argv, text, config, config_path = json.loads(done.stdout)
    assert (text, argv[-2:]) == (NASTY, ["--note", NASTY])
    assert "--nnodes 4 --node-rank 3 --master-addr head" in " ".join(argv)
    assert "--nproc-per-node 8" in " ".join(argv)
    assert config["zero_optimization"]["stage"] == 1
    assert not (tmp_path / "pwned").exists()
    assert not (tmp_path / config_path).exists()


@pytest.mark.parametrize(
    ("env", "message"), [({}, b"NODE_RANK: set it"), ({"NNODES": "5"}, b"must divide")]
)
def test_a_missing_or_wrong_node_setting_is_named(run_recorded, env, message):
    done = run_recorded(**env)
    assert done.returncode != 0
    assert message in done.stderr


@pytest.mark.slow
def test_one_script_trains_across_two_nodes_and_a_signal_ends_its_ranks(tmp_path):
    job = make_job(gpus=2, per_node=1, python=sys.executable)
    script, watch = write_script(tmp_path, job, Layout(pp=2, gbs=16, mbs=4)), ProcessWatch()
    env = os.environ | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    log = tmp_path / "log"
    with log.open("w") as output:
        nodes = [
            subprocess.Popen(["bash", script], env=env | {"NODE_RANK": str(node)}, stdout=output)
            for node in range(2)
        ]
    try:
        wait_until(lambda: '"step": 3' in log.read_text())
    finally:
        for node in nodes:
            node.terminate()
        for node in nodes:
            node.wait(timeout=60)
    assert trainer_lines(log.read_text())[0]["layout"]["pp"] == 2
    assert not watch.alive()


@pytest.mark.parametrize("launcher", ["torchrun", "deepspeed", "slurm", "pbs", "sge"])
@pytest.mark.parametrize("gpus", [8, 32])
def test_every_form_passes_shellcheck_and_holds_no_secret(tmp_path, monkeypatch, launcher, gpus):
    monkeypatch.setenv("HF_TOKEN", "")
    command = ["HF_TOKEN=hf_0123456789", "env-prefix", "python", "t.py", "--c={deepspeed_config}"]
    spec = load_spec(None, [*command, NASTY, "a,b"], gpus, gbs=32)
    job = make_job(spec, gpus, 8, device="cuda")
    script = write_script(tmp_path, job, Layout(dp=gpus, gbs=32), launcher).read_text()
    assert "${HF_TOKEN:?" in script
    assert "hf_0123456789" not in script + job.model_dump_json()


def test_a_layout_goes_to_another_trainer_only_where_it_is_valid():
    job, command = make_job(make_spec("gpt13b"), 32, 8), [sys.executable, "pretrain_gpt.py"]
    layout = Layout(mp=4, pp=8, gbs=1024)
    other = for_command(job, layout, command)
    trial = Trial(0, layout, ran(1.0))
    script = launch_script(Ranking(job, (trial,)), trial, "slurm", other)
    assert "NOT MEASURED with this command (megatron-lm)" in script
    assert "--pipeline-model-parallel-size 8\n" in script
    with pytest.raises(InputError, match="stages-are-even"):
        for_command(job, Layout(mp=4, pp=8, interleave=2, gbs=1024), command)
