"""What every adapter must do: each known trainer, any script, a template and the built-in one."""

import json
import shlex
from dataclasses import replace
from pathlib import Path, PurePath

import pytest

from tests.support.commands import write
from tests.support.jobs import make_job
from tests.support.ranks import ROOT
from tests.support.trainer_commands import COMMANDS
from tuner.adapters.registry import ANY_SCRIPT, USERS_TRAINERS, problem_of_job, trainer_of
from tuner.adapters.specs import load_spec
from tuner.export.spec_file import to_yaml
from tuner.space.enumeration import baseline_of, enumerate_layouts
from tuner.space.rules import COMMON_RULES
from tuner.space.switching import Switches
from tuner.spec.schema import BUILT_IN

pytestmark = pytest.mark.usefixtures("trainers_files")
SHAPE = {"num_hidden_layers": 4, "hidden_size": 64, "num_attention_heads": 4, "vocab_size": 99}
MODEL = {"model_type": "llama", "intermediate_size": 128, "max_position_embeddings": 64, **SHAPE}
RECIPE = {
    "model": {"num_layers": 4, "hidden_size": 64, "num_attention_heads": 4, "seq_length": 64},
    "train": {"micro_batch_size": 1, "global_batch_size": 64},
    "checkpoint": {"save": "MINE"},
}
WATCHED = {"ranks": 32, "shape": [2, 64], "calls": 4, "passes": 4, "parsed": {}, "globals": {}}
WATCHED |= dict.fromkeys(("recompute", "compile", "scales_loss"), False)
FILES = {
    "llama/config.json": json.dumps(MODEL),
    "template.yaml": "gbs: 64\nbaseline: {mbs: 1}",
    f"{BUILT_IN}.yaml": """extends: llama-tiny
gbs: 64
knobs: {mbs: [1, 2], compile: free}
baseline: {mbs: 1}
training: {checkpoints: /MINE}
""",
}
# Their exports are not commands from which the layout could be read again.
ONE_WAY = {
    "megatron-bridge": "run_recipe.py --recipe llama checkpoint.save=MINE",
    "megatron-swift": "swift/cli/_megatron/sft.py --model llama --output_dir MINE "
    "--global_batch_size 64",
    "template": "t.py --do_train --output_dir MINE -b {mbs} {recompute?--checkpoint}",
    "script": "t.py --batch-size 2 --accumulate 4",
    BUILT_IN: "",
}
EVERY = COMMANDS | ONE_WAY


def answered(trainer, line):
    is_bridge = trainer.kind == "megatron-bridge"
    return replace(line, answer={"recipe": RECIPE, "precision": "bf16"}) if is_bridge else line


def job_of(command, source=None):
    words = shlex.split(command)
    spec = load_spec(source, words, 32, asking=answered)
    if spec.trainer_kind == "script":
        spec = load_spec(source, words, 32, watched=WATCHED)
    return make_job(spec, 32, 8, device="cuda")


def job_for(name, variables=""):
    write(FILES)
    source = f"{name}.yaml" if f"{name}.yaml" in FILES else None
    return job_of(EVERY[name] and f"{variables} python {EVERY[name]}", source)


def space_of(job):
    return enumerate_layouts(problem_of_job(job))


def some_layouts(job):
    space = space_of(job)
    return space[:: len(space) // 25 or 1]


def launched(job, layout, purpose="export"):
    launch = trainer_of(job.spec).launch(job, layout, purpose)
    return shlex.join(launch.spelled(PurePath("out"), "python")), launch


def kind_of(name):
    return {"old fork": "megatron-lm"}.get(name, name.split()[0])


def test_every_adapter_is_under_contract():
    assert {*map(kind_of, EVERY)} == {
        BUILT_IN,
        *(trainer.kind for trainer in (*USERS_TRAINERS, ANY_SCRIPT)),
    }


def test_only_its_adapter_and_the_cost_models_name_a_trainers_own_switch():
    sources = (path for path in (ROOT / "tuner").rglob("*.py"))
    found = [path.relative_to(ROOT) for path in sources if "liger" in path.read_text().lower()]
    allowed = ("tuner/adapters/huggingface/", "tuner/cost/")
    assert found
    assert [path for path in found if not str(path).startswith(allowed)] == []


@pytest.mark.parametrize("name", COMMANDS)
def test_each_layouts_command_reads_back_as_that_layout(name):
    job = job_for(name)
    Path("out").mkdir()
    for layout in some_layouts(job):
        command, launch = launched(job, layout)
        write({f"out/{file}": content for file, content in launch.files.items()})
        again = job_of(command)
        assert baseline_of(problem_of_job(again)).effective() == layout.effective(), command
        assert again.spec.model == job.spec.model


@pytest.mark.parametrize("name", EVERY)
class TestEveryAdapter:
    def test_it_is_recognised(self, name):
        spec = job_for(name).spec
        assert spec.trainer_kind == trainer_of(spec).kind == kind_of(name)

    def test_layouts_that_differ_are_launched_differently(self, name):
        job = job_for(name)
        layouts, switches = some_layouts(job), Switches(problem_of_job(job))
        layouts += [other for layout in layouts[::5] for other in switches.neighbours(layout)]
        distinct = {layout.effective(): layout for layout in layouts}.values()
        assert len({repr(launched(job, layout)) for layout in distinct}) == len(distinct) > 1

    def test_a_trial_touches_nothing_of_the_users_and_the_export_keeps_it_all(self, name):
        job = job_for(name)
        layout = baseline_of(problem_of_job(job))
        (trial, in_trial), (export, exported) = (
            launched(job, layout, p) for p in ("search", "export")
        )
        assert "MINE" not in trial + str(in_trial.files)
        assert ".enable_wandb" not in trial
        assert export.count("MINE") == (EVERY[name] or FILES[f"{name}.yaml"]).count("MINE")
        assert not {"WANDB_MODE", "--exit-interval", "--max_steps", "--training.steps"} & {
            *exported.env,
            *exported.command,
        }

    def test_the_users_code_is_held_and_probed_but_for_the_export(self, name):
        job = job_for(name)
        layout, is_users = baseline_of(problem_of_job(job)), name != BUILT_IN
        trials = [launched(job, layout, purpose)[1] for purpose in ("search", "confirm")]
        for launch in (trainer_of(job.spec).survey(job), *trials):
            assert (launch.hold is not None, launch.probe is not None) == (is_users, is_users)
        export = launched(job, layout)[1]
        assert (export.hold, export.probe, export.micro_batches) == (None, None, ())

    def test_init_writes_a_spec_that_gives_the_same_launches(self, name):
        job = job_for(name, "A=1")
        write({"spec.yaml": to_yaml(job.spec, 32)})
        again = job_of("", "spec.yaml")
        assert space_of(again) == space_of(job)
        assert again.spec.model_dump(exclude={"knobs"}) == job.spec.model_dump(exclude={"knobs"})

    def test_each_rule_can_be_explained(self, name):
        problem = problem_of_job(job_for(name))
        own = [rule for rule in problem.rules if rule not in COMMON_RULES]
        assert own
        for rule in own:
            assert rule.explain(baseline_of(problem), problem).startswith(f"{rule.name}: ")

    def test_a_reader_is_new_and_takes_no_other_line_for_a_step(self, name):
        spec = job_for(name).spec
        first, second = (trainer_of(spec).reader(spec) for _ in range(2))
        assert first is not second
        assert list(first.read("Loading 3 shards")) == []
