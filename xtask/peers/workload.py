"""What a benchmark supplies."""

import importlib.util
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

Function = Callable[..., Any]

# On the CPU, random numbers start again after this many, since drawing them all takes longer than most ops.
PERIOD = 65521


@dataclass
class Maker:
    """Makes random inputs."""

    device: torch.device
    dtype: torch.dtype

    def fixed(self, *shape: int) -> Tensor:
        count = math.prod(shape)
        if self.device.type != "cpu" or count <= PERIOD:
            return torch.randn(shape, device=self.device, dtype=self.dtype)
        values = torch.empty(shape, dtype=self.dtype)
        period, whole = torch.randn(PERIOD, dtype=self.dtype), count - count % PERIOD
        values.view(-1)[:whole].view(-1, PERIOD).copy_(period)
        values.view(-1)[whole:] = period[: count - whole]
        return values

    def leaf(self, *shape: int) -> Tensor:
        return self.fixed(*shape).requires_grad_()

    def heads(self, batch: int, heads: int, tokens: int, size: int) -> Tensor:
        """Laid out token by token, as after a projection."""
        return self.fixed(batch, tokens, heads, size).transpose(1, 2).requires_grad_()

    def has_liger(self) -> bool:
        return self.device.type == "cuda" and importlib.util.find_spec("liger_kernel") is not None

    def on_npu(self, function: Callable[..., Any]) -> dict[str, Function]:
        """A peer that is given the `torch_npu` module before its inputs."""
        if self.device.type != "npu":
            return {}
        return {"torch_npu": partial(function, importlib.import_module("torch_npu"))}


@dataclass
class Workload:
    """Implementations of one function, the first being plain PyTorch."""

    inputs: Callable[[], list[Tensor]]
    eager: Function
    others: Mapping[str, Function] = field(default_factory=dict)
    compiles: bool = True
    # What the functions use besides their inputs.
    state: Any = None


def liger(name: str) -> Any:
    return getattr(importlib.import_module("liger_kernel.transformers.functional"), name)
