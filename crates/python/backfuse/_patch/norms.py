"""Norm layers."""

from dataclasses import dataclass

from torch import Tensor

import backfuse

from .._norms import Mode
from .swap import Arguments, Layer, Swap, Trial, supported, swap_of, unobserved
from .trial import noise, weights


def eps_of(norm: Layer) -> float:
    return float(norm.eps if hasattr(norm, "eps") else norm.variance_epsilon)


def samples() -> list[Tensor]:
    # In the second, eps matters.
    return [noise(3, 8), noise(3, 8) / 1000]


@dataclass(frozen=True)
class RmsNorm(Swap):
    kind = "norm"
    offset: float = 0.0
    mode: Mode = "llama"

    def takes(self, norm: Layer, x: Tensor) -> bool:
        # Llama's norm returns the wider of the two dtypes, and the op returns x's.
        return supported(x, norm.weight) and (self.mode == "gemma" or x.dtype == norm.weight.dtype)

    def forward(self, layer: Layer, x: Tensor, given: Arguments) -> Tensor | None:
        if not self.takes(layer, x):
            return None
        return backfuse.rms_norm(x, layer.weight, eps_of(layer), offset=self.offset, mode=self.mode)

    def trial(self, layer: Layer) -> Trial:
        return Trial({"weight": weights(8)}, [(x, {}) for x in samples()])


def absorbable(norm: Layer) -> RmsNorm | None:
    """The norm's options, if a neighbouring op may do its work."""
    swap = swap_of(norm)
    return swap if isinstance(swap, RmsNorm) and unobserved(norm) and supported(norm.weight) else None


def add_and_norm(norm: Layer, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
    """The norm of the sum, and the sum."""
    swap = absorbable(norm)
    if swap is not None and swap.takes(norm, x) and x.dtype == residual.dtype and x.device == residual.device:
        return backfuse.add_rms_norm(
            x, residual, norm.weight, eps_of(norm), offset=swap.offset, mode=swap.mode
        )
    summed = residual + x
    return norm(summed), summed


@dataclass(frozen=True)
class GatedRmsNorm(Swap):
    kind = "norm"
    parameters = ("gate",)

    def forward(self, layer: Layer, x: Tensor, given: Arguments) -> Tensor | None:
        gate = given.get("gate")
        if gate is None or gate.dtype != x.dtype or not supported(x, gate, layer.weight):
            return None
        return backfuse.gated_rms_norm(x, gate, layer.weight, eps_of(layer))

    def trial(self, layer: Layer) -> Trial:
        return Trial({"weight": weights(8)}, [(x, {"gate": noise(3, 8)}) for x in samples()])


@dataclass(frozen=True)
class LayerNorm(Swap):
    kind = "norm"

    def obstacle(self, layer: Layer) -> str | None:
        usual = len(layer.normalized_shape) == 1 and layer.weight is not None
        return None if usual else "it has several axes or no weight"

    def forward(self, layer: Layer, x: Tensor, given: Arguments) -> Tensor | None:
        if not supported(x, layer.weight):
            return None
        return backfuse.layer_norm(x, layer.weight, layer.bias, layer.eps)

    def trial(self, layer: Layer) -> Trial:
        parts = {"weight": weights(8), "bias": weights(8), "normalized_shape": (8,)}
        return Trial(parts, [(x, {}) for x in samples()])
