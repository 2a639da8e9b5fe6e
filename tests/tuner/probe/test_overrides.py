"""The levers that a launch sets in code, each carried as an export carries it, on real ranks."""

import json
import sys

import pytest
import torch

from tests.support.commands import write
from tuner.adapters.overrides import carried
from tuner.command.launch import Launch

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("own_folder")]
END = """
weights = {name: each.flatten().tolist() for name, each in model.state_dict().items()}
print("RESULT", json.dumps([weights, seen]), flush=True)
os._exit(0)
"""


def trained(ranks, folder, script, count, overrides):
    """The last rank's weights by name, and what its script saw."""
    first = "".join(f"exec({text!r})\n" for text in carried(overrides).values())
    write({"t.py": f"{first}import json, os, sys, torch\ntorch.manual_seed(0)\n{script}{END}"})
    ended = ranks.run(count, Launch((sys.executable, "t.py"), directory=str(folder)))
    assert set(ended.statuses.values()) == {0}, ended.text
    return json.loads(ended.logs[count - 1].partition("RESULT")[2])


@pytest.fixture
def seen_in(ranks, own_folder):
    """What a script saw as it is, and with each of some overrides, which must keep its weights."""

    def run(script, *overrides, count=1, within=1e-5):
        runs = [trained(ranks, own_folder, script, count, each) for each in ({}, *overrides)]
        for weights, _ in runs[1:]:
            torch.testing.assert_close(weights, runs[0][0], rtol=0, atol=within)
        return [seen for _, seen in runs]

    return run


# The last step comes after two micro-batches of four, and every step is clipped.
ACCUMULATES = """
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
torch.distributed.init_process_group("gloo")
model, seen = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1)), []
model.register_comm_hook(None, lambda _, bucket: seen.append(n) or allreduce_hook(None, bucket))
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for n, x in enumerate(torch.randn(10, 2, 4)[:, torch.distributed.get_rank()], 1):
    model(x).square().mean().backward()
    if n in (4, 8, 10):
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        optimizer.zero_grad()
torch.distributed.barrier()
"""


def test_gradients_are_reduced_once_a_step_even_in_a_short_one(seen_in):
    own, once = seen_in(ACCUMULATES, {"ddp": {"micro_batches": 4}}, count=2)
    assert (own, once) == (list(range(1, 11)), [4, 8])


CONVOLVES = """
class Net(torch.nn.Sequential):
    def forward(self, x):
        return super().forward(x).square().mean()

def note(layer, _, out):
    seen.update(nhwc=not out.is_contiguous(), bf16=out.dtype == torch.bfloat16)

model, seen = Net(torch.nn.Conv2d(3, 4, 3)), {}
model[0].register_forward_hook(note)
optimizer = torch.optim.Adam(model.parameters(), 1e-3)
data = torch.utils.data.TensorDataset(torch.randn(12, 3, 6, 6))
for (x,) in (loader := torch.utils.data.DataLoader(data, 4, shuffle=True)):
    model(x).backward()
    optimizer.step()
    optimizer.zero_grad()
seen.update(fused=bool(optimizer.defaults["fused"]), workers=loader.num_workers)
"""


def test_levers_of_any_script_take_effect_and_keep_its_checkpoint(seen_in):
    exact = {"model": {"channels_last": True, "model": "Net"}, "optimizer": {"kind": "Adam"}}
    exact |= {"loader": {"dataset": "TensorDataset", "num_workers": 1}}
    own, pulled = seen_in(CONVOLVES, exact)
    assert own == {"nhwc": False, "bf16": False, "fused": False, "workers": 0}
    assert pulled == {"nhwc": True, "bf16": False, "fused": True, "workers": 1}


def test_bf16_keeps_the_weights_in_fp32(seen_in):
    own, lossy = seen_in(CONVOLVES, {"model": {"bf16": True, "model": "Net"}}, within=5e-3)
    assert (own["bf16"], lossy["bf16"]) == (False, True)


PADS = """
import transformers as T
config = T.LlamaConfig(vocab_size=32, hidden_size=16, intermediate_size=16, num_hidden_layers=1,
                       num_attention_heads=2)
model, seen = T.LlamaForCausalLM(config), []
model.model.embed_tokens.register_forward_hook(lambda _, x, __: seen.append(list(x[0].shape)))
rows = [torch.randint(1, 32, [length]) for length in (3, 11, 9, 2, 5, 5, 4, 7)]

def collate(rows):
    ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
    labels = ids.masked_fill(ids == 0, -100)
    return {"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": labels}

class InOrder(T.Trainer):
    def _get_train_sampler(self, *_):
        return range(len(rows))

args = T.TrainingArguments("out", per_device_train_batch_size=2, gradient_accumulation_steps=2,
    num_train_epochs=1, optim="sgd", learning_rate=0.5, use_cpu=True, save_strategy="no",
    remove_unused_columns=False, report_to="none", disable_tqdm=True)
InOrder(model, args, collate, rows).train()
"""


@pytest.mark.system
def test_sorted_and_padding_free_batches_train_the_same_weights(seen_in):
    pytest.importorskip("transformers", "5")
    levers = ({"batches": {name: True}} for name in ("sort_by_length", "padding_free"))
    own, in_order, flat = seen_in(PADS, *levers)
    assert own == [[2, 11], [2, 9], [2, 5], [2, 7]]
    assert in_order == [[2, 11], [2, 3], [2, 7], [2, 5]]
    assert flat == [[1, 14], [1, 11], [1, 10], [1, 11]]
