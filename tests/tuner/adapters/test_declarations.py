"""A knob that is declared once is found everywhere."""

import csv
import io
import json
import shlex
import subprocess
import sys
from dataclasses import fields
from pathlib import Path

import pytest
import yaml

from tests.support.jobs import gpu_job, make_spec, ran
from tests.support.ranks import ROOT
from tests.support.searches import run_search
from tuner.adapters.megatron.lm import MegatronLM
from tuner.adapters.registry import problem_of_job, trainer_of
from tuner.adapters.specs import cautions, load_spec
from tuner.cost.cases import setting_of_job
from tuner.cost.plan import Plan
from tuner.errors import InputError
from tuner.export.script import launch_script
from tuner.export.spec_file import to_yaml
from tuner.export.transfer import for_command, request_to_rerun
from tuner.importers.pasted import read_pasted
from tuner.knobs.layout import CORE, Layout
from tuner.results.formats import to_json, to_runs
from tuner.search.sampling.warm_start import layout_in
from tuner.space.dominance import Dominance
from tuner.space.enumeration import baseline_of, completed, enumerate_layouts
from tuner.space.naming import parse_layout
from tuner.spec.models import hub
from tuner.store.compatibility import as_begun
from tuner.store.folder import StudyFolder
from tuner.store.study import Study, read_trials
from tuner.tables.writing import to_csv

GPT = """python pretrain_gpt.py --num-layers 8 --hidden-size 2048 --num-attention-heads 16
    --seq-length 2048 --micro-batch-size 2 --global-batch-size 32 --bf16"""
FLAG = "--ddp-pad-buckets-for-high-nccl-busbw"


def example(heading):
    """Runs the code under a heading of the architecture page, and returns its names."""
    page, names = (ROOT / "docs/architecture.md").read_text(), {}
    exec(page.partition(f"## {heading}\n")[2].partition("```python")[2].partition("```")[0], names)
    return names


@pytest.fixture(autouse=True)
def users_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("spec.yaml").write_text("knobs: {mp: [1, 4], pp: 1, recompute: none}\n")


@pytest.fixture
def add_switch(monkeypatch):
    def add():
        binding = example("Adding a knob")["BINDING"]
        monkeypatch.setattr(MegatronLM, "bindings", (*MegatronLM.bindings, binding))
        return binding.knob

    return add


def job_of(command=GPT, source="spec.yaml"):
    return gpu_job(load_spec(source, shlex.split(command), 4, switches="none"), 4, per_node=4)


def space_of(job):
    return enumerate_layouts(problem_of_job(job))


def command_of(job, layout):
    return trainer_of(job.spec).launch(job, layout, "export").command


def faster_with(job, is_faster):
    """Trials that take the predicted time, or a quarter less."""
    plan = Plan.of(problem_of_job(job), setting_of_job(job))
    times = dict(zip(plan.layouts, plan.forecast.step_s, strict=True))
    return lambda trial: ran(times[trial.layout] * (0.75 if is_faster(trial.layout) else 1))


def test_the_layouts_fields_are_the_declared_knobs():
    assert [(f.name, f.default) for f in fields(Layout)[:-1]] == [(k.name, k.default) for k in CORE]


def test_a_switch_doubles_the_layouts_that_it_applies_to_and_has_a_name(add_switch):
    before, knob = space_of(job_of()), add_switch()
    problem = problem_of_job(job_of())
    space = enumerate_layouts(problem)
    assert [x for x in space if not x[knob]] == before
    switched = [x for x in space if x[knob]]
    assert len(switched) == sum(x.dp > 1 for x in before) > 0
    assert str(switched[0]).endswith(" pad_buckets=True")
    assert [completed(parse_layout(str(x), problem), problem) for x in switched] == switched
    compare = Dominance(8, problem.own_knobs).needs_at_least
    assert not compare(switched[0], before[0])
    assert not compare(before[0], switched[0])


def test_the_search_finds_a_switch_and_the_store_the_csv_and_the_export_keep_it(add_switch):
    knob, folder = add_switch(), StudyFolder(Path("study"))
    job = job_of()
    folder.path.mkdir()
    folder.write_job(job)
    ranking, _ = run_search(job, faster_with(job, lambda x: x[knob]), Study.open(folder))
    best = ranking.best
    assert best.layout[knob]
    assert sum(trial.phase == "search" for trial in ranking.trials) < len(space_of(job)) / 2
    assert (folder.read_job(), tuple(read_trials(folder))) == (job, ranking.trials)
    assert json.loads(to_json(ranking, folder))["best"]["layout"]["pad_buckets"] is True
    assert FLAG in launch_script(ranking, best)
    table = to_csv(to_runs(ranking))
    assert list(csv.DictReader(io.StringIO(table)))[best.number]["own"] == f"{knob.name}=True"
    imported = read_pasted(table, "runs.csv")[best.number].run
    assert layout_in(imported, job, (knob,)) == best.layout.effective()
    again = request_to_rerun(job, [best.layout], {}, ())
    assert space_of(gpu_job(again.spec, 4, per_node=4)) == [best.layout]
    with pytest.raises(InputError, match="It has no pad_buckets"):
        for_command(job, best.layout, shlex.split(f"{GPT} --deepspeed"))


