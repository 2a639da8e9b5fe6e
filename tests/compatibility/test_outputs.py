"""Outputs that programs read, against their records in `expected`.

After a change that is meant, `scripts/test tests/compatibility --record` writes them again.
"""

import json
import os
import re
import shlex
import sys
from pathlib import Path

import pytest
import yaml
from typer.testing import CliRunner

from tests.support.readable import readable
from tuner.cli.app import app
from tuner.command.shell import speed_variables

EXPECTED = Path(__file__).parent / "expected"
SWEEPS = Path(__file__).parents[3] / "shared/sweeps"

GPT = """pretrain_gpt.py --num-layers 12 --hidden-size 1024 --num-attention-heads 8
    --seq-length 2048 --tensor-model-parallel-size 2 --pipeline-model-parallel-size 2
    --micro-batch-size 2 --global-batch-size 16 --save out --wandb-project mine"""
TITAN = "-m torchtitan.train --parallelism.tensor-parallel-degree=2"
TRAINER = "clm.py --per_device_train_batch_size 4 --output_dir out --bf16"
COMMANDS = {
    "megatron": f"""{GPT} --bf16 --use-distributed-optimizer --overlap-param-gather
        --sequence-parallel --tp-comm-overlap --num-layers-per-virtual-pipeline-stage 3
        --defer-embedding-wgrad-compute --recompute-granularity selective""",
    "megatron-moe": f"""{GPT} --bf16 --seq-length 8192 --swiglu --num-experts 4
        --expert-model-parallel-size 2 --sequence-parallel --overlap-moe-expert-parallel-comm
        --num-layers 2 --global-batch-size 4 --disable-bias-linear
        --recompute-granularity full --recompute-method block --recompute-num-layers 1""",
    "megatron-fsdp": f"{GPT} --bf16 --use-megatron-fsdp --context-parallel-size 2",
    "megatron-old": f"old/{GPT} --fp16 --checkpoint-activations --checkpoint-num-layers 2",
    "megatron-deepspeed": f"""{GPT} --fp16 --deepspeed --deepspeed_config ds.json
        --checkpoint-activations --deepspeed-activation-checkpointing --partition-activations""",
    "megatron-deepspeed-no-json": f"{GPT} --bf16 --deepspeed --num-experts 2 --use-flash-attn",
    "hf-deepspeed": f"{TRAINER} --deepspeed ds.json --gradient_checkpointing",
    "hf-fsdp": f"{TRAINER} --fsdp full_shard --gradient_accumulation_steps 2",
    "torchtitan-toml": f"{TITAN} --job.config_file titan.toml",
    "torchtitan-experts": f"""{TITAN} --job.config_file titan.toml
        --parallelism.expert_parallel_degree 2 --parallelism.pipeline_parallel_degree 2
        --parallelism.data_parallel_replicate_degree 2 --activation_checkpoint.mode full""",
    "torchtitan-functions": f"{TITAN} --module llama3 --config llama3_8b",
}
# Whole spaces have up to thousands of layouts. Each of these keeps a part, and varies other knobs.
NARROWED = {
    "gpt1.3b": "extends: gpt1.3b\nknobs: {mbs: 4, interleave: [1, 2], zero: [0, 1]}",
    "vit-base": "extends: vit-base\nknobs: {mp: [1, 2], pp: 1, recompute: [none, selective]}",
    "moe": "extends: mixtral-8x7b\nknobs: {mbs: 1, mp: 2, pp: [1, 4], interleave: 1, zero: 1}",
    "builtin": "extends: builtin.yaml\ngbs: 8\nknobs: {mbs: 2, zero: 1, recompute_layers: 1}",
    "command": "knobs: {mbs: 2, mp: [1, 2], pp: [1, 2]}",
}
FILES = {
    **{f"narrow-{name}.yaml": spec for name, spec in NARROWED.items()},
    "titan.toml": '[model]\nflavor = "8B"\n[training]\nlocal_batch_size = 2',
    "old/megatron/arguments.py": "'--checkpoint-activations'",
    "old/megatron/p2p_communication.py": "if args.scatter_gather_tensors_in_pipeline:",
    "pasted.md": "| case | tp | AC+DAC | sp | time (ms) |\n|-|-|-|-|-|\n"
    "| dp2_mbs4_gbs8 scatter-gather | 2 | yes | no | 90 |\n| pp2 zero1 | 1 | no | no | OOM |\n",
}
PLANNED = ("megatron", "megatron-moe", "megatron-old", "megatron-deepspeed", "torchtitan-toml")
SPECS = {name: "narrow-command.yaml" for name in COMMANDS if name.startswith("megatron")}
STUDIES = ("builtin", "megatron", "template")
LAUNCHERS = ("torchrun", "deepspeed", "slurm", "pbs", "sge", "flags", "json")
H100 = "--hardware h100-80g --json"
RECORDS = {
    **{
        f"dry-run-{k}": f"run {SPECS.get(k, '')} --gpus 8 --dry-run --json -- python {v}"
        for k, v in COMMANDS.items()
    },
    **{f"init-{k}": f"init --gpus 8 -- python {v}" for k, v in COMMANDS.items()},
    **{
        f"plan-{k}": f"plan narrow-command.yaml --gpus 8 {H100} -- python {COMMANDS[k]}"
        for k in PLANNED
    },
    "dry-run-builtin-spec": "run narrow-builtin.yaml --gpus 4 --dry-run --json",
    "dry-run-template-spec": "run template.yaml --gpus 8 --dry-run",
    "dry-run-preset": "run gpt1.3b --gpus 4 --dry-run -- python pretrain_gpt.py",
    **{f"init-{name}-spec": f"init {name}.yaml --gpus 4" for name in STUDIES},
    **{f"status-{name}": f"status {name} --json" for name in STUDIES},
    **{f"csv-{name}": f"status {name} --csv" for name in STUDIES},
    **{f"markdown-{name}": f"status {name} --markdown" for name in STUDIES},
    **{f"export-{name}": f"export megatron --launcher {name}" for name in LAUNCHERS},
    **{f"export-{name}": f"export {name}" for name in ("builtin", "template")},
    **{
        f"plan-{name}": f"plan narrow-{name}.yaml --gpus 8 {H100}"
        for name in ("gpt1.3b", "vit-base")
    },
    "plan-moe": f"plan narrow-moe.yaml --gpus 64 {H100}",
    "plan-cpu": "plan narrow-builtin.yaml --gpus 4 --hardware cpu --json",
    "plan-scaling": f"plan gpt13b --gpus 8-32 {H100}",
    "plan-layout": f"plan gpt13b --gpus 32 {H100} --layout 'tp4 pp2 recompute=full/2 partitioned'",
    "import-csv": "import pasted.md builtin megatron --csv",
    "import-json": "import pasted.md megatron --json",
    "compare": "compare megatron megatron.csv --json",
    "predict": f"predict megatron.csv {H100}",
    **{f"replay-{s}": f"replay megatron.csv --sampler {s} --json" for s in ("guided", "grid")},
}


