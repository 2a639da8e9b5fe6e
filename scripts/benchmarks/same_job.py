"""The same-job check on real jobs of two CPU ranks, in fp32 and bf16.

Each honest layout, and each layout with a planted fault, is judged beside the job's baseline as
a study judges it. Target: every fault is caught, and there is no false alarm.
"""

import argparse
import json
import os
import shlex
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import chdir
from dataclasses import dataclass, field, replace
from itertools import count, product
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).parents[2]))
from tests.support.fine_tuning import write_titan_data
from tuner.adapters.base import Purpose
from tuner.adapters.registry import trainer_of
from tuner.adapters.specs import load_spec
from tuner.command.launch import Launch
from tuner.dispatch.gang import LocalGang
from tuner.dispatch.trial.runner import TrialRunner
from tuner.knobs.layout import Layout
from tuner.measure.rule import Terms
from tuner.records import Phase, Trial
from tuner.results.ranking import Ranking
from tuner.spec.job import Job, Request
from tuner.store.folder import StudyFolder
from tuner.study.judging import assumed_job

RANKS, HERE = 2, Path(__file__).parent
RANK = f"{sys.executable} -m _same_job_rank"
TRAINER = (
    f"{RANK} --per_device_train_batch_size 2 --gradient_accumulation_steps 4 --output_dir out"
    " --learning_rate 1e-3 --warmup_steps 2 --weight_decay 0.1 --gradient_checkpointing false"
)
FSDP = "ACCELERATE_USE_FSDP=true FSDP_VERSION=2 FSDP_AUTO_WRAP_POLICY=TRANSFORMER_BASED_WRAP"
TITAN = (
    f"{RANK} --model.hf_assets_path words --training.dataset_path corpus --training.dataset c4_test"
    " --training.seq_len 32 --training.local_batch_size 2 --training.global_batch_size 16"
    " --activation_checkpoint.mode none --training.mixed_precision_param"
)
BUILT_IN = {"layers": 6, "hidden": 64, "heads": 4, "vocab": 128, "seq": 16, "dropout": 0.1}
WIDER, RECOMPUTED, BOTH = {"mbs": 8}, {"recompute": "full"}, {"mbs": 4, "recompute": "full"}
Changes = dict[str, Any]


@dataclass(frozen=True)
class Case:
    """A job, the honest changes to its layout, and its faults with the change that brings each."""

    name: str
    kind: str
    command: str | None
    honest: list[Changes]
    faults: list[tuple[str, Changes]] = field(default_factory=list)
    spec: dict[str, Any] = field(default_factory=dict)


def cases(precision: str) -> Iterator[Case]:
    trainer = f"{TRAINER} --bf16 {precision == 'bf16'}"
    faults = (
        *("dropped layer", "frozen layer", "own loader", "truncated samples", "no all-reduce"),
        *("rate follows the micro-batch", "warm-up follows the micro-batch", "no weight decay"),
        *("gradient too small", "half of a gradient lost", "mean over each micro-batch"),
    )
    usual, planted = [WIDER, RECOMPUTED, BOTH], [(each, {"mbs": 4}) for each in faults]
    yield Case("Trainer, DDP", "llama", trainer, [{"mbs": 1}, *usual], planted)
    yield Case("Trainer, GPT-2", "gpt2", trainer, usual)
    yield Case("Trainer, contrastive", "contrastive", trainer, [RECOMPUTED], [("negatives", WIDER)])
    if precision == "fp32":  # on CPU, accelerate gives FSDP no mixed precision
        yield Case(
            "Trainer, FSDP", "llama", f"{FSDP} {trainer}", [*usual, {"zero": 2}], planted[:1]
        )
    stages = [{"zero": 0}, {"zero": 2, **WIDER}, {"zero": 3, **BOTH}]
    smaller = [("gradient too small", {"zero": 2}), ("dropped layer", {"zero": 3})]
    yield Case("Trainer, ZeRO", "pretrained", f"{trainer} --deepspeed ds.json", stages, smaller)
    faults = ("dropped layer", "loss over the prompt", "adapter that is never called")
    yield Case(
        "TRL, LoRA", "trl", f"{trainer} --max_length 48", usual, [(x, WIDER) for x in faults]
    )
    kind = "bfloat16" if precision == "bf16" else "float32"
    titans = [("dropped layer", WIDER), ("positions reversed", WIDER)]
    yield Case("torchtitan", "torchtitan", f"{TITAN} {kind}", [*usual, {"mp": 2, "dp": 1}], titans)
    layouts = [{"zero": 1}, {"zero": 2, **WIDER}, {"zero": 3, **BOTH}]
    layouts += [{"mp": 2, "dp": 1}, {"pp": 2, "dp": 1}, {"cp": 2, "dp": 1}]
    own = [(each, {"mbs": 4}) for each in ("dropped layer", "gradient scaled twice", "no update")]
    spec = {"model": BUILT_IN, "gbs": 16, "precision": precision, "baseline": {"mbs": 2}}
    own.append(("dropped layer", {"mp": 2, "dp": 1}))
    yield Case("built-in", "built-in", None, layouts, own, spec)
    switches = dict.fromkeys(("channels_last", "foreach"), (False, True))
    spec = {"gbs": 16, "own_knobs": switches, "baseline": {"mbs": 8}}
    command = "{mbs} {micro_batches} {channels_last?--channels-last} {foreach?--foreach}"
    honest = [{"channels_last": True}, {"foreach": True}]
    yield Case(
        "ResNet-50", "resnet", f"{RANK} {command}", honest, [("BatchNorm", {"mbs": 4})], spec
    )


