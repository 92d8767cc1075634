"""The router and the experts of a mixture."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

import backfuse

from .mlp import Gated
from .swap import Arguments, Layer, Swap, Trial, supported
from .trial import noise, weights


@dataclass(frozen=True)
class Router(Swap):
    kind = "experts"

    def forward(self, layer: Layer, x: Tensor, given: Arguments) -> tuple[Tensor, Tensor, Tensor] | None:
        if not supported(x, layer.weight):
            return None
        logits = functional.linear(x.reshape(-1, x.shape[-1]), layer.weight)
        shares, chosen = backfuse.route(
            logits, layer.top_k, renormalise=getattr(layer, "norm_topk_prob", True)
        )
        return logits, shares.to(logits.dtype), chosen.long()

    def trial(self, layer: Layer) -> Trial:
        return Trial({"weight": weights(layer.num_experts, 8), "hidden_dim": 8}, [(noise(5, 8), {})])


@dataclass(frozen=True)
class Experts(Gated):
    kind = "experts"
    parameters = ("top_k_index", "top_k_weights")

    def forward(self, layer: Layer, x: Tensor, given: Arguments) -> Tensor | None:
        activation = self.activation(layer)
        gate_up, down = layer.gate_up_proj, layer.down_proj
        # Where each process has some of the experts, a choice may name none of them.
        whole = len(gate_up) == layer.config.num_experts and not getattr(layer, "_is_expert_parallel", False)
        if activation is None or not whole or not supported(x, gate_up, down):
            return None
        dispatch = backfuse.Dispatch(given["top_k_index"], len(gate_up))
        rows = backfuse.grouped_matmul(backfuse.permute_tokens(x, dispatch), gate_up.mT, dispatch.offsets)
        rows = backfuse.grouped_matmul(
            backfuse.swiglu(rows, activation=activation), down.mT, dispatch.offsets
        )
        return backfuse.unpermute_tokens(rows, given["top_k_weights"], dispatch).to(x.dtype)

    def trial(self, layer: Layer) -> Trial:
        count = layer.config.num_experts
        parts = {
            "gate_up_proj": weights(count, 8, 6),
            "down_proj": weights(count, 6, 4),
            "act_fn": self.fresh_activation(layer),
            "num_experts": count,
        }
        choices = {"top_k_index": torch.randint(count, (3, 2)), "top_k_weights": noise(3, 2)}
        return Trial(parts, [(noise(3, 6), choices)])
