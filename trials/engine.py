"""DeepSpeed around one rank's stage: dp reduction, ZeRO, mixed precision and the optimizer."""

import importlib
import sys
from dataclasses import dataclass
from typing import Any

import deepspeed
import torch
import torch.distributed as dist
from torch import Tensor, nn

from trials import deepspeed_config
from trials.config import Config, Precision
from trials.data.batches import MicroBatch
from trials.devices.base import DTYPES
from trials.expert_optimizer import ExpertOptimizer
from trials.parallel.grid import Grid
from trials.parallel.stage import Stage


@dataclass(frozen=True)
class Update:
    applied: bool  # False when the gradients overflowed
    grad_norm: float  # of the whole model, unscaled, before clipping


@dataclass(frozen=True)
class _Groups:
    """The grid, as DeepSpeed asks for it.

    Norms and overflow flags are reduced over the "model parallel" group, so that spans mp x pp.
    Its rank decides who counts an unsplit parameter, so that is the mp rank.
    """

    grid: Grid

    def get_data_parallel_group(self) -> dist.ProcessGroup:
        return self.grid.data.group

    def get_data_parallel_rank(self) -> int:
        return self.grid.data.index

    def get_data_parallel_world_size(self) -> int:
        return self.grid.data.size

    def get_model_parallel_group(self) -> dist.ProcessGroup:
        return self.grid.replica.group

    def get_model_parallel_rank(self) -> int:
        return self.grid.mp.index

    def get_model_parallel_world_size(self) -> int:
        return self.grid.replica.size


class Engine:
    def __init__(
        self, config: Config, precision: Precision, grid: Grid, device: torch.device
    ) -> None:
        self._grid, self._is_fp16 = grid, precision == "fp16"
        settings = deepspeed_config.resolve(config, precision)
        # Without ZeRO, DeepSpeed's norm counts the tied embedding twice in fp32 and misses mp
        # shards in half precision, so the clipping is done here.
        self._zero, self._limit = config.layout.zero, float(settings["gradient_clipping"])
        if self._zero == 0:
            settings["gradient_clipping"] = 0.0
        attach_deepspeed(device)
        groups = _Groups(grid)

        def partition(module: nn.Module) -> None:
            if config.layout.zero == 3:
                deepspeed.zero.Init(
                    module, grid.data.group, config_dict_or_path=settings, mpu=groups
                )

        self.stage = Stage(config, grid, device, DTYPES[precision], partition)
        optimizer = build_optimizer(self.stage, config)
        # DeepSpeed's half-precision wrapper takes a dummy step as it starts; leave no trace of it.
        for group in optimizer.param_groups:
            group["lr"] = 0.0
        self._engine: Any = deepspeed.initialize(
            model=self.stage, optimizer=optimizer, mpu=groups, config=settings
        )[0]
        if config.layout.zero == 0 and grid.data.size == 1:
            self._engine.enable_backward_allreduce = False  # or it copies every gradient
        optimizer.state.clear()
        self._optimizers: list[torch.optim.Optimizer] = [optimizer]
        self._experts = self._optimize_experts(config) if self.stage.spread_experts else None

    @property
    def loss_scale(self) -> float:
        if not self._is_fp16:
            return 1.0
        optimizer = self._engine.optimizer
        return float(getattr(optimizer, "loss_scale_config", optimizer).cur_scale)

    def forward(self, chunk: int, x: Tensor | None, batch: MicroBatch) -> Tensor:
        output: Tensor = self._engine(chunk, x, batch)
        return output

    def backward(self, root: Tensor, *, is_last: bool) -> None:
        """The step's last backward also reduces the gradients over dp."""
        self._engine.set_gradient_accumulation_boundary(is_last)
        self._engine.backward(root, scale_wrt_gas=False)

    def close_experts(self) -> Tensor | float:
        if self._experts is None:
            return 0.0
        self._experts.reduce()
        return 0 * self._experts.norm

    def step(self, lr: float) -> Update:
        for group in (group for each in self._optimizers for group in each.param_groups):
            group["lr"] = lr
        scale = self.loss_scale
        norm = self._clip(self._limit) if self._zero == 0 else None
        self._engine.step()
        norm = self._engine.get_global_grad_norm() if norm is None else norm
        update = Update(applied=self._engine.was_step_applied(), grad_norm=float(norm))
        if self._experts:
            clipped = min(1, self._limit / (update.grad_norm + 1e-6)) if self._limit > 0 else 1
            self._experts.step(clipped / scale if update.applied else None)
        if mixtures := self.stage.mixtures:
            loads = self._grid.data.sum_(torch.stack([mixture.load_E for mixture in mixtures]))
            for mixture, load_E in zip(mixtures, loads, strict=True):
                mixture.even_out(load_E * update.applied)
                mixture.load_E.zero_()
        return update

    def shared_state(self) -> dict[str, Any]:
        """What is the same on every rank of `grid.data`."""
        return {
            "weights": self.stage.state_dict() if self._zero < 3 else None,
            "optimizer": self._engine.optimizer.state_dict() if self._zero == 0 else None,
            "routing": [mixture.bias_E for mixture in self.stage.mixtures],
        }

    def own_state(self) -> dict[str, Any]:
        return {
            "optimizer": self._engine.optimizer.state_dict() if self._zero else None,
            "experts": self._experts and self._experts.state(),
        }

    def restore(self, shared: dict[str, Any], own: dict[str, Any]) -> None:
        optimizer = self._engine.optimizer
        if shared["weights"]:
            self.stage.load_state_dict(shared["weights"])
        if self._zero == 0:
            optimizer.load_state_dict(shared["optimizer"])
        else:  # it takes a list by rank, and reads only its own
            optimizer.load_state_dict([own["optimizer"]] * self._grid.data.size, True, True)
        if self._experts:
            self._experts.restore(own["experts"])
        for mixture, bias_E in zip(self.stage.mixtures, shared["routing"], strict=True):
            mixture.bias_E = bias_E.clone()

    def _optimize_experts(self, config: Config) -> ExpertOptimizer:
        experts = ExpertOptimizer(
            [parameter for each in self.stage.spread_experts for parameter in each.parameters()],
            self._grid,
            lambda weights: _adamw([{"params": [weights]}], config),
            is_split=self._zero > 0,
        )
        self._optimizers.append(experts.optimizer)
        if self._zero:  # it clips by this norm, so the experts' must be in it
            zero, of_the_rest = self._engine.optimizer, self._engine.optimizer.scaled_global_norm
            zero.scaled_global_norm = lambda: of_the_rest().hypot(experts.norm)
        return experts

    @torch.no_grad()
    def _clip(self, limit: float) -> Tensor:
        gradients, counted = [], []
        for parameter in self.stage.parameters():
            assert parameter.grad is not None
            gradients.append(parameter.grad)
            marks = vars(parameter)
            is_mine = marks["model_parallel"] or self._grid.mp.index == 0
            if is_mine and not marks.get("ds_pipe_replicated"):
                counted.append(parameter.grad)
        squares = torch.stack(torch._foreach_norm(counted, dtype=torch.float32)).square().sum()
        squares = self._grid.replica.sum_(squares) + (self._experts.norm**2 if self._experts else 0)
        norm = squares.sqrt() / self.loss_scale
        if limit > 0:
            # An overflow stays one for DeepSpeed to find: infinity times this is not a number.
            torch._foreach_mul_(gradients, (limit / (norm + 1e-6)).clamp(max=1.0))
        return norm


