"""The built-in trainer's switches, from a spec to its flags."""

from dataclasses import asdict

import pytest

from tests.support.jobs import make_job, trainers_knobs
from trials import arguments
from tuner.adapters.builtin.trainer import BUILT_IN_SWITCHES, BuiltinTrainer
from tuner.adapters.registry import problem_of_job
from tuner.adapters.specs import load_spec
from tuner.errors import InputError
from tuner.knobs.switches import COMPILE, RECOMPUTE_BLOCK, SWITCHES
from tuner.space.enumeration import baseline_of, enumerate_layouts
from tuner.space.switching import Switches
from tuner.spec.schema import Spec


@pytest.fixture
def job_of(tmp_path):
    def load(text, preset="llama-tiny"):
        path = tmp_path / "spec.yaml"
        path.write_text(f"extends: {preset}\n{text}\n")
        stored = load_spec(str(path)).model_dump_json()
        return make_job(Spec.model_validate_json(stored), gpus=2)

    return load


def space(job):
    return enumerate_layouts(problem_of_job(job))


def test_they_are_in_order_and_not_searched_unless_named(job_of):
    assert tuple(knob for knob in SWITCHES if knob in BUILT_IN_SWITCHES) == BUILT_IN_SWITCHES
    assert not any(layout.own for layout in space(job_of("")))


def test_the_trainer_gets_each_layout_with_flags_only_for_what_is_on(job_of):
    job = job_of("knobs: {mbs: 1, compile: free, recompute_block: free}\nmodel: {layers: 4}")
    switches, layouts = Switches(problem_of_job(job)), space(job)
    layouts += [other for x in layouts for other in switches.neighbours(x)]
    layouts += [other for x in layouts for other in switches.neighbours(x)]
    assert {(x[COMPILE], x[RECOMPUTE_BLOCK]) for x in layouts} == {
        (is_on, count) for is_on in (False, True) for count in range(4)
    }
    for layout in set(layouts):
        words = BuiltinTrainer().launch(job, layout, "confirm").command[3:-4]
        parsed = arguments.parse(words, 2)
        assert asdict(parsed.layout) == trainers_knobs(layout)
        assert ("--recompute-block" in words) == (layout[RECOMPUTE_BLOCK] > 0)
        assert parsed.warmup_steps == (5 if layout[COMPILE] else 2)
        assert parsed.steps == parsed.warmup_steps + 2 * job.spec.trial.most_steps


def test_a_baseline_or_a_listed_layout_keeps_a_switch_that_is_not_searched(job_of):
    job = job_of("baseline: {compile: true}")
    assert [x for x in space(job) if x.own] == [baseline_of(problem_of_job(job))]
    (listed,) = space(job_of("layouts: [{recompute: full, recompute_block: 1}]"))
    assert listed[RECOMPUTE_BLOCK] == 1


@pytest.mark.parametrize(
    ("preset", "text", "rule"),
    [
        ("gpt-tiny", "model: {dropout: 0.1}\nknobs: {compile: true}", "compile-needs-no-dropout"),
        ("moe-tiny", "knobs: {compile: true}", "compile-needs-no-experts"),
        ("gpt-tiny", "baseline: {recompute: full, recompute_block: 99}", "block-below-chunk"),
        (
            "gpt-tiny",
            "baseline: {recompute: full, recompute_layers: 2, recompute_block: 1}",
            "block-needs-single-layers",
        ),
    ],
)
def test_a_rule_says_why_a_switch_cannot_run(job_of, preset, text, rule):
    with pytest.raises(InputError, match=rule):
        space(job_of(text, preset))
