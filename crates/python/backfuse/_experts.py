"""The parts of a mixture-of-experts layer. None of them waits for the device."""

import torch
from torch import Tensor

from ._autocast import lowered
from ._op import Op
from ._signature import Form, Order, Signature


def _grad_order(index: int, tensor: Tensor) -> Order:
    return [0, 2, 1] if index == 1 and tensor.stride(1) == 1 and tensor.stride(2) != 1 else None


_route = Op(
    Signature(
        "route",
        ["logits"],
        [],
        {"top_k": "int", "renormalise": "bool"},
        lambda logits, top_k, **_: [
            Form([*logits.shape[:-1], top_k], each) for each in (logits.dtype, torch.int32)
        ],
        read_results=[1],
    )
)
_dispatch = Op(
    Signature(
        "dispatch",
        [],
        ["chosen"],
        {"experts": "int"},
        lambda chosen, experts: [Form([experts], torch.int32), Form([chosen.numel()], torch.int32)],
        makes_object=True,
    )
)
_permute = Op(
    Signature(
        "permute_tokens",
        ["x"],
        [],
        {"dispatch": "Tensor", "rows": "SymInt"},
        lambda x, rows, **_: [Form([rows, x.shape[-1]], x.dtype)],
        unread=["x"],
    )
)
_grouped = Op(
    Signature(
        "grouped_matmul",
        ["x", "weight"],
        ["groups"],
        {"are_counts": "bool"},
        lambda x, weight, *_, **__: [Form([x.shape[0], weight.shape[-1]], x.dtype)],
        grad_order=_grad_order,
    )
)
_unpermute = Op(
    Signature(
        "unpermute_tokens",
        ["rows", "weights"],
        [],
        {"dispatch": "Tensor"},
        lambda rows, weights, **_: [Form([*weights.shape[:-1], rows.shape[-1]], rows.dtype)],
    )
)


class Dispatch:
    """Where each token's rows lie once they are sorted by expert, from its `chosen [.., top_k]` of `experts`.

    Attributes:
        offsets: Just past each expert's last row, for `grouped_matmul`.
        experts: Each row's expert, to look up a bias with.
    """

    offsets: Tensor
    experts: Tensor

    def __init__(self, chosen: Tensor, experts: int) -> None:
        self.offsets, self.experts, self._handle = _dispatch(chosen, experts=experts)


def _handle(op: str, dispatch: Dispatch) -> Tensor:
    if not isinstance(dispatch, Dispatch):
        raise TypeError(f"{op}: `dispatch` is of type {type(dispatch).__name__}, expected Dispatch")
    return dispatch._handle


def route(logits: Tensor, top_k: int, *, renormalise: bool = True) -> tuple[Tensor, Tensor]:
    """For `logits [.., experts]`: each token's weights `[.., top_k]`, and its experts, best first."""
    weights, chosen = _route(logits, top_k=top_k, renormalise=renormalise)
    return weights, chosen


def permute_tokens(x: Tensor, dispatch: Dispatch) -> Tensor:
    """Each token of `x [.., width]` once for each of its experts, sorted by expert: `[rows, width]`."""
    return _permute(x, dispatch=_handle("permute_tokens", dispatch), rows=dispatch.experts.shape[0])[0]


def grouped_matmul(
    x: Tensor, weight: Tensor, offsets: Tensor | None = None, *, counts: Tensor | None = None
) -> Tensor:
    """Each group of rows of `x [rows, K]` times its own matrix of `weight [groups, K, N]`.

    Give the `offsets` just past each group's last row, or the `counts` of its rows. Later rows give zeros.
    """
    if (offsets is None) == (counts is None):
        raise TypeError("grouped_matmul: give either `offsets` or `counts`")
    return _grouped(*lowered(x, weight), counts if offsets is None else offsets, are_counts=offsets is None)[
        0
    ]


def unpermute_tokens(rows: Tensor, weights: Tensor, dispatch: Dispatch) -> Tensor:
    """For each token, the sum of its sorted `rows`, each times one of its `weights [.., top_k]`."""
    return _unpermute(rows, weights, dispatch=_handle("unpermute_tokens", dispatch))[0]
