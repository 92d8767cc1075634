"""peft's LoRA layers, whose scale and sum go into a matrix product instead of passes of their own."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from .swap import Arguments, Layer, Swap, Trial, plain_linear, supported, swap_of, unobserved
from .trial import linear, noise


class Adapter(NamedTuple):
    base: nn.Linear
    a: Tensor
    b: Tensor
    scale: float
    dropout: nn.Module | None


@dataclass(frozen=True)
class Lora(Swap):
    kind = "lora"

    def obstacle(self, layer: Layer) -> str | None:
        return "it is a variant of LoRA, such as DoRA" if layer.lora_variant else None

    def forward(self, layer: Layer, x: Tensor, given: Arguments) -> Tensor | None:
        adapter = None if given else adapter_of(layer, x)
        if adapter is None:
            return None
        dropped = x if adapter.dropout is None else adapter.dropout(x)
        return adapted(x, adapter, functional.linear(dropped.flatten(end_dim=-2), adapter.a))

    def trial(self, layer: Layer) -> Trial:
        parts = {
            "base_layer": nn.Linear(8, 8),
            "lora_A": nn.ModuleDict({"trial": linear(8, 2)}),
            "lora_B": nn.ModuleDict({"trial": linear(2, 8)}),
            "lora_dropout": nn.ModuleDict({"trial": nn.Tanh()}),
            "scaling": {"trial": 3.0},
            "merged_adapters": [],
            "_active_adapter": ["trial"],
            "_disable_adapters": False,
        }
        return Trial(parts, [(noise(2, 3, 8), {})])


def adapter_of(layer: Layer, x: Tensor) -> Adapter | None:
    """The one plain adapter that is active, unless peft would compute it in a dtype of its own."""
    # A compiler fuses these passes by itself.
    if torch.compiler.is_compiling() or x.dim() < 2 or not supported(x):
        return None
    names = layer.active_adapters
    if len(names) != 1 or layer.disable_adapters or layer.merged or layer.lora_variant:
        return None
    name = names[0]
    if name not in layer.lora_A:
        return None
    base, a, b, dropout = layer.base_layer, layer.lora_A[name], layer.lora_B[name], layer.lora_dropout[name]
    if not (plain_linear(base) and plain_linear(a) and plain_linear(b)) or b.bias is not None:
        return None
    if not (torch.is_autocast_enabled(x.device.type) or x.dtype == a.weight.dtype == base.weight.dtype):
        return None
    drops = type(dropout) is not nn.Identity
    return Adapter(base, a.weight, b.weight, layer.scaling[name], dropout if drops else None)


def absorbable(layer: Layer, x: Tensor) -> Adapter | None:
    """The layer's adapter, if its product with x may be part of a larger one."""
    adapter = adapter_of(layer, x) if isinstance(swap_of(layer), Lora) and unobserved(layer) else None
    return adapter if adapter is not None and adapter.dropout is None else None


def adapted(x: Tensor, adapter: Adapter, low: Tensor) -> Tensor:
    """The layer's result, given the product of x's rows and A."""
    rows = functional.linear(x.flatten(end_dim=-2), adapter.base.weight, adapter.base.bias)
    rows.addmm_(low, adapter.b.to(rows.dtype).t(), alpha=adapter.scale)
    return rows.view(*x.shape[:-1], rows.shape[-1])


def project(x: Tensor, *layers: nn.Module) -> Sequence[Tensor]:
    """Each layer's result. Their adapters read x once between them, and add to its gradient once."""
    found = [absorbable(layer, x) for layer in layers]
    adapters = [adapter for adapter in found if adapter is not None]
    if len(adapters) < len(layers):
        return [layer(x) for layer in layers]
    lows = functional.linear(x.flatten(end_dim=-2), torch.cat([adapter.a for adapter in adapters]))
    parts = lows.split_with_sizes([len(adapter.a) for adapter in adapters], dim=-1)
    return [adapted(x, adapter, low) for adapter, low in zip(adapters, parts, strict=True)]
