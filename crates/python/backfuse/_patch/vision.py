"""Attention in Qwen's vision encoders, within each image or window."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary
from transformers.utils.import_utils import is_tracing

import backfuse

from .attention import head_obstacle, replaceable
from .swap import Arguments, Layer, Swap, Trial, supported
from .trial import linear, noise, rope_tables

# All blocks get the same tensor of offsets, and reading it waits for the device.
SEQUENCES: Any = WeakTensorKeyDictionary()


def sequences_at(offsets: Tensor, device: torch.device) -> backfuse.Sequences:
    known: dict[tuple[torch.device, int], backfuse.Sequences] = SEQUENCES.setdefault(offsets, {})
    key = (device, 0 if offsets.is_inference() else offsets._version)
    if key not in known:
        known.clear()
        known[key] = backfuse.Sequences(offsets.tolist(), device=device)
    return known[key]


@dataclass(frozen=True)
class VisionAttention(Swap):
    kind = "attention"
    parameters = ("cu_seqlens", "position_embeddings", "max_seqlen")

    def obstacle(self, layer: Layer) -> str | None:
        return head_obstacle(layer.head_dim)

    def forward(self, layer: Layer, x: Tensor, given: Arguments) -> Any:
        if not supported(x) or is_tracing(x) or not replaceable(layer.config, given):
            return None
        q, k, v = layer.qkv(x).view(len(x), 3, layer.num_heads, -1).unbind(1)
        q, k = backfuse.rope(q, k, *given["position_embeddings"], tokens_first=True)
        q, k, v = (heads.transpose(0, 1)[None] for heads in (q, k, v))
        dropout = layer.attention_dropout if layer.training else 0.0
        sequences = sequences_at(given["cu_seqlens"], q.device)
        out = backfuse.sdpa(q, k, v, dropout_p=dropout, scale=layer.scaling, sequences=sequences)
        return layer.proj(out.transpose(1, 2).reshape(len(x), -1))

    def trial(self, layer: Layer) -> Trial:
        parts = {
            "qkv": linear(8, 48),
            "proj": linear(16, 8),
            "num_heads": 2,
            "head_dim": 8,
            "training": False,
        }
        offsets = torch.tensor([0, 2, 6], dtype=torch.int32)
        given = {"cu_seqlens": offsets, "position_embeddings": rope_tables(6, 8)}
        return Trial(parts, [(noise(6, 8) * 4, given)])
