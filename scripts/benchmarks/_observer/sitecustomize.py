"""Looks into any PyTorch job, for the benchmark `any_script`. OBSERVE says what for."""

import json
import os
import sys
import time
from pathlib import Path

from tuner import probe
from tuner.probe.job.batch import count

MODE, STEPS = os.environ.get("OBSERVE"), 8
digests, fetched, began = [0.0], [], [0.0]


def on_forward(model, _):
    if sys.modules["torch"].is_grad_enabled() and any(x.requires_grad for x in model.parameters()):
        handles.pop().remove()
        model.register_forward_hook(add_digest, with_kwargs=True)


def add_digest(_, args, kwargs, output):
    if sys.modules["torch"].is_grad_enabled():
        digests[-1] += count(args, kwargs)["digest"]


def on_step(optimizer, *_):
    digests.append(0.0)
    if MODE == "turns":  # it waits for its turn, so that two jobs meet the same noise
        os.write(1, f"\ntook {time.perf_counter() - began[0]}\n".encode())
        sys.stdin.readline()
        began[0] = time.perf_counter()
    elif MODE == "whole":
        os.write(1, f"\nstep {len(digests) - 1} at {time.time()}\n".encode())
    elif len(digests) == 4:  # the third step is the first that tune times
        os.write(1, f"\nthird step at {time.time()}\n".encode())
    elif len(digests) > STEPS and MODE != "start":
        weights = [x for group in optimizer.param_groups for x in group["params"]]
        seen = {"digests": digests, "fetched": fetched}
        seen["weights"] = [x for each in weights for x in each.detach().flatten()[:999].tolist()]
        Path(MODE, os.environ.get("LOCAL_RANK", "0")).write_text(json.dumps(seen))
        time.sleep(1)  # for the other rank
        os._exit(0)


def patch(torch):
    torch.manual_seed(0)
    sys.modules["torch.optim.optimizer"].register_optimizer_step_post_hook(on_step)
    if MODE not in ("turns", "start", "whole"):
        handles.append(torch.nn.modules.module.register_module_forward_pre_hook(on_forward))
        fetcher = torch.utils.data._utils.fetch._MapDatasetFetcher
        probe.before(fetcher, "fetch", lambda _, places: fetched.extend(map(int, places)))


handles = []
if MODE:
    sys.meta_path.insert(0, probe._Finder())
    probe.after_import("torch", patch)
