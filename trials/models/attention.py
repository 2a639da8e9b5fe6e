"""Attention. Suffixes: B batch, L length, D hidden, H heads, G KV heads, K head size."""

from functools import lru_cache

import torch
from torch import Tensor, nn
from torch.backends.cuda import SDPAParams, can_use_flash_attention
from torch.nn import functional as F

from trials.models.randomness import reseed
from trials.models.shape import Shape


class AttentionCore(nn.Module):
    def __init__(self, shape: Shape, place: str) -> None:
        super().__init__()
        self.dropout, self.is_causal = shape.dropout, shape.arch != "vit"
        self.place = place

    def forward(self, q_BHLK: Tensor, k_BGLK: Tensor, v_BGLK: Tensor, seed: int) -> Tensor:
        dropout = self.dropout if self.training else 0.0
        if dropout:
            reseed(q_BHLK.device, seed, self.place)
        queries, options = q_BHLK.shape[1] // k_BGLK.shape[1], (None, dropout, self.is_causal)
        if queries > 1 and q_BHLK.is_cuda:
            # Only flash attention takes grouped heads. Where it cannot run, as on a V100, on a T4
            # or in fp32, torch would fall back to the math kernel, which stores all the scores.
            call = SDPAParams(q_BHLK, k_BGLK, v_BGLK, *options, True)
            if not can_use_flash_attention(call):
                k_BGLK, v_BGLK = (x.repeat_interleave(queries, 1) for x in (k_BGLK, v_BGLK))
                queries = 1
        return F.scaled_dot_product_attention(
            q_BHLK, k_BGLK, v_BGLK, *options, enable_gqa=queries > 1
        )


class Attention(nn.Module):
    def __init__(self, shape: Shape, layer: int) -> None:
        super().__init__()
        self.shape = shape
        self.first_position = 0
        # Rows are grouped by KV head, each with its queries, so a run of rows holds whole groups.
        has_bias = shape.has_biases or shape.qkv_bias
        self.qkv: nn.Module = nn.Linear(shape.hidden, shape.qkv_width, bias=has_bias)
        self.q_norm, self.k_norm = (
            nn.RMSNorm(shape.head_size, shape.norm_eps) if shape.qk_norm else None for _ in "qk"
        )
        self.core: nn.Module = AttentionCore(shape, f"scores {layer}")
        width = shape.heads * shape.head_size
        self.out: nn.Module = nn.Linear(width, shape.hidden, bias=shape.has_biases)

    def forward(self, x_BLD: Tensor, seed: int) -> Tensor:
        y_BHLK = self.core(*(part.transpose(1, 2) for part in self._project(x_BLD)), seed)
        y_BLD: Tensor = self.out(y_BHLK.transpose(1, 2).flatten(2))
        return y_BLD

    def _project(self, x_BLD: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        shape, queries = self.shape, self.shape.heads // self.shape.kv_heads
        groups = self.qkv(x_BLD).unflatten(-1, (-1, queries + 2, shape.head_size))
        q_BLHK, k_BLGK, v_BLGK = (p.flatten(2, 3) for p in groups.split([queries, 1, 1], dim=3))
        if self.q_norm and self.k_norm:
            q_BLHK, k_BLGK = self.q_norm(q_BLHK), self.k_norm(k_BLGK)
        if shape.arch in ("gpt", "vit"):
            return q_BLHK, k_BLGK, v_BLGK
        positions = range(self.first_position, self.first_position + q_BLHK.shape[1])
        # The compiler ignores the cache, and warns of it.
        angles_of = _angles.__wrapped__ if torch.compiler.is_compiling() else _angles
        angles = angles_of(shape, positions, q_BLHK.device, q_BLHK.dtype)
        # As a view, v would keep the unrotated q and k alive.
        return _rotated(q_BLHK, *angles), _rotated(k_BLGK, *angles), v_BLGK.contiguous()


@lru_cache(maxsize=4)
def _angles(
    shape: Shape, positions: range, device: torch.device, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """Rotary positions (Su et al. 2021), pairing each element with the one half a width on."""
    width = int(shape.head_size * shape.rotary_share)
    rates = shape.rope_theta ** -(torch.arange(0, width, 2, device=device) / width)
    angles_L1R = torch.arange(positions.start, positions.stop, device=device)[:, None, None] * rates
    return angles_L1R.cos().to(dtype), angles_L1R.sin().to(dtype)


def _rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    half = cos.shape[-1]
    a, b, rest = x.split([half, half, x.shape[-1] - 2 * half], dim=-1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin, rest], dim=-1)
