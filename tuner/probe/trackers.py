"""Keeps a trial from opening a run in a tracker, and from writing to the Hugging Face Hub.

Each library is patched if the script imports it. Calls that only read, such as downloads, are kept.
"""

from __future__ import annotations

import fnmatch
import functools
from collections.abc import Callable
from typing import Any

from . import after_import

_MLFLOW_RUN = """start_run get_artifact_uri last_active_run set_tag set_tags log_*
    log_param log_params log_metric log_metrics log_artifact log_artifacts"""
_MLFLOW_CLIENT = """log_* create_* delete_* register_* set_* update_* rename_* restore_* copy_*
    transition_* finalize_*"""
_HUB = """create_* upload_* preupload_* *delete_* update_* move_* duplicate_* merge_* super_squash_*
    copy_files batch_bucket_files"""


class Nothing(str):
    """What a dropped call returns. It serves as a run, a repository or a future, and as its id."""

    def __getattr__(self, name: str) -> Nothing:
        if name.startswith("_"):
            raise AttributeError(name)
        return self

    def __call__(self, *_: Any, **__: Any) -> Nothing:
        return self

    def __enter__(self) -> Nothing:
        return self

    def __exit__(self, *_: object) -> None:
        return None


_NOTHING = Nothing("tune-trial")
_is_in_a_run = False  # of MLflow's


def install() -> None:
    """Registers the patches."""
    # These have an off mode, but a script's argument goes over the variable that sets it.
    for module in ("wandb", "wandb.sdk", "swanlab"):
        _replace(module, "", "init", _in_mode("disabled"))
    _replace("neptune", "", "init_run", _in_mode("offline"))

    for module in ("mlflow", "mlflow.tracking.fluent"):
        _replace(module, "", _MLFLOW_RUN, _leaving_a_run(is_open=True))
        _replace(module, "", "end_run", _leaving_a_run(is_open=False))
        _replace(module, "", "active_run", lambda *_: _NOTHING if _is_in_a_run else None)
    _replace("mlflow", "", "set_experiment autolog register_model", _drop)
    _replace("mlflow", "MlflowClient", _MLFLOW_CLIENT, _drop)
    _replace("mlflow", "MlflowClient", "get_run get_experiment get_experiment_by_name", _look_up)
    _replace("mlflow.models.model", "Model", "log", _drop)  # behind each flavour's `log_model`

    for owner in ("HfApi", ""):  # the module's functions were bound before the class is patched
        _replace("huggingface_hub.hf_api", owner, _HUB, _drop)
    # These would read from the repository that they believe they have made.
    _replace("transformers.utils.hub", "PushToHubMixin", "push_to_hub", _drop)
    _replace("datasets.arrow_dataset", "Dataset", "push_to_hub", _drop)
    _replace("datasets.dataset_dict", "DatasetDict", "push_to_hub", _drop)


def _replace(module: str, owner: str, names: str, instead: Callable[..., Any]) -> None:
    """Has the functions of a module, or of its class `owner`, call `instead(original, ...)`.

    `names` may be patterns. A missing one is skipped, as versions differ, and as a module of the
    user's own may have a library's name.
    """

    def wrapped(original: Any) -> Any:
        return functools.wraps(original)(lambda *args, **named: instead(original, *args, **named))

    def patch(imported: Any) -> None:
        holder = getattr(imported, owner, None) if owner else imported
        public = [name for name in dir(holder) if not name.startswith("_")]
        for pattern in names.split():  # `dir` misses what a module provides lazily
            for name in fnmatch.filter(public, pattern) if "*" in pattern else [pattern]:
                if callable(original := getattr(holder, name, None)):
                    setattr(holder, name, wrapped(original))

    after_import(module, patch)


def _drop(*_: Any, **__: Any) -> Nothing:
    return _NOTHING


def _in_mode(mode: str) -> Callable[..., Any]:
    return lambda original, /, *args, **named: original(*args, **{**named, "mode": mode})


def _leaving_a_run(is_open: bool) -> Callable[..., Nothing]:
    """Drops a call, but notes its effect, as scripts loop `while mlflow.active_run()`."""

    def call(*_: Any, **__: Any) -> Nothing:
        global _is_in_a_run
        _is_in_a_run = is_open
        return _NOTHING

    return call


def _look_up(original: Any, /, *args: Any, **named: Any) -> Any:
    """A script may look up the run or experiment that it has made, which the server never saw."""
    is_dropped = _NOTHING in (*args, *named.values())
    return _NOTHING if is_dropped else original(*args, **named) or _NOTHING
