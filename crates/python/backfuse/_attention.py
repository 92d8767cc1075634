"""Scaled dot-product attention."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ._autocast import lowered
from ._devices import resolve
from ._op import Op
from ._signature import Form, Signature

_BY_TOKEN = [0, 2, 1, 3]

_sequences = Op(
    Signature(
        "sequences",
        [],
        [],
        {"offsets": "Tensor", "key_offsets": "Tensor", "device": "Device"},
        lambda **_: [],
        makes_object=True,
    )
)
_sdpa = Op(
    Signature(
        "sdpa",
        ["q", "k", "v"],
        ["attn_mask", "seed"],
        {
            "dropout_p": "float",
            "is_causal": "bool",
            "scale": "float?",
            "bottom_right": "bool",
            "before": "SymInt?",
            "after": "SymInt?",
            "softcap": "float?",
            "sequences": "Tensor?",
            "deterministic": "bool",
        },
        lambda q, k, v, *_, **__: [Form([*q.shape[:-1], v.shape[-1]], q.dtype, _BY_TOKEN)],
        read_results=[0],
        grad_order=lambda *_: _BY_TOKEN,
    )
)


class Sequences:
    """Where packed sequences begin and end. Make it once for a batch, and give it to every layer.

    Sequence `i` has the tokens from `offsets[i]` to `offsets[i + 1]`, as with FlashAttention's `cu_seqlens`.
    Offsets on an accelerator are read to the host, which waits.

    Args:
        key_offsets: For keys that are split otherwise than the queries.
        device: Where attention will run. The default is where the offsets are.
    """

    def __init__(
        self,
        offsets: Tensor | Sequence[int],
        key_offsets: Tensor | Sequence[int] | None = None,
        *,
        device: torch.device | str | None = None,
    ) -> None:
        place = resolve(offsets.device if device is None and isinstance(offsets, Tensor) else device)
        queries = torch.as_tensor(offsets, device="cpu")
        keys = queries if key_offsets is None else torch.as_tensor(key_offsets, device="cpu")
        (self._handle,) = _sequences(offsets=queries, key_offsets=keys, device=place)
        self._source = queries.clone(), keys.clone(), place

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy of the handle would carry nothing.
        return partial(Sequences, device=self._source[2]), self._source[:2]


def sdpa(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    *,
    bottom_right: bool = False,
    window: tuple[int | None, int | None] | None = None,
    softcap: float | None = None,
    sequences: Sequences | None = None,
    seed: int | Tensor | None = None,
    deterministic: bool = False,
    enable_gqa: bool = True,
) -> Tensor:
    """Attention of `q [batch, heads, queries, size]` over `k` and `v [batch, key_heads, keys, size]`.

    It takes the place of PyTorch's `scaled_dot_product_attention`. A query that sees no key gives zeros.

    Args:
        attn_mask: True where a query attends, or floats that are added to the scores. It applies on top of
            the other options, and gets no gradient.
        bottom_right: With `is_causal`, the last query sees the last key, as in cached decoding.
        window: How many keys a query sees before its own place and after it. `None` sets no limit.
        softcap: Replaces each scaled score by `softcap * tanh(score / softcap)`.
        sequences: Splits a batch of one.
        seed: Of dropout, or one int64 on the device. By default it is drawn from the device's generator.
        deterministic: Makes backward repeat bit for bit, as `torch.use_deterministic_algorithms` does too.
        enable_gqa: Lets each run of query heads share a key head.
    """
    if not enable_gqa and q.shape[-3] != k.shape[-3]:
        raise ValueError(f"sdpa: `k` has {k.shape[-3]} heads, expected {q.shape[-3]} without `enable_gqa`")
    if sequences is not None and not isinstance(sequences, Sequences):
        raise TypeError(f"sdpa: `sequences` is of type {type(sequences).__name__}, expected Sequences")
    if window is not None and not isinstance(window, tuple | list):
        raise TypeError(f"sdpa: `window` is {window!r}, expected (before, after)")
    before, after = window or (None, None)
    if dropout_p == 0:
        seed = None
    elif seed is None:
        seed = torch.randint(2**62, (), device=q.device)
    elif not isinstance(seed, Tensor):
        seed = torch.full((), seed, dtype=torch.int64, device=q.device)
    return _sdpa(
        *lowered(q, k, v),
        attn_mask,
        seed,
        dropout_p=dropout_p,
        is_causal=is_causal,
        scale=scale,
        bottom_right=bottom_right,
        before=before,
        after=after,
        softcap=softcap,
        sequences=None if sequences is None else sequences._handle,
        deterministic=deterministic or torch.are_deterministic_algorithms_enabled(),
    )[0]
