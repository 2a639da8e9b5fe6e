"""What the same-job check adds to a study: the tutorial's `trl sft` job on two CPU ranks.

The same layouts run with the check and without it, in turns. Ray's start and asking the trainer
are left out, and trials are short, so the share is at its highest. Target: under 20%.
"""

import os
import shutil
import sys
import tempfile
import time
from contextlib import chdir, nullcontext
from pathlib import Path
from unittest.mock import patch

sys.path.insert(0, str(Path(__file__).parents[2]))
from docs.examples.fine_tuning.prepare import write_model_and_data
from tests.support.launched import study_on_ranks
from tests.support.ranks import ROOT
from tuner.adapters.specs import load_spec
from tuner.spec.job import Request
from tuner.study.judging import assumed_job

RANKS, TARGET = 2, 0.2
SPEC = "knobs: {mbs: [4, 16], recompute: none}\ntrial: {steps: 5, max_steps: 5}\n"
SPEC += "final: {finalists: 1, rounds: 1, extra_rounds: 0}\nbudget: {min_gain: 0}"


def study_s(*, is_checked: bool) -> float:
    spec = load_spec("s.yaml", ["trl", "sft", "--config", "sft.yaml"], RANKS, switches="none")
    job = assumed_job(Request(spec=spec, gpus=RANKS, device="cpu", sampler="grid"))
    unchecked = patch("tuner.dispatch.trial.runner.with_checks", lambda launch, *_: launch)
    began = time.monotonic()
    with nullcontext() if is_checked else unchecked:
        trials = study_on_ranks(job, RANKS).trials
    took_s, measured = time.monotonic() - began, sum(bool(each.fingerprint) for each in trials)
    print(f"{took_s:.1f} s for {len(trials)} trials, {measured} of them with the check")
    return took_s


def main() -> int:
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        os.environ.update(HF_HUB_OFFLINE="1", HF_HOME=f"{folder}/cache", PATH=path)
        write_model_and_data(Path())
        shutil.copy(ROOT / "docs/examples/fine_tuning/sft.yaml", ".")
        Path("s.yaml").write_text(SPEC)
        a, b, c, d = (study_s(is_checked=each) for each in (True, False, False, True))
    print(f"the check adds {(added := (a + d) / (b + c) - 1):.1%}; target {TARGET:.0%}")
    return int(added > TARGET)


if __name__ == "__main__":
    sys.exit(main())
