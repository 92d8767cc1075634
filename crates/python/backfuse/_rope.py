"""Rotary position embedding, and its tables."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from . import _norms
from ._autocast import promoted
from ._calls import run_forward
from ._devices import resolve
from ._op import Op
from ._signature import Form, Order, Signature, like

_OPTIONS = {"interleaved": "bool", "rotary": "int?", "tokens_first": "bool"}


def _order(index: int, heads: Tensor) -> Order:
    """Heads and tokens lie in a result as they do in its input."""
    if index >= 2 or heads.dim() < 3 or heads.stride(-3) >= heads.stride(-2):
        return None
    return [0, 2, 1, 3] if heads.dim() == 4 else [1, 0, 2]


def _results(q: Tensor, k: Tensor, *_: Tensor, **__: Any) -> list[Form]:
    return [like(q, _order(0, q)), like(k, _order(1, k))]


_rope = Op(
    Signature(
        "rope",
        ["q", "k"],
        ["cos", "sin"],
        {**_OPTIONS, "in_place": "bool"},
        _results,
        differentiable_results=2,
        unread=["q", "k"],
        grad_order=_order,
    )
)
_normed = Op(
    Signature(
        "rms_norm_rope",
        ["q", "k", "q_weight", "k_weight"],
        ["cos", "sin"],
        {**_OPTIONS, **_norms.OPTIONS},
        _results,
        differentiable_results=2,
        grad_order=_order,
    )
)
_merge = Op(
    Signature(
        "merge_rope_streams",
        [],
        ["cos", "sin"],
        {"sections": "int[]", "interleaved": "bool"},
        lambda cos, _, **__: [Form(cos.shape[1:], cos.dtype)] * 2,
        differentiable_results=0,
    )
)


def rope(
    q: Tensor,
    k: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    interleaved: bool = False,
    rotary: int | None = None,
    tokens_first: bool = False,
    in_place: bool = False,
) -> tuple[Tensor, Tensor]:
    """Rotates `q` and `k [batch, heads, tokens, size]` by each token's angles.

    Args:
        cos: `[tokens, rotary]` or `[batch, tokens, rotary]`, as `sin` is.
        interleaved: Pairs neighbours, and not elements half of `rotary` apart.
        rotary: How many elements turn. The default is the tables' width, or the size if that is less.
        tokens_first: The inputs are `[batch, tokens, heads, size]` or `[tokens, heads, size]`.
        in_place: Lets the results take the inputs' memory, if neither needs a gradient.
    """
    q, k = promoted(q, k)
    q, k = _rope(
        q, k, cos, sin, interleaved=interleaved, rotary=rotary, tokens_first=tokens_first, in_place=in_place
    )
    return q, k


def rms_norm_rope(
    q: Tensor,
    k: Tensor,
    q_weight: Tensor,
    k_weight: Tensor,
    cos: Tensor,
    sin: Tensor,
    eps: float = 1e-6,
    *,
    offset: float = 0.0,
    mode: _norms.Mode = "llama",
    interleaved: bool = False,
    rotary: int | None = None,
    tokens_first: bool = False,
) -> tuple[Tensor, Tensor]:
    """`rms_norm` of each head of `q` and `k`, and then `rope`, in one pass."""
    norm = {"eps": eps, "offset": offset, "mode": mode}
    turn = {"interleaved": interleaved, "rotary": rotary, "tokens_first": tokens_first}
    q, k = _normed(*promoted(q, k), q_weight, k_weight, cos, sin, **norm, **turn)
    return q, k


def merge_rope_streams(
    cos: Tensor, sin: Tensor, sections: Sequence[int], *, interleaved: bool = False
) -> tuple[Tensor, Tensor]:
    """Multimodal RoPE: from tables `[3, .., rotary]` for time, height and width, the pair that `rope` takes.

    `sections` counts the pairs that follow each: in runs as in Qwen2.5-VL, or `interleaved` as in Qwen3.5.
    """
    cos, sin = _merge(cos, sin, sections=list(sections), interleaved=interleaved)
    return cos, sin


def rope_tables(
    positions: Tensor,
    rotary: int,
    theta: float = 10000.0,
    *,
    scaling: Mapping[str, Any] | None = None,
    device: torch.device | str | None = None,
) -> tuple[Tensor, Tensor]:
    """The float32 tables `[*positions.shape, rotary]`, computed on the host in float64.

    Args:
        scaling: As transformers' `rope_parameters` without `rope_theta`, for linear, llama3 or yarn.
        device: The default is that of `positions`.
    """
    options = {
        "positions": positions.flatten().tolist(),
        "shape": positions.shape,
        "rotary": rotary,
        "theta": theta,
        "scaling": dict(scaling or {}),
        "device": positions.device if device is None else resolve(device),
    }
    cos, sin = run_forward("rope_tables", [], options)[0]
    return cos, sin


def patch_rope_tables(
    grids: Sequence[Sequence[int]],
    size: int,
    theta: float = 10000.0,
    *,
    merge: int = 2,
    device: torch.device | str | None = None,
) -> tuple[Tensor, Tensor]:
    """The tables `[patches, size]` of Qwen's vision encoders, for `grids` of `(frames, rows, cols)`."""
    options = {"grids": grids, "size": size, "theta": theta, "merge": merge, "device": resolve(device)}
    cos, sin = run_forward("patch_rope_tables", [], options)[0]
    return cos, sin
