"""Exported scripts under the real Slurm, Open MPI and deepspeed."""

import json
import subprocess
import sys

import pytest

from tests.support.hosts import hosts, needs
from tests.support.jobs import make_job, ran
from tests.support.program import trainer_lines
from tests.support.slurm import slurm
from tuner.adapters.specs import load_spec
from tuner.export.script import launch_script
from tuner.knobs.layout import Layout
from tuner.records import Trial
from tuner.results.ranking import Ranking

pytestmark = pytest.mark.system
NASTY = "a b 'c' \"d\" $(touch pwned) $HOME \\ * ; \nnext"
RECORDER = """
import json, os, sys
seen = json.dumps([os.environ["RANK"], os.environ["TEXT"], *sys.argv[2:]])
os.write(1, f"seen {seen}\\n".encode())  # in one piece, as the ranks share a stream
json.load(open(sys.argv[1]))
"""
AS_ROOT = ["OMPI_ALLOW_RUN_AS_ROOT=1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1"]


@pytest.fixture(params=["the trainer", "awkward text"])
def case(request, tmp_path, monkeypatch):
    """Writes a script for two ranks; and checks what it printed."""
    monkeypatch.chdir(tmp_path)
    spec, layout, arguments = None, Layout(pp=2, gbs=16, mbs=4), ["--steps", "3"]
    if request.param == "awkward text":
        (tmp_path / "my $script.py").write_text(RECORDER)
        command = [f"TEXT={NASTY}", sys.executable, "my $script.py", "{deepspeed_config}", NASTY]
        spec, layout, arguments = load_spec(None, command, 2, gbs=2), Layout(dp=2, gbs=2), [NASTY]

    def write(launcher, per_node):
        job = make_job(spec, gpus=2, per_node=per_node, python=sys.executable)
        trial = Trial(0, layout, ran(1.0))
        text = launch_script(Ranking(job, (trial,)), trial, launcher)
        (tmp_path / "launch.sh").write_text(text)
        return ["launch.sh", *arguments]

    def check(output):
        if spec is None:
            start, *steps, _ = trainer_lines(output)
            assert (start["layout"]["pp"], len(steps)) == (2, 3)
        else:
            seen = [
                json.loads(line[5:]) for line in output.splitlines() if line.startswith("seen ")
            ]
            assert sorted(seen) == [[rank, NASTY, NASTY, NASTY] for rank in "01"]

    return write, check


def output_of(command):
    done = subprocess.run(command, capture_output=True, text=True, timeout=180)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_slurm_across_two_nodes(case, tmp_path):
    write, check = case
    with slurm(tmp_path, 2) as (inside, _):
        job = output_of(
            [*inside, "sbatch", "--wait", "--parsable", "-o", "out", *write("slurm", 1)]
        )
        assert "NodeList=n[0-1]" in output_of([*inside, "scontrol", "show", "job", job.strip()])
    check((tmp_path / "out").read_text())


@pytest.mark.parametrize("case", ["awkward text"], indirect=True)
@pytest.mark.parametrize(("launcher", "listed"), [("pbs", "PBS_NODEFILE"), ("sge", "PE_HOSTFILE")])
def test_open_mpi(case, tmp_path, launcher, listed):
    needs("ip", "mpirun")
    write, check = case
    (tmp_path / "hosts").write_text("localhost\nlocalhost\n")
    with hosts(1) as (host,):
        check(
            output_of(
                [*host.inside, "env", *AS_ROOT, f"{listed}=hosts", "bash", *write(launcher, 2)]
            )
        )


def test_the_deepspeed_launcher(case, tmp_path):
    write, check = case
    with hosts(1) as (host,):
        check(output_of([*host.inside, "bash", *write("deepspeed", 2)]))
    assert not list(tmp_path.glob(".tune-*"))
