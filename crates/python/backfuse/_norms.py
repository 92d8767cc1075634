"""Norms over the last axis. The result has the input's dtype, and the weight may have another."""

from typing import Literal

from torch import Tensor

from ._autocast import promoted
from ._op import Op
from ._signature import Signature, like

# Where RMSNorm rounds: before the weight, only at the end, or as a model that never widens does.
Mode = Literal["llama", "gemma", "none"]

OPTIONS = {"eps": "float", "offset": "float", "mode": "str"}

_rms = Op(Signature("rms_norm", ["x", "weight"], [], OPTIONS, lambda x, *_, **__: [like(x)]))
_gated = Op(Signature("gated_rms_norm", ["x", "weight", "gate"], [], OPTIONS, _rms.signature.results))
_layer = Op(Signature("layer_norm", ["x", "weight", "bias"], [], {"eps": "float"}, _rms.signature.results))
_add = Op(
    Signature(
        "add_rms_norm",
        ["x", "weight", "residual"],
        [],
        OPTIONS,
        lambda x, *_, **__: [like(x), like(x)],
        differentiable_results=2,
        unread=["x", "residual"],
        read_results=[1],
        same_grads={2: 0},
    )
)


def rms_norm(
    x: Tensor, weight: Tensor | None = None, eps: float = 1e-6, *, offset: float = 0.0, mode: Mode = "llama"
) -> Tensor:
    """`x / sqrt(mean(x²) + eps) * (offset + weight)`. Gemma and Qwen3.5 have `offset=1, mode="gemma"`."""
    return _rms(x, weight, eps=eps, offset=offset, mode=mode)[0]


def add_rms_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None,
    eps: float = 1e-6,
    *,
    offset: float = 0.0,
    mode: Mode = "llama",
) -> tuple[Tensor, Tensor]:
    """`rms_norm(x + residual)`, and that sum."""
    x, residual = promoted(x, residual)
    normed, summed = _add(x, weight, residual, eps=eps, offset=offset, mode=mode)
    return normed, summed


def gated_rms_norm(
    x: Tensor,
    gate: Tensor,
    weight: Tensor | None,
    eps: float = 1e-6,
    *,
    offset: float = 0.0,
    mode: Mode = "llama",
) -> Tensor:
    """`rms_norm(x) * silu(gate)`."""
    x, gate = promoted(x, gate)
    return _gated(x, weight, gate, eps=eps, offset=offset, mode=mode)[0]


def layer_norm(
    x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-6
) -> Tensor:
    """LayerNorm over the last axis. The weight and the bias have one dtype."""
    return _layer(x, weight, bias, eps=eps)[0]
