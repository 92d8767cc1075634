"""Gated activations."""

from typing import Any, Literal

from torch import Tensor

from ._autocast import lowered, promoted
from ._op import Op
from ._signature import Form, Signature

Activation = Literal["silu", "swish", "gelu_tanh"]

_OPTIONS = {
    "activation": "str",
    "slope": "float?",
    "gate_multiplier": "float",
    "down_multiplier": "float",
    "limit": "float?",
    "up_offset": "float",
    "interleaved": "bool",
}


def _gated(gate: Tensor, up: Tensor | None, **_: Any) -> list[Form]:
    return [Form(gate.shape if up is not None else [*gate.shape[:-1], gate.shape[-1] // 2], gate.dtype)]


def _projected(gate: Tensor, up: Tensor | None, weight: Tensor, **_: Any) -> list[Form]:
    return [Form([*gate.shape[:-1], weight.shape[0]], gate.dtype)]


_swiglu = Op(Signature("swiglu", ["gate", "up"], [], _OPTIONS, _gated))
_linear = Op(Signature("glu_linear", ["gate", "up", "weight"], [], _OPTIONS, _projected))


def swiglu(
    gate: Tensor,
    up: Tensor | None = None,
    *,
    activation: Activation = "silu",
    slope: float | None = None,
    gate_multiplier: float = 1.0,
    down_multiplier: float = 1.0,
    limit: float | None = None,
    up_offset: float = 0.0,
    interleaved: bool = False,
) -> Tensor:
    """`activation(gate_multiplier * gate) * (up + up_offset) * down_multiplier`.

    Args:
        up: Without it, the last axis of `gate` holds both, in halves with the gate first.
        slope: Of swish, which is `x * sigmoid(slope * x)`.
        limit: Holds the multiplied gate below this, and `up` within it on both sides.
        interleaved: The gate is at the even places of the last axis, and `up` at the odd ones.
    """
    values = activation, slope, gate_multiplier, down_multiplier, limit, up_offset, interleaved
    return _swiglu(*promoted(gate, up), **dict(zip(_OPTIONS, values, strict=True)))[0]


def geglu(gate: Tensor, up: Tensor | None = None) -> Tensor:
    """`gelu(gate) * up`, with GELU in its tanh form."""
    return swiglu(gate, up, activation="gelu_tanh")


def glu_linear(
    gate: Tensor,
    up: Tensor | None,
    weight: Tensor,
    *,
    activation: Activation = "silu",
    slope: float | None = None,
    gate_multiplier: float = 1.0,
    down_multiplier: float = 1.0,
    limit: float | None = None,
    up_offset: float = 0.0,
    interleaved: bool = False,
) -> Tensor:
    """`linear(swiglu(gate, up), weight)`, without saving what passes between the two."""
    values = activation, slope, gate_multiplier, down_multiplier, limit, up_offset, interleaved
    return _linear(*lowered(gate, up, weight), **dict(zip(_OPTIONS, values, strict=True)))[0]
