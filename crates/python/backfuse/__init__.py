"""Fused forward and backward operators for training language models, on PyTorch's tensors."""

import importlib
from typing import TYPE_CHECKING, Any

from ._attention import Sequences, sdpa
from ._devices import synchronize
from ._embedding import embed_grad_add, embedding, round_to_integers
from ._experts import Dispatch, grouped_matmul, permute_tokens, route, unpermute_tokens
from ._glu import geglu, glu_linear, swiglu
from ._losses import (
    Loss,
    cross_entropy,
    cross_entropy_backward_from_softmax,
    l1_loss,
    linear_cross_entropy,
    linear_log_probs,
)
from ._matmul import matmul
from ._native import VERSION
from ._norms import add_rms_norm, gated_rms_norm, layer_norm, rms_norm
from ._optim import AdamW
from ._rope import merge_rope_streams, patch_rope_tables, rms_norm_rope, rope, rope_tables

if TYPE_CHECKING:
    from ._patch import PatchReport, patch

__version__ = VERSION

__all__ = [
    "AdamW",
    "Dispatch",
    "Loss",
    "PatchReport",
    "Sequences",
    "add_rms_norm",
    "cross_entropy",
    "cross_entropy_backward_from_softmax",
    "embed_grad_add",
    "embedding",
    "gated_rms_norm",
    "geglu",
    "glu_linear",
    "grouped_matmul",
    "l1_loss",
    "layer_norm",
    "linear_cross_entropy",
    "linear_log_probs",
    "matmul",
    "merge_rope_streams",
    "patch",
    "patch_rope_tables",
    "permute_tokens",
    "rms_norm",
    "rms_norm_rope",
    "rope",
    "rope_tables",
    "round_to_integers",
    "route",
    "sdpa",
    "swiglu",
    "synchronize",
    "unpermute_tokens",
]


def __getattr__(name: str) -> Any:
    # Late, so that the ops do without transformers.
    if name in ("patch", "PatchReport"):
        return getattr(importlib.import_module("._patch", __name__), name)
    raise AttributeError(f"module 'backfuse' has no attribute {name!r}")