def attach_deepspeed(device: torch.device) -> None:
    """Hand DeepSpeed the process group that torch already has."""
    if device.type == "cpu":
        # Otherwise it compiles a shared-memory op for half a minute and leaves files in /dev/shm.
        deepspeed.ops.__compatible_ops__ = {}
    _switch_off_triton_ops()
    deepspeed.init_distributed()


def _switch_off_triton_ops() -> None:
    """DeepSpeed loads them as it starts, and this trainer uses none. Beside a GPU that makes
    torch 2.6's Triton compile against libcuda.so, which fails where there is no toolchain."""
    triton = sys.modules.get("triton")
    sys.modules["triton"] = None  # type: ignore[assignment]  # which makes its import fail
    try:
        importlib.import_module("deepspeed.ops.triton_ops")
    finally:
        del sys.modules["triton"]
        if triton is not None:
            sys.modules["triton"] = triton


def build_optimizer(model: nn.Module, config: Config) -> torch.optim.AdamW:
    """torch's fused AdamW, which needs no compiler. Biases and norms do not decay."""
    matrices: list[Tensor] = []
    vectors: list[Tensor] = []
    for name, parameter in model.named_parameters():
        (vectors if name.endswith("bias") or "norm" in name else matrices).append(parameter)
    return _adamw([{"params": matrices}, {"params": vectors, "weight_decay": 0.0}], config)


def _adamw(groups: list[dict[str, Any]], config: Config) -> torch.optim.AdamW:
    return torch.optim.AdamW(
        groups,
        lr=config.adamw.lr,
        betas=(0.9, 0.95),
        eps=config.adamw.adam_eps,
        weight_decay=config.adamw.weight_decay,
        fused=True,
    )