def test_a_switch_is_read_from_the_command_and_turned_off_in_it(add_switch):
    knob, job = add_switch(), job_of(f"{GPT} {FLAG}")
    assert baseline_of(problem_of_job(job))[knob]
    assert all((FLAG in command_of(job, x)) == x[knob] for x in space_of(job))


def test_a_spec_pins_a_switch_and_names_a_mistake(add_switch):
    knob = add_switch()
    content = yaml.safe_load(to_yaml(job_of().spec, 4))
    assert content["knobs"][knob.name] == [False, True]
    Path("spec.yaml").write_text("knobs:\n  pad-buckets: no\n")
    assert not any(x[knob] for x in space_of(job_of()))
    for text, message in (
        ("pad_buckets: 7", "line 2: knobs.pad_buckets: must be a valid boolean"),
        ("pad_bukets: no", "line 2: .* Did you mean pad_buckets"),
    ):
        Path("spec.yaml").write_text(f"knobs:\n  {text}\n")
        with pytest.raises(InputError, match=message):
            job_of()


@pytest.mark.parametrize(
    "command", [f"{GPT} --deepspeed", "python t.py --per_device_train_batch_size 2"]
)
def test_no_other_trainer_has_the_switch(add_switch, command):
    before = space_of(job_of(command))
    add_switch()
    assert space_of(job_of(command)) == before
    Path("spec.yaml").write_text("knobs: {pad_buckets: true}\n")
    with pytest.raises(InputError, match="is not a known key"):
        job_of(command)


def test_a_study_from_before_the_switch_keeps_its_space_and_the_users_flag(add_switch):
    stored = job_of(f"{GPT} {FLAG}")
    before = {x: command_of(stored, x) for x in space_of(stored)}
    add_switch()
    for job in (stored, as_begun(job_of(f"{GPT} {FLAG}"), stored)):
        assert {x: command_of(job, x) for x in space_of(job)} == before
        assert "began before tune searched pad_buckets" in " ".join(cautions(job.spec, 4))


@pytest.mark.parametrize("fastest", ["Ring", "Tree", "NVLS"])
def test_the_guided_search_learns_a_knob_of_the_users_own(fastest):
    own = {"own_knobs": {"algo": ["Ring", "Tree", "NVLS"]}, "env": {"NCCL_ALGO": "{algo}"}}
    job = gpu_job(make_spec("gpt1.3b", gbs=64, **own), 4, per_node=4)
    ranking, ending = run_search(job, faster_with(job, lambda x: x.own == (("algo", fastest),)))
    assert ranking.best.layout.own == (("algo", fastest),)
    assert "unlikely to pay" in ending.reason


def test_a_users_own_knob_is_filled_in_beside_a_path():
    Path("spec.yaml").write_text("gbs: 4\nown_knobs: {codec: [zstd]}\n")
    job = job_of("python t.py -b {mbs} --cache={scratch}/{codec}")
    launch = trainer_of(job.spec).launch(job, space_of(job)[0], "search")
    assert launch.spelled(Path("trial"), "python")[-1] == "--cache=trial/scratch/zstd"


def test_the_manuals_trainer_is_searched_over_its_bindings_alone(monkeypatch):
    trainer = example("Adding a trainer")["Example"]()
    monkeypatch.setattr("tuner.adapters.registry.USERS_TRAINERS", (trainer,))
    job = job_of("python t.py --device-batch 2 --total-batch 16 --save x", None)
    assert [str(x) for x in space_of(job)] == [f"dp4 mp1 pp1 mbs{n} gbs16" for n in (1, 2, 4)]
    trial = trainer.launch(job, space_of(job)[-1], "search").command
    assert " ".join(trial[1:]) == "t.py --device-batch 4 --total-batch 16 --steps 202"


TOY = """import sys
batch = int(sys.argv[sys.argv.index("--device-batch") + 1])
print(f"took {1 + 1 / batch} s\\n" * 30)
"""
WITH_THE_EXAMPLE = f"""import sys
sys.path.insert(0, {str(ROOT)!r})
from tests.tuner.adapters.test_declarations import example
from tuner.adapters import registry
from tuner.cli.app import main
registry.USERS_TRAINERS += (example("Adding a trainer")["Example"](),)
main()
"""


@pytest.mark.slow
def test_the_manuals_trainer_is_tuned():
    Path("t.py").write_text(TOY)
    words = "run --gpus 1 --device cpu --json -- t.py --device-batch 1 --total-batch 2"
    said = subprocess.check_output([sys.executable, "-c", WITH_THE_EXAMPLE, *words.split()])
    assert json.loads(said)["final"]["speedup"]["value"] == pytest.approx(2 / 1.5)
    assert "--device-batch 2" in Path("runs/t-1gpu/launch.sh").read_text()


def test_the_manuals_model_family_is_read_from_its_config(monkeypatch):
    monkeypatch.setitem(hub._FAMILIES, "granite", example("Adding a model family")["GRANITE"])
    sizes = {"num_hidden_layers": 2, "hidden_size": 8, "num_attention_heads": 2, "vocab_size": 10}
    config = {"model_type": "granite", "intermediate_size": 16, "num_key_value_heads": 1, **sizes}
    Path("config.json").write_text(json.dumps(config))
    norms, attention, mlp = 2 * 8, 8 * (8 + 4 + 4 + 8), 3 * 8 * 16
    expected = 2 * (norms + attention + mlp) + 2 * 10 * 8 + 8
    assert load_spec("config.json", gbs=8).model.parameters == expected