def tune(line):
    done = CliRunner().invoke(app, shlex.split(line), catch_exceptions=False)
    assert done.exit_code == 0, done.output
    return done.stdout


def comparable(line, text):
    """Without this machine's paths, and without the digits that differ between builds of numpy."""
    text = text.replace(str(Path.cwd()), ".").replace(str(Path(sys.executable).parent), "bin")
    text = re.sub(r"-?\d+\.\d{7,}(e-?\d+)?", lambda number: f"{float(number[0]):.6g}", text)
    if line.startswith("init"):
        return yaml.safe_dump(yaml.safe_load(text))
    if "--json" not in line or line.startswith(("predict", "replay")):  # whose lines are short
        return text
    rows = [json.loads(row) for row in text.splitlines()]
    return readable(rows if len(rows) > 1 else rows[0])


@pytest.fixture
def check(request, monkeypatch):
    for name, content in FILES.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(content)
    for name in speed_variables(os.environ):
        monkeypatch.delenv(name)
    monkeypatch.setattr(sys, "executable", str(Path(sys.executable).with_name("python")))

    def check(name, line):
        found, record = comparable(line, tune(line)), EXPECTED / f"{name}.txt"
        if request.config.getoption("--record"):
            record.write_text(found)
        assert found == record.read_text()

    return check


@pytest.mark.parametrize("name", RECORDS)
def test_an_output_is_as_recorded(name, check):
    if "megatron.csv" in RECORDS[name]:
        Path("megatron.csv").write_text(tune("status megatron --csv"))
    check(name, RECORDS[name])


@pytest.mark.skipif(not SWEEPS.is_dir(), reason="needs ../shared/sweeps")
@pytest.mark.parametrize("table", ["abci", "bigscience", "megatron_papers", "simumax_b200"])
@pytest.mark.parametrize("command", ["predict", "replay"])
def test_published_runs_are_predicted_and_searched_as_recorded(command, table, check):
    check(f"{command}-{table}", f"{command} {SWEEPS / table}.csv --json")
