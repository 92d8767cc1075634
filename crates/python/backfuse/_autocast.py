"""The casts that autocast makes for PyTorch's own ops of each kind."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

FLOATS = (torch.float32, torch.bfloat16, torch.float16)


def is_autocasting(tensor: object) -> bool:
    # The first test is the quick one, and spares devices that have no autocast the second.
    is_on = torch._C._is_any_autocast_enabled()
    return bool(is_on and isinstance(tensor, Tensor) and torch.is_autocast_enabled(tensor.device.type))


def _is_float(tensor: object) -> bool:
    return isinstance(tensor, Tensor) and tensor.dtype in FLOATS


def lowered(*tensors: Any) -> Sequence[Any]:
    """For matrix products: all in autocast's dtype."""
    if not is_autocasting(tensors[0]):
        return tensors
    dtype = torch.get_autocast_dtype(tensors[0].device.type)
    return [tensor.to(dtype) if _is_float(tensor) else tensor for tensor in tensors]


def promoted(*tensors: Any) -> Sequence[Any]:
    """For ops on several tensors of one dtype: all in float32 if they differ."""
    if not is_autocasting(tensors[0]) or len({each.dtype for each in tensors if _is_float(each)}) < 2:
        return tensors
    return [tensor.float() if _is_float(tensor) else tensor for tensor in tensors]
