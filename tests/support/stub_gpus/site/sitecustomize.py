"""Gives values to the tensors of the ranks and of doctor's kernel, which tune starts itself."""

import ctypes
import os
import sys

_modes = []  # torch 2.6 crashes if it sets aside a mode that nothing else refers to


def _enter(mode):
    from tests.support.stub_gpus import values

    _modes.append(getattr(values, mode)().__enter__())


if os.environ["STUB_FAULT"] == "early-cuda":
    ctypes.CDLL("libcuda.so.1").cuInit(0)
_words = sys.orig_argv[1:]
if "tuner.dispatch.node.rank_server" in _words and "tuner.dispatch.node.keeper" not in _words:
    os.register_at_fork(after_in_child=lambda: "torch" in sys.modules and _enter("Values"))
elif _words[:1] == ["-c"] and "import torch" in _words[1]:
    _enter("AllValues")
elif any(word.partition(".")[0] == "trials" for word in _words[:3]):
    _enter("Values")
