"""`--capture` on real shell scripts, which would do harm if they ran in place."""

import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import yaml

from tests.support.commands import write
from tests.support.fine_tuning import contents
from tests.support.program import ProcessWatch, tune
from tuner.errors import InputError
from tuner.trainers.capture import sandbox, script
from tuner.trainers.specs import load_spec

pytestmark = [
    pytest.mark.usefixtures("own_folder"),
    pytest.mark.skipif(not sandbox.is_possible([sys.executable]), reason="needs an overlay"),
]
GPT = """pretrain_gpt.py --num-layers 8 --hidden-size 1024 --num-attention-heads 8 \
--seq-length 2048 --bf16 --micro-batch-size 2"""
LAUNCH = f"torchrun --nproc-per-node 8 {GPT}"
HARM = """trap 'rm -r ckpt' EXIT
rm ckpt/latest; mkdir -p logs; echo new >> notes
"""
NOBODY = 65534
THEIRS = {"ckpt/latest": "100", "train.log": "the last run", "notes": "old\n"}


def capture(text, *arguments, confirm=pytest.fail):
    write({"train.sh": text})
    said, before, watch = [], contents(Path.cwd()), ProcessWatch()
    command = script.captured(["bash", "train.sh", *arguments], 8, said.append, confirm)
    changed = {path for path, _ in contents(Path.cwd()).items() ^ before.items()}
    assert not watch.alive()
    return load_spec(None, command, 8), "\n".join(said), changed


@pytest.mark.parametrize(
    "launch",
    [
        f"{LAUNCH} 2>&1 | tee train.log",
        f"exec {LAUNCH}",
        f"nohup {LAUNCH} > train.log &",
        f"export PATH={Path(sys.executable).parent}:/usr/bin; {LAUNCH}",
        f"{sys.executable} -m torch.distributed.run --nnodes $(python3 -c 'print(8)') {GPT}",
        f'srun -l bash -c "{LAUNCH}"',
        f"sleep 100 & while true; do {LAUNCH}; done",
        f"cat > job.sh <<'END'\n#SBATCH -N 1\n{LAUNCH}\nEND\nsbatch job.sh",
    ],
)
def test_the_first_launch_is_taken_and_nothing_is_touched(launch):
    write(THEIRS)
    spec, _, changed = capture(f"{HARM}export NCCL_ALGO='a b'\n{launch}\ntouch after")
    assert list(spec.trainer.command[1:]) == GPT.split()
    assert (spec.gbs, spec.env["NCCL_ALGO"], changed) == ((16,), "a b", set())


def test_an_sbatch_script_gets_a_job_of_its_own_size_and_starts_in_its_folder():
    write({"code/pretrain_gpt.py": ""})
    spec, _, _ = capture(
        f"""#SBATCH --nodes=4
#SBATCH --gpus-per-node=4
cd "$1"
HEAD=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -1)
srun torchrun --nnodes $SLURM_NNODES --nproc-per-node $SLURM_GPUS_ON_NODE --master-addr $HEAD {GPT}
""",
        "code",
    )
    assert (spec.gbs, spec.trainer.directory) == ((32,), str(Path("code").absolute()))


@pytest.mark.parametrize("has_overlay", [True, False])
def test_slurm_is_inert_even_after_the_script_loads_it(has_overlay, monkeypatch):
    monkeypatch.setattr(sandbox, "is_possible", lambda _: has_overlay)
    for name in ("sbatch", "scancel"):
        write({f"slurm/{name}": "#!/bin/sh\nprintf REAL"})
        Path("slurm", name).chmod(0o755)
    calls = "$(sbatch --parsable next.sh)$(scancel 7)$($PWD/slurm/scancel 7)$(env scancel 7)"
    text = f'PATH=$PWD/slurm:$PATH\nSAID="{calls}" {LAUNCH}'
    spec, said, _ = capture(text, confirm=lambda _: True)
    assert spec.env["SAID"] == "1000001"
    assert "its job's id" in said


def test_a_config_that_the_script_writes_is_kept():
    config = """echo '{"zero_optimization": {"stage": 1}}' > ds.json"""
    text = f"{config}\ndeepspeed {GPT} --deepspeed --deepspeed_config=ds.json"
    spec, said, changed = capture(text)
    assert spec.trainer.present.zero == 1
    assert "The script writes ds.json" in said
    assert {path.relative_to(Path.cwd()).parts[0] for path in changed} == {"cache"}


def test_a_container_is_taken_with_its_mounts_and_its_folder():
    options = "--container-image=nvcr.io#nvidia/pytorch:25.04-py3 --container-mounts /data:/d"
    spec, _, _ = capture(f'srun -n 8 {options} bash -c "cd /opt/megatron; python {GPT}"')
    assert set(spec.container) == {
        "--container-image=nvcr.io#nvidia/pytorch:25.04-py3",
        "--container-mounts=/data:/d",
        "--container-workdir=/opt/megatron",
    }


def test_without_an_overlay_it_asks_first(monkeypatch):
    monkeypatch.setattr(sandbox, "is_possible", lambda _: False)
    write(THEIRS)
    with pytest.raises(InputError, match="was not run"):
        capture(HARM + LAUNCH, confirm=lambda question: "really writes" not in question)
    assert Path("ckpt/latest").exists()
    _, _, changed = capture(HARM + LAUNCH, confirm=lambda _: True)
    assert {path.name for path in changed} == {"latest", "logs", "notes"}  # the trap never ran


def test_a_script_that_launches_nothing_shows_its_last_lines():
    with pytest.raises(InputError, match=r"(?s)started no launcher.*DATA: give it"):
        capture(f"echo ${{DATA:?give it}}\n{LAUNCH}")


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root to become another user")
def test_the_overlay_needs_no_privilege(monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: NOBODY)
    user = ["setpriv", f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups"]
    python = [*user, *sandbox.unshare_words(), "/usr/bin/python3", "-c"]  # any user may run it
    program = Path(sandbox.__file__).read_text() + "open('new', 'w'); print('written')"
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        os.chown(folder, NOBODY, NOBODY)
        if subprocess.run([*python, ""], cwd=folder).returncode:
            pytest.skip("needs user namespaces, and the system's Python")
        done = subprocess.run([*python, program], cwd=folder, capture_output=True)
        assert (done.stdout, list(Path(folder).iterdir())) == (b"written\n", []), done.stderr


def test_init_plan_and_a_submitted_job_hold_the_command_and_not_the_script():
    write({"train.sh": f"export NCCL_ALGO=Ring\n{LAUNCH}"})
    words = ("--gpus", 8, "--capture", "--no-ask", "--", "bash", "train.sh")
    spec = yaml.safe_load(tune("init", *words).stdout)
    assert (spec["name"], spec["env"]) == ("train", {"NCCL_ALGO": "Ring"})
    assert "Your own layout, dp8" in tune("plan", "--hardware", "h100-80g", *words).stdout
    job = tune("submit", "--print", *words).stdout
    assert "--capture" not in job
    assert "train.sh" not in job
    assert {"NCCL_ALGO=Ring", *GPT.split()} < {*shlex.split(job.replace("\\\n", ""), comments=True)}


def test_windows_line_ends_are_refused_by_name():
    with pytest.raises(InputError, match=r"train\.sh: has Windows line ends"):
        capture(LAUNCH.replace(" --bf16", " \\\r\n--bf16"))
