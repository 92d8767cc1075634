"""The gated MLP."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import backfuse

from .._glu import Activation
from . import lora
from .swap import Arguments, Layer, Swap, Trial, plain_linear, supported, unobserved
from .trial import linear, noise

ACTIVATIONS: dict[str, Activation] = {
    "SiLU": "silu",
    "SiLUActivation": "silu",
    "GELUTanh": "gelu_tanh",
    "NewGELUActivation": "gelu_tanh",
}
# Where `adapted_down` runs. It pays for its memory with a gradient of the frozen weight, which slows a CPU.
SHORT_OF_MEMORY = ("cuda", "npu")


@dataclass(frozen=True)
class Gated(Swap):
    """A swap for a layer with a gated `act_fn`."""

    def obstacle(self, layer: Layer) -> str | None:
        name = type(layer.act_fn).__name__
        return None if name in ACTIVATIONS else f"no fused op has its activation, {name}"

    def activation(self, layer: Layer) -> Activation | None:
        return ACTIVATIONS.get(type(layer.act_fn).__name__) if unobserved(layer.act_fn) else None

    def fresh_activation(self, layer: Layer) -> Layer:
        """One without the hooks that the layer's own may have."""
        return type(layer.act_fn)()


@dataclass(frozen=True)
class Mlp(Gated):
    kind = "mlp"

    def forward(self, layer: Layer, x: Tensor, given: Arguments) -> Any:
        activation = self.activation(layer)
        if activation is None or not supported(x):
            return None
        gate, up = lora.project(x, layer.gate_proj, layer.up_proj)
        down = layer.down_proj
        if not supported(gate, up) or gate.dtype != up.dtype:
            return down(layer.act_fn(gate) * up)
        # Without a backward there is no memory to save, and PyTorch's product is faster for a single token.
        if torch.is_grad_enabled():
            if plain_linear(down) and down.bias is None:
                return backfuse.glu_linear(gate, up, down.weight, activation=activation)
            adapter = lora.absorbable(down, gate) if gate.device.type in SHORT_OF_MEMORY else None
            if adapter is not None and adapter.base.bias is None:
                return adapted_down(gate, up, adapter, activation)
        return down(backfuse.swiglu(gate, up, activation=activation))

    def trial(self, layer: Layer) -> Trial:
        parts = {name: linear(8, 8) for name in ("gate_proj", "up_proj", "down_proj")}
        return Trial(parts | {"act_fn": self.fresh_activation(layer)}, [(noise(2, 3, 8) * 4, {})])


def adapted_down(gate: Tensor, up: Tensor, adapter: lora.Adapter, activation: Activation) -> Tensor:
    """A joins the weight, since a product of its own would keep the activation until backward."""
    weight, a = adapter.base.weight, adapter.a
    both = backfuse.glu_linear(gate, up, torch.cat([weight, a.to(weight.dtype)]), activation=activation)
    rows, low = both.flatten(end_dim=-2).split_with_sizes([len(weight), len(a)], dim=-1)
    # A copy, or backward would hold all of `both` for these few columns.
    rows = torch.addmm(rows, low.contiguous(), adapter.b.t(), alpha=adapter.scale)
    return rows.view(*gate.shape[:-1], len(weight))
