"""Scripts as people write them, tuned as typed. Each export then trains to the script's weights."""

import json
import os
import shlex
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

from tests.support.commands import write
from tests.support.fine_tuning import contents
from tests.support.program import shellcheck, tune
from tests.support.ranks import ROOT

pytestmark = [
    pytest.mark.system,
    pytest.mark.skipif(not find_spec("lightning"), reason="needs the `system` extra"),
]
SCRIPTS = ROOT / "tests/support/scripts"
BRIEF = "trial: {max_steps: 6}\nfinal: {extra_rounds: 0}\n"


@pytest.fixture(autouse=True)
def offline(own_folder, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    write({f"job/{path.name}": path.read_text() for path in SCRIPTS.glob("*.*")})
    write({"s.yaml": BRIEF})


def weights_after(command):
    done = subprocess.run(command, cwd="job", capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    weights = torch.load(saved := Path("job/weights.pt"))
    saved.unlink()
    return torch.cat([each.flatten() for each in weights.values()])


@pytest.mark.parametrize(
    ("ranks", "command", "edit"),
    [
        (
            2,
            "torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2 ddp_loop.py -b 2",
            None,
        ),
        (1, "python hydra_loop.py data.batch_size=2", None),
        (2, "python lightning_fit.py", "accumulate_grad_batches="),
        (1, "accelerate launch --cpu accelerate_loop.py", "gradient_accumulation_steps="),
        (1, "python trainer_in_code.py", "per_device_train_batch_size="),
    ],
    ids=["ddp", "hydra", "lightning", "accelerate", "trainer"],
)
def test_a_script_is_tuned_as_typed_and_its_export_trains_the_same(ranks, command, edit):
    before, words = contents(Path("job")), shlex.split(command)
    options = ("../s.yaml", "--gpus", ranks, "--device", "cpu", "--trials", 2, "--only", "mbs")
    done = tune("run", *options, "--study", "../s", "--json", "--", *words, cwd=Path("job"))
    study = json.loads(done.stdout)
    assert contents(Path("job")) == before
    own, best = study["trials"][0]["layout"], study["best"]["layout"]
    assert (own["mbs"], own["gbs"], own["dp"]) == (2, 16 * ranks, ranks)
    assert best["mbs"] > 2, study["notes"]
    assert "gradient (all of one step's" in study["same_job"]["summary"]
    script = Path("s/launch.sh").absolute()
    shellcheck(script)
    assert ("# In code:" in script.read_text()) == bool(edit)
    assert (edit or "") in script.read_text().partition("set -euo")[0]
    assert "tuner" not in script.read_text()
    theirs, ours = weights_after(words), weights_after(["bash", script])
    assert (ours - theirs).norm() < 1e-4 * theirs.norm()
