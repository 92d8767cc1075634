"""Embeddings, and making the integers that index them."""

import torch
from torch import Tensor

from ._op import Op
from ._signature import Form, Signature

_OPTIONS = {"padding_index": "int?"}

_embedding = Op(
    Signature(
        "embedding",
        ["table"],
        ["ids"],
        _OPTIONS,
        lambda table, ids, **_: [Form([*ids.shape, table.shape[-1]], table.dtype)],
        unread=["table"],
    )
)
_grad_add = Op(
    Signature(
        "embed_grad_add", [], ["main_grad", "ids", "out_grad"], _OPTIONS, lambda *_, **__: [], written=[0]
    )
)
_round = Op(
    Signature(
        "round_to_integers",
        [],
        ["input"],
        {"dtype": "ScalarType"},
        lambda input, dtype: [Form(input.shape, dtype)],
        differentiable_results=0,
    )
)


def embedding(
    table: Tensor, ids: Tensor, *, padding_index: int | None = None, main_grad: Tensor | None = None
) -> Tensor:
    """The rows of `table [vocabulary, width]` that `ids` name. Their gradient repeats bit for bit.

    Args:
        padding_index: The row that gets no gradient.
        main_grad: Backward adds the table's gradient into this, and not into `table.grad`.
    """
    return _embedding(table, ids, padding_index=padding_index, main_grad=main_grad)[0]


def embed_grad_add(
    main_grad: Tensor, ids: Tensor, out_grad: Tensor, *, padding_index: int | None = None
) -> None:
    """`main_grad[ids[t]] += out_grad[t]` for every token, summed in float32. A bad id changes nothing."""
    _grad_add(main_grad, ids, out_grad, padding_index=padding_index)


def round_to_integers(input: Tensor, dtype: torch.dtype = torch.int64) -> Tensor:
    """The nearest integers, with ties going to even. A NaN or an overflow is an error."""
    return _round(input.detach(), dtype=dtype)[0]
