import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tuner.logs.errors.keywords import KeywordIndex, keywords_of, shape_of
from tuner.logs.errors.patterns import ERROR_PATTERNS

ATOMS = ["a", "Bc", "7", " ", r"\.", r"\d", ".", "[a|)]", r"[^\]]", "(a|Bc)", r"(?:\(|a)"]
PIECES = st.tuples(st.sampled_from(ATOMS), st.sampled_from(["", "", "?", "+", "*?", "{0,2}"]))
BRANCHES = st.lists(PIECES.map("".join), min_size=1, max_size=4).map("".join)


def test_each_alternative_has_its_longest_plain_run_as_a_keyword():
    assert keywords_of(r"(CUDA|HIP) out of memory|tasks? \d+: Killed\.|x9y") == [
        " out of memory",
        ": Killed.",
        "x9y",
    ]


@settings(max_examples=100, derandomize=True, deadline=None)
@given(pattern=st.lists(BRANCHES, min_size=1, max_size=3).map("|".join), data=st.data())
def test_a_pattern_is_a_candidate_for_every_line_that_it_matches(pattern, data):
    line = data.draw(st.from_regex(re.compile(pattern, re.IGNORECASE | re.ASCII)))
    assert 1 in KeywordIndex(["another", pattern]).candidates(shape_of(line))


@pytest.mark.parametrize(
    "line",
    [
        "iteration 4/ 9 | elapsed time per iteration (ms): 1.0 | global batch size: 8 | lm loss: 2"
        " | number of skipped iterations: 0 | number of nan iterations: 0 |",
        "{'loss': 2.5, 'grad_norm': 1.0, 'learning_rate': 1e-05, 'num_tokens': 9.0, 'epoch': 0.1}",
        "[rank0]:[titan] - root - INFO - step: 4  loss: 2.5  memory: 9GiB(60%)  tps: 7  mfu: 1%",
        " 40%|████      | 4/10 [00:04<00:06,  1.00s/it]",
    ],
)
def test_no_pattern_is_tried_on_a_step_line(line):
    texts = [error.context or text for error in ERROR_PATTERNS for text in error.messages]
    assert KeywordIndex(texts).candidates(shape_of(line)) == []
