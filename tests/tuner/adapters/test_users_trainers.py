"""A trainer of the user's own: its launcher, its mistakes, and each one's particular rules."""

import json
import shlex
import sys
from pathlib import PurePath

import pytest

from tests.support.jobs import gpu_job, make_job
from tests.support.trainer_commands import COMMANDS, GPT
from tuner.adapters.megatron import reading
from tuner.adapters.registry import problem_of, problem_of_job, trainer_of
from tuner.adapters.specs import load_spec
from tuner.command.flags import Flags
from tuner.errors import InputError
from tuner.knobs.layout import Layout
from tuner.space.enumeration import baseline_of, broken_rules, enumerate_layouts

pytestmark = pytest.mark.usefixtures("trainers_files")


def job_of(command, source=None, gbs=None):
    return make_job(load_spec(source, shlex.split(command), 32, gbs), 32, 8, device="cuda")


def space_of(job):
    return enumerate_layouts(problem_of_job(job))


def launched(job, layout, purpose="export"):
    launch = trainer_of(job.spec).launch(job, layout, purpose)
    return shlex.join(launch.spelled(PurePath("out"), "python")), launch


@pytest.mark.parametrize(
    "launcher",
    [
        "torchrun --nnodes 4 --nproc_per_node=8 --rdzv-endpoint head:1 --standalone",
        "python -u -m torch.distributed.launch --nproc-per-node 8",
        "deepspeed --hostfile hosts --num_gpus 8 --no_local_rank",
        "srun -N 4 -l --gres gpu:8 --kill-on-bad-exit=1 python",
        "srun --ntasks-per-node=1 env RANK=3 torchrun --nnodes 4",
    ],
)
def test_a_launcher_is_replaced(launcher):
    with_it, without = (job_of(f"{start} {GPT}").spec for start in (launcher, "python"))
    apart = {"trainer": {"launcher": True, "sizes": {"ranks"}}}
    assert with_it.model_dump(exclude=apart) == without.model_dump(exclude=apart)


def test_a_bare_script_gets_tunes_own_python():
    assert job_of(GPT).spec.trainer.command[:2] == (sys.executable, "pretrain_gpt.py")


def test_a_prefix_is_kept_and_accelerates_settings_are_carried_over():
    launcher = "accelerate launch --num_processes 16 --use_deepspeed --mixed_precision bf16"
    job = job_of(f"apptainer exec --nv a.sif {launcher} t.py --per_device_train_batch_size 4")
    command, launch = launched(job, baseline_of(problem_of_job(job)) or space_of(job)[0])
    assert command.startswith("apptainer exec --nv a.sif python t.py ")
    assert (job.spec.gbs, job.precision, job.spec.trainer.present.zero) == ((64,), "bf16", 2)
    assert "--bf16 true" in command
    assert json.loads(launch.files["ds_config.json"])["gradient_accumulation_steps"] == 2


def test_megatron_is_offered_only_what_it_honours():
    current, old, engine = (
        space_of(job_of(f"python {COMMANDS[name]}")) for name in list(COMMANDS)[:3]
    )
    assert all(40 % (x.pp * x.interleave) == 0 for x in old + engine)
    assert {x.pp for x in current if 40 % (x.pp * x.interleave)} == {16, 32}
    assert [any(x.scatter_gather for x in space) for space in (current, old)] == [False, True]
    assert [min(x.pp for x in space if x.interleave > 1) for space in (current, old)] == [2, 4]
    assert {x.interleave for x in engine} == {1}
    assert {x.pp for x in engine if x.zero >= 2} == {1}


def test_a_preset_is_written_into_a_bare_megatron_command():
    job = job_of("python pretrain_gpt.py --lr 3e-4", "gpt13b")
    _, launch = launched(job, Layout(mp=4, pp=8, gbs=1024))
    flags = Flags(launch.command)
    assert (flags.count("num-layers"), flags.value("lr"), flags.has("mock-data")) == (
        40,
        "3e-4",
        True,
    )
    assert launch.env["CUDA_DEVICE_MAX_CONNECTIONS"] == "1"


def test_a_template_searches_its_placeholders_and_leaves_other_braces():
    job = job_of("python t.py -b {mbs} '{recompute?--ckpt all}' '{\"a\": 1}' ${HOME}", gbs=64)
    assert {(x.mbs, x.recompute) for x in space_of(job)} == {
        (m, r) for m in (1, 2) for r in ("none", "full")
    }
    assert len(space_of(job)) == 4
    command, _ = launched(job, Layout(dp=32, gbs=64, mbs=2, recompute="full"))
    assert command.endswith("t.py -b 2 --ckpt all '{\"a\": 1}' '${HOME}'")


@pytest.mark.parametrize(
    ("command", "source", "message"),
    [
        (f"python {GPT} --num-layers-per-virtual-pipeline-stage 3", None, "drop layers"),
        (f"python {GPT} --micro-batch-size two", None, "must be a whole number"),
        (f"python {GPT} --deepspeed --deepspeed_config titan.toml", None, "line 1: is not JSON"),
        (f"python {GPT}", "gpt10b", "model.layers is 48 in the spec and 40"),
        (f"python {GPT} --hf-token abc", None, "holds a secret"),
        ("python pretrain_gpt.py --global-batch-size 8", None, "name a preset"),
        (f"python {GPT}", "gpt13b", "global batch is 256, and gpt13b's is 1024"),
        ("python t.py {mbs}", None, "Add --gbs"),
        ("python t.py {mbz}", "gpt13b", "Did you mean mbs?"),
        ("pithon t.py {mbs}", None, "cannot run pithon"),
    ],
)
def test_a_mistake_is_named_before_anything_runs(command, source, message):
    with pytest.raises(InputError, match=message):
        space_of(job_of(command, source))


@pytest.mark.parametrize(
    "launcher", ["deepspeed --include a:0,1@b:2,3", "CUDA_VISIBLE_DEVICES=0,1,2,3 deepspeed"]
)
def test_a_list_of_devices_gives_the_present_batch(launcher):
    assert job_of(f"{launcher} t.py --per_device_train_batch_size 8").spec.gbs == (32,)


@pytest.mark.parametrize(
    ("preset", "gpus", "seq"), [("mixtral-8x7b", 64, None), ("llama3-70b", 256, 32768)]
)
def test_megatron_takes_every_layout_of_todays_presets(preset, gpus, seq):
    planned = enumerate_layouts(problem_of(load_spec(preset, seq=seq), gpus, 8))
    spec = load_spec(preset, ["python", "pretrain_gpt.py"], gpus, seq=seq)
    assert not [x for x in planned if broken_rules(x, problem_of(spec, gpus, 8))]
    layout = next(x for x in planned if x.cp == 2 and (x.ep > 1 or spec.model.experts == 1))
    trial, export = (
        Flags(trainer_of(spec).launch(gpu_job(spec, gpus), layout, purpose).command)
        for purpose in ("confirm", "export")
    )
    assert reading.model_of(export).items() >= {"arch": "llama", "kv_heads": 8}.items()
    assert (export.count("context-parallel-size"), export.count("expert-model-*") or 1) == (
        2,
        layout.ep,
    )
    assert [each.has("moe-router-force-*") for each in (trial, export)] == [layout.ep > 1, False]
