import functools
import json
import math
import pickle
from types import SimpleNamespace

import pytest
import torch

from tests.support.ranks import flags
from trials import arguments
from trials.data.batches import Batches
from trials.models.experts import Mixture
from trials.models.transformer import Transformer
from trials.models.weights import Split, initialise

# Five layers are uneven over 2 or 4 stages. 100 words leave padding, and at mp 4 a rank with only
# padding. A large eps keeps Adam from hiding a wrongly scaled gradient.
RUN = {"layers": 5, "hidden": 16, "heads": 4, "vocab": 100, "seq": 8, "gbs": 8, "mbs": 1}
RUN |= {"device": "cpu", "steps": 4, "lr": 0.05, "adam_eps": 0.01, "timeout_s": 60}
CLIP = 0.5


@pytest.fixture(scope="session")
def observe(ranks, tmp_path_factory):
    """Train on real ranks. Returns what each rank saw."""

    @functools.cache
    def run(fault="none", **settings):
        folder = tmp_path_factory.mktemp("ranks")
        config = folder / "deepspeed.json"
        config.write_text(
            json.dumps({"gradient_clipping": CLIP, "fp16": {"initial_scale_power": 10}})
        )
        count = math.prod(settings.get(knob, 1) for knob in ("dp", "mp", "pp", "cp"))
        words = flags(**RUN | settings, deepspeed_config=config)
        ranks.run_trainer(count, "tests.support.observed_rank", [str(folder), fault, *words])
        seen = (pickle.loads((folder / f"{rank}.pickle").read_bytes()) for rank in range(count))
        return [SimpleNamespace(**each) for each in seen]

    return run


@pytest.fixture(scope="session")
def single_process():
    """The plain model in a plain fp32 loop. Returns the losses and the gradient norms."""

    @functools.cache
    def run(**settings):
        config = arguments.parse(flags(**RUN | settings), world_size=1)
        model = Transformer(config.shape)
        for name, parameter in model.named_parameters():
            initialise(parameter, name, Split(), layers=config.shape.layers, seed=config.seed)
        groups = [
            {"params": [p for p in model.parameters() if p.dim() == 2], "weight_decay": 0.1},
            {"params": [p for p in model.parameters() if p.dim() == 1], "weight_decay": 0.0},
        ]
        optimizer = torch.optim.AdamW(groups, RUN["lr"], (0.9, 0.95), RUN["adam_eps"])
        losses, norms = [], []
        for step in range(config.steps):
            batches = Batches(config, 0, 0, torch.device("cpu")).of_step(step)
            loss = torch.stack([model(b.inputs(), b.labels, b.seed) for b in batches]).mean()
            optimizer.zero_grad()
            loss.backward()
            losses.append(loss.item())
            norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), CLIP).item())
            optimizer.step()
            for mixture in (each for each in model.modules() if isinstance(each, Mixture)):
                mixture.even_out(mixture.load_E)
                mixture.load_E.zero_()
        assert max(norms) > CLIP, "the clipping must take part"
        return losses, norms

    return run
