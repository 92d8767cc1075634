"""A decoder's attention layer, with its head norms and RoPE."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from transformers import DynamicCache
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

import backfuse

from . import layout, lora, norms
from .swap import Arguments, Layer, Swap, Trial, supported
from .trial import linear, noise, rope_tables

LARGEST_HEAD = 256
IMPLEMENTATIONS = ("sdpa", "flex_attention", "flash_attention_2", "flash_attention_3", "flash_attention_4")


def head_obstacle(size: int) -> str | None:
    return f"its heads have {size} elements, more than {LARGEST_HEAD}" if size > LARGEST_HEAD else None


def replaceable(config: Any, given: Arguments) -> bool:
    """Whether this call is ordinary attention, whose weights nobody wants."""
    if given.get("output_attentions") or config.output_attentions:
        return False
    name = config._attn_implementation
    # Context and sequence parallelism replace one of these functions, to reach other processes' keys.
    return name == "eager" or (
        name in IMPLEMENTATIONS
        and ALL_ATTENTION_FUNCTIONS[name].__module__.startswith("transformers.")
        and functional.scaled_dot_product_attention is torch._C._nn.scaled_dot_product_attention
    )


def cache_of(given: Arguments) -> Any:
    cache = given.get("cache")
    return given.get("past_key_values") if cache is None else cache


def known_cache(cache: Any) -> bool:
    return cache is None or type(cache) is DynamicCache


def attend_masked(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, **options: Any
) -> Tensor:
    """As transformers' sdpa, where a missing mask stands for the causal one."""
    return backfuse.sdpa(q, k, v, mask, is_causal=causal and mask is None, **options)


@dataclass(frozen=True)
class Attention(Swap):
    kind = "attention"
    parameters = ("position_embeddings", "attention_mask", "position_ids", "cache", "past_key_values")

    head_norms: bool = False
    # Each head of `q_proj` is followed by a gate for its result.
    gated: bool = False
    softcap: bool = False
    # The config's window holds for every layer, and not by `layer_types`.
    always_slides: bool = False

    def obstacle(self, layer: Layer) -> str | None:
        return head_obstacle(layer.head_dim)

    def window(self, layer: Layer) -> int | None:
        slides = self.always_slides or getattr(layer, "layer_type", None) == "sliding_attention"
        return layer.config.sliding_window if slides else None

    def forward(self, layer: Layer, x: Tensor, given: Arguments) -> tuple[Tensor, None] | None:
        mask, cache = given.get("attention_mask"), cache_of(given)
        # A hook may have put a mask of its own in place of the empty one that comes with a layout.
        plan = given.get(layout.KEYWORD) if isinstance(mask, Tensor) and mask.numel() == 0 else None
        if plan is None and not self.takes_mask(layer, x, mask, given):
            return None

        q, k, v = lora.project(x, layer.q_proj, layer.k_proj, layer.v_proj)
        if self.gated:
            q, gate = q.view(*x.shape[:2], -1, 2, layer.head_dim).unbind(-2)
        q, k, v = (t.view(*x.shape[:2], -1, layer.head_dim).transpose(1, 2) for t in (q, k, v))
        q, k = self.turn(layer, q, k, *given["position_embeddings"])
        if cache is not None:
            k, v = cache.update(k, v, layer.layer_idx)

        options = {
            "scale": layer.scaling,
            "dropout_p": layer.attention_dropout if layer.training else 0.0,
            "softcap": layer.attn_logit_softcapping if self.softcap else None,
        }
        if plan is not None:
            out = plan.attend(q, k, v, self.window(layer), **options)
        else:
            causal = layer.is_causal if given.get("is_causal") is None else given["is_causal"]
            out = attend_masked(
                q, k, v, mask, causal and layer.config._attn_implementation == "sdpa", **options
            )
        out = out.transpose(1, 2)
        if self.gated:
            out = out * gate.sigmoid()
        return layer.o_proj(out.flatten(2)), None

    def takes_mask(self, layer: Layer, x: Tensor, mask: Any, given: Arguments) -> bool:
        # The kernels divide their work by queries, so decoding one token stays with transformers.
        return (
            x.shape[1] > 1
            and supported(x)
            and layer.config._attn_implementation in ("eager", "sdpa")
            and replaceable(layer.config, given)
            and known_cache(cache_of(given))
            and (mask is None or (isinstance(mask, Tensor) and mask.dim() == 4 and not mask.requires_grad))
            and not any(table.requires_grad for table in given["position_embeddings"])
        )

    def turn(self, layer: Layer, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        if self.head_norms:
            q_norm, k_norm = layer.q_norm, layer.k_norm
            norm = norms.absorbable(q_norm)
            if norm is not None and norms.absorbable(k_norm) is not None:
                eps = norms.eps_of(q_norm)
                if eps == norms.eps_of(k_norm):
                    return backfuse.rms_norm_rope(
                        q, k, q_norm.weight, k_norm.weight, cos, sin, eps, offset=norm.offset, mode=norm.mode
                    )
            # A norm with f32 weights widens its result, which attention would narrow again.
            q, k = (n(t.transpose(1, 2)).transpose(1, 2).to(t.dtype) for n, t in ((q_norm, q), (k_norm, k)))
        return backfuse.rope(q, k, cos, sin)

    def trial(self, layer: Layer) -> Trial:
        size = 8
        width = layer.num_key_value_groups * size
        parts = {
            "q_proj": linear(8, 2 * width if self.gated else width),
            "k_proj": linear(8, size),
            "v_proj": linear(8, size),
            "o_proj": linear(width, 8),
            "head_dim": size,
            "training": False,
        }
        if self.head_norms:
            parts |= {"q_norm": linear(size, size), "k_norm": linear(size, size)}
        if hasattr(layer, "attn_logit_softcapping"):
            parts["attn_logit_softcapping"] = 0.1
        given = {"position_embeddings": rope_tables(2, 5, size), "attention_mask": noise(2, 1, 5, 5)}
        return Trial(parts, [(noise(2, 5, 8) * 4, given)])