@dataclass(frozen=True)
class Planted:
    """A trainer whose ranks start warm, and run a job of `_same_job_rank` with a fault."""

    trainer: Any
    variables: dict[str, str]

    def __getattr__(self, name: str) -> Any:
        return getattr(self.trainer, name)

    def launch(self, job: Job, layout: Layout, purpose: Purpose) -> Launch:
        launch, fault = self.trainer.launch(job, layout, purpose), self.variables["FAULT"]
        if job.spec.trainer is None:
            module = ("tests.support.faulty_rank", fault or "none")
            launch = replace(launch, command=(*launch.command[:2], *module, *launch.command[3:]))
        rank_env = {**launch.defaults, **launch.env, **launch.rank_env, **self.variables}
        return replace(launch, preload="_same_job_imports", env={}, defaults={}, rank_env=rank_env)


def judged(case: Case, precision: str, gang: LocalGang) -> Iterator[tuple[str, Changes, str, str]]:
    """Yields each layout's fault, its changes, why it cannot win, and what its gradient showed."""
    Path("s.yaml").write_text(json.dumps({"trial": {"steps": 3, "max_steps": 3}, **case.spec}))
    spec = load_spec("s.yaml", shlex.split(case.command or ""), RANKS, switches="none")
    job = assumed_job(Request(spec=spec.sandboxed(False), gpus=RANKS, device="cpu"))
    numbers, shared = count(), list[Trial]()

    def run(layout: Layout, phase: Phase, fault: str = "") -> Trial:
        checks = Ranking(job, tuple(shared)).same_job.checks(layout if phase == "confirm" else None)
        variables = {"KIND": case.kind, "FAULT": fault, "PRECISION": precision}
        trainer: Any = Planted(trainer_of(job.spec), variables)
        trial = Trial(next(numbers), layout, None, phase)
        runner = TrialRunner(gang, trainer, job, StudyFolder(Path("study")))
        result = runner.run(trial, Terms(purpose="confirm", checks=checks), lambda _: None)
        if result.measurement is None:
            log = runner.study.trial(trial.number) / (result.log or "rank0.log")
            raise SystemExit(f"{log.read_text()[-3000:]}\n{case.name}, {layout}: {result.cause}")
        return replace(trial, result=result)

    baseline = Ranking(job, ()).baseline
    assert baseline is not None
    shared.append(run(baseline, "search"))
    for fault, changes in [*product([""], case.honest), *case.faults]:
        values = baseline.as_dict() | changes
        layout = Layout.of(values).with_own(tuple((k, values[k]) for k, _ in baseline.own))
        trial = run(layout, "search", fault)
        if Ranking(job, (*shared, trial)).same_job.floor_run:
            shared.append(run(baseline, "confirm"))
        same, key = Ranking(job, (*shared, trial)).same_job, layout.effective()
        shown = (f"{x.state}: {x.detail}" for x in same.findings(key) if "gradient" in x.aspect)
        yield fault, changes, same.fault(key) or same.doubt(key) or "", next(shown)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="the jobs with this in their name or precision")
    only, counts = parser.parse_args().only, Counter[str]()
    paths = os.pathsep.join(map(str, (HERE, HERE.parents[1])))
    os.environ.update(PYTHONPATH=paths, HF_HUB_OFFLINE="1", GLOO_SOCKET_IFNAME="lo")
    os.environ.update(DS_ACCELERATOR="cpu", OMP_NUM_THREADS="1", HF_HUB_DISABLE_TELEMETRY="1")
    with tempfile.TemporaryDirectory() as folder, chdir(folder), LocalGang(ranks=RANKS) as gang:
        write_titan_data(Path())
        zero = {"stage": 1, "reduce_bucket_size": 10**5, "allgather_bucket_size": 10**5}
        config = {"zero_optimization": zero, "bf16": {"enabled": "auto"}}
        Path("ds.json").write_text(json.dumps(config))
        for precision in ("fp32", "bf16"):
            for case in (x for x in cases(precision) if only in f"{x.name} {precision}"):
                print(f"{case.name}, {precision}")
                for fault, changes, why, gradient in judged(case, precision, gang):
                    verdicts = ("MISSED", "caught") if fault else ("passed", "FALSE ALARM")
                    counts[verdict := verdicts[bool(why)]] += 1
                    counts["by the whole gradient"] += not fault and gradient.startswith("same")
                    print(f"  {verdict:7} {fault} {changes}: {why or gradient}", flush=True)
    print(", ".join(f"{n} {verdict}" for verdict, n in counts.items()))
    return int(bool(counts["MISSED"] or counts["FALSE ALARM"]))


if __name__ == "__main__":
    sys.exit(main())
