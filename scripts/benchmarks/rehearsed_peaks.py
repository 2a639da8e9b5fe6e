"""Rehearsed peaks beside those of real runs on four CPU ranks, over layouts drawn at random.

A real run takes whole steps, and its peak is the fullest rank's. Targets, at worst: 2% for the
built-in trainer and 5% for Hugging Face's Trainer.
"""

import argparse
import json
import os
import random
import statistics
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import cycle, islice
from pathlib import Path

from _trials import cpu_job
from memory import FAMILIES, RANKS, draw

from tuner.adapters.registry import problem_of, trainer_of
from tuner.adapters.specs import load_spec
from tuner.dispatch.gang import LocalGang
from tuner.dispatch.trial.recorder import Recorder
from tuner.knobs.layout import Layout
from tuner.logs.readings import Peak
from tuner.rehearsal.running import rehearse
from tuner.space.enumeration import enumerate_layouts
from tuner.spec.schema import Spec

TARGETS = {"built-in": 0.02, "trainer": 0.05}
ENV = {"DS_ACCELERATOR": "cpu", "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
FSDP = (
    "FSDP_CPU_RAM_EFFICIENT_LOADING=false",
    "ACCELERATE_USE_FSDP=true",
    "FSDP_VERSION=2",
    "FSDP_AUTO_WRAP_POLICY=TRANSFORMER_BASED_WRAP",
)
Case = tuple[Spec, Layout, str]


def built_in_cases(rng: random.Random, folder: Path) -> Iterator[Case]:
    for family in cycle(FAMILIES):
        spec, layout = draw(rng, family)
        yield spec, layout, f"{family} {spec.precision}"


def trainer_cases(rng: random.Random, folder: Path) -> Iterator[Case]:
    for engine in cycle(("ddp", "zero1", "zero2", "zero3", "fsdp")):
        family, hidden = rng.choice(["llama", "gpt2"]), rng.choice([64, 128, 256])
        config = {"model_type": family, "hidden_size": hidden, "intermediate_size": 3 * hidden}
        config |= {"num_hidden_layers": rng.choice([2, 4]), "num_attention_heads": 4}
        config |= {"vocab_size": rng.choice([256, 2048]), "bos_token_id": 0, "eos_token_id": 0}
        if family == "gpt2":
            config |= {"n_embd": hidden, "n_layer": config["num_hidden_layers"], "n_head": 4}
        (folder / "config.json").write_text(json.dumps(config))
        words = [*FSDP] * (engine == "fsdp") + [sys.executable, "-m", "_causal_trainer"]
        words += ["--config_name", str(folder), "--block_size", str(rng.choice([32, 128]))]
        words += ["--per_device_train_batch_size", "1", "--gradient_accumulation_steps", "4"]
        words += ["--output_dir", str(folder / "out"), "--save_strategy", "no", "--max_steps", "3"]
        words += ["--report_to", "none", *["--bf16"] * (rng.random() < 0.3)]
        if engine.startswith("zero"):
            buckets = dict.fromkeys(("reduce_bucket_size", "allgather_bucket_size"), 10**5)
            settings = {"zero_optimization": {"stage": int(engine[-1]), **buckets}}
            (folder / "ds.json").write_text(json.dumps(settings | {"bf16": {"enabled": "auto"}}))
            words += ["--deepspeed", str(folder / "ds.json")]
        spec = load_spec(None, words, RANKS, None, None, None, "none")
        layouts = enumerate_layouts(problem_of(spec, RANKS, RANKS))
        layouts = [x for x in layouts if not engine.startswith("zero") or x.zero == int(engine[-1])]
        yield spec, rng.choice(layouts), f"{family} {spec.precision} {engine}"


def real_peak_mib(spec: Spec, layout: Layout, gang: LocalGang) -> float:
    job, run = cpu_job(spec, RANKS, shorten=False), Recorder(gang, spec.trial)
    launch = trainer_of(spec).launch(job, layout, "export" if spec.trainer else "search")
    # The launch's variables go to each rank, so that one rank server serves all layouts.
    rank_env = {**launch.defaults, **launch.env, **launch.rank_env}
    if spec.trainer:
        launch = replace(launch, preload="_counted_ranks", env={}, defaults={}, rank_env=rank_env)
    if failure := run.run(launch):
        raise SystemExit(f"{layout}: {failure.cause}")
    if spec.trainer is None:
        return max(each.alloc_mib or 0 for each in run.found(Peak))
    peaks = [
        max(each["alloc_mib"] for each in run.reports[rank] if each["event"] == "peak")
        for rank in range(RANKS)
    ]
    if min(peaks) < 0.995 * max(peaks):
        print("the real ranks differ:", *(f"{peak:.2f}" for peak in peaks))
    return max(peaks)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trainer", choices=TARGETS)
    parser.add_argument("--layouts", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--skip", type=int, default=0, help="the first few, to go on with a run")
    args = parser.parse_args()
    paths = filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")])
    os.environ.update(ENV, PYTHONPATH=os.pathsep.join(paths), HF_HUB_OFFLINE="1")
    cases, errors = built_in_cases if args.trainer == "built-in" else trainer_cases, []
    with (
        tempfile.TemporaryDirectory() as scratch,
        LocalGang(ranks=RANKS) as ranks,
        LocalGang(ranks=RANKS) as devices,
        ThreadPoolExecutor(1) as beside,
    ):
        drawn = cases(random.Random(args.seed), Path(scratch))
        for spec, layout, about in islice(drawn, args.skip, args.layouts):
            real = beside.submit(real_peak_mib, spec, layout, ranks)
            (found,) = rehearse(cpu_job(spec, RANKS, shorten=True), [layout], devices)
            if found.mem_alloc_mib is None:
                raise SystemExit(f"{layout}; {about}: {found}")
            peak_mib = real.result()
            errors.append(abs(error := found.mem_alloc_mib / peak_mib - 1))
            print(f"{error:+7.2%} of {peak_mib:6.2f} MiB  {layout}; {about}", flush=True)
    target = TARGETS[args.trainer]
    print(f"median {statistics.median(errors):.2%}, worst {max(errors):.2%}; target {target:.0%}")
    return int(max(errors) > target)


if __name__ == "__main__":
    sys.exit(main())
