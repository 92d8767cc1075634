"""Dense matrix products."""

import torch
from torch import Tensor

from ._autocast import lowered
from ._op import Op
from ._signature import Form, Order, Signature


def _results(a: Tensor, b: Tensor, **_: bool) -> list[Form]:
    batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])  # type: ignore[no-untyped-call]
    return [Form([*batch, *a.shape[-2:-1], b.shape[-1]], a.dtype)]


def _grad_order(index: int, tensor: Tensor) -> Order:
    return [1, 0] if index == 1 and tensor.dim() == 2 and tensor.stride(0) == 1 else None


_matmul = Op(Signature("matmul", ["a", "b"], [], {"allow_tf32": "bool"}, _results, grad_order=_grad_order))


def matmul(a: Tensor, b: Tensor, *, allow_tf32: bool = False) -> Tensor:
    """`a [.., M, K] @ b [.., K, N]`, summed in float32. On the CPU, threads change no bit."""
    return _matmul(*lowered(a, b), allow_tf32=allow_tf32)[0]
