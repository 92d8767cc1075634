"""Checks a swap against the installed version of the layer, whose code may have changed."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from .swap import Layer, Swap, Trial, swapped_class

# Far above f32's rounding, and far below the effect of a different formula.
TOLERANCE = 1e-4


def verify(layer: Layer, swap: Swap) -> None:
    """Raises unless both give the same. Reads no weight, fires no hook and keeps the random state."""
    base = layer.__class__
    with (
        torch.device("cpu"),
        torch.autocast("cpu", enabled=False),
        torch.random.fork_rng(devices=[]),
        torch.no_grad(),
    ):
        torch.default_generator.manual_seed(0)
        trial = swap.trial(layer)
        twin = twin_of(layer, trial)
        for x, given in trial.calls:
            compare(swapped_class(base, swap).forward(twin, x, **given), base.forward(twin, x, **given))


def twin_of(layer: Layer, trial: Trial) -> Layer:
    """The layer's settings around the trial's parts."""
    twin: Layer = object.__new__(layer.__class__)
    twin.__dict__.update(vars(layer))
    nn.Module.__init__(twin)
    for name, part in trial.parts.items():
        twin.__dict__.pop(name, None)
        setattr(twin, name, part.float() if isinstance(part, nn.Module) else part)
    if "config" in vars(twin):
        twin.config = copy.copy(twin.config)
        # Not through the setters, which reach into nested configs that the copy shares.
        twin.config._attn_implementation_internal = trial.attention
        twin.config._experts_implementation_internal = "eager"
        twin.config.return_dict = True
    return twin


def compare(ours: Any, theirs: Any) -> None:
    if isinstance(theirs, Mapping):
        for key in theirs.keys() - {"logits"}:
            compare(ours[key], theirs[key])
    elif isinstance(theirs, tuple):
        for pair in zip(ours, theirs, strict=True):
            compare(*pair)
    elif isinstance(theirs, Tensor) and ours is not None:
        torch.testing.assert_close(ours, theirs, rtol=TOLERANCE, atol=TOLERANCE)


def noise(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.float32)


def weights(*shape: int) -> nn.Parameter:
    return nn.Parameter(noise(*shape))


def linear(inputs: int, outputs: int) -> nn.Linear:
    return nn.Linear(inputs, outputs, bias=False)


def rope_tables(*shape: int) -> tuple[Tensor, Tensor]:
    angles = noise(*shape[:-1], shape[-1] // 2).tile(2)
    return angles.cos(), angles.sin()
