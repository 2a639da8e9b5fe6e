"""Studies of the trainer that sleeps."""

import json
import venv
from contextlib import suppress
from pathlib import Path

SLEEPER = Path(__file__).parent / "trainers/sleeper.py"


def write_sleeping_spec(folder, step_s=0.01, fault="", **changes):
    """Each trial takes three steps. Returns the arguments that run it."""
    venv.create(folder / "bare", symlinks=True)  # with torch, each new gang would time its links
    python = folder / "bare/bin/python"
    spec = {
        "trainer": {
            "command": f"{python} {SLEEPER} {{mbs}} {{steps}} {step_s} {fault}",
            "may_write": ["."],
        },
        "gbs": 14414400,  # it has 504 divisors
        "knobs": {"mbs": "free"},
        "budget": {"trials": 3},
        "trial": {"steps": 1, "max_steps": 1},
        "final": {"finalists": 1, "rounds": 1, "extra_rounds": 0},
    }
    (folder / "sleep.yaml").write_text(json.dumps(spec | changes))
    return ["sleep.yaml", "--sampler", "grid", "--study", "s"]


def seen_by(study, trial, rank=0):
    """What the rank said of itself, or None until it has."""
    with suppress(OSError, ValueError):
        log = (study / f"trials/{trial:04}/rank{rank}.log").read_text()
        return json.loads(log.partition("seen ")[2].partition("\n")[0])
    return None
