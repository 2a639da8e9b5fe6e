import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tuner.logs.errors.failures import Classifier

FORMATS = [
    "{{'loss': {}, 'grad_norm': 1.0, 'epoch': 0.1}}",
    "{{'loss': '{}', 'epoch': '0.1'}}",
    '{{"step": 4, "train/loss": {}}}',
    "iter 40: loss {}, time 100.00ms",
    "step:  4  loss:      {}  tps: 100",
    "Epoch 0:  4%| | 4/100 [00:04<01:36, 1.00it/s, v_num=0, train_loss_step={}]",
    "Training epoch 0, iteration 4/9 | lr: 0.1 | reduced_train_loss: {}",
    "iteration: 4 / 9 | lm_loss: {} | lr: 0.1",
    "Loss = tensor({}, device='cuda:0')",
    "loss_a: 0.5  loss_b: {0}  loss: {0}",
    "step 4 | grad norm: {} |",
    "step 4 | val_loss {}",
    "| 40       | 1280      | 39.05     | {}        |",
    "   4/100   5.2G   {0}   {0}   45   640",
]


def diverged_at(lines):
    classifier = Classifier()
    for line in lines:
        classifier.feed(0, line)
    found = classifier.root_cause
    assert found is None or found.pattern.outcome == "numeric"
    return found and found.line


def megatron(scale, rest, skipped=0, nans=0):
    return (
        f"iteration 4/ 9 | loss scale: {scale:.1f} |{rest} number of skipped iterations: {skipped}"
        f" | number of nan iterations: {nans} |"
    )


def trainer(loss, norm, rate=1e-5):
    return str({"loss": loss, "grad_norm": float(norm), "learning_rate": rate})


def overflow(scale):
    return f"OVERFLOW! Skipping step. Attempted loss scale: {scale}, reducing to {scale // 2 or 1}"


@pytest.mark.parametrize("line", FORMATS)
@settings(max_examples=10, derandomize=True, deadline=None)
@given(before=st.lists(st.sampled_from(["2.5", "nan"]), max_size=6))
def test_a_run_has_diverged_only_if_its_figures_stay_bad(line, before):
    def after(*values):
        return diverged_at(line.format(value) for value in (*before, *values))

    assert after("nan", "nan", "nan") == line.format("nan").strip()
    assert after("nan", "nan", "nan", "2.5") is None


@pytest.mark.parametrize(
    "lines",
    [
        ["step 4 loss: inf"],
        ["Loss is NaN, stopping"],
        [trainer(0.0, "nan")],
        [trainer(2.5, "nan")] * 3,
        [trainer(2.5, "nan", rate=0.0)] * 32,
        [megatron(1, " grad norm: nan |")] * 3,
        [megatron(1, "", skipped=1)] * 3,
        [megatron(4096, "", skipped=1, nans=1)] * 3,
        [overflow(1)] * 3,
    ],
)
def test_a_run_that_no_loss_scale_can_save_has_diverged(lines):
    assert diverged_at(lines) == lines[0]


@pytest.mark.parametrize(
    "lines",
    [
        [trainer(2.5, 1), trainer(2.5, "nan")],
        [trainer(2.5, "inf", rate=0.0)] * 10,
        [megatron(2**n, "", skipped=1) for n in range(32, 12, -1)],
        [megatron(1, "", skipped=1)] * 3 + [megatron(1, " lm loss: 2.5 |")],
        [line for n in range(16, 8, -1) for line in (overflow(2**n), trainer(2.5, "nan"))],
        ["lm loss: 2.5 | aux loss: nan"] * 3,
        ["step 4 loss: 2.5", "{'eval_loss': nan}"],
        ["0   8   2.5   NaN", "1   8   2.5   NaN", "2   8   2.5   NaN"],
    ],
)
def test_a_search_for_the_loss_scale_or_a_missing_figure_is_no_failure(lines):
    assert diverged_at(lines) is None
