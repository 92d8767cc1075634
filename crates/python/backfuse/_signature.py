"""What PyTorch must know of an op without running it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

# A tensor's axes, from the one that is slowest in memory to the fastest. `None` is row-major.
Order = Sequence[int] | None


class Form(NamedTuple):
    """A tensor that is yet to be made."""

    shape: Sequence[int]
    dtype: torch.dtype
    order: Order = None


def like(tensor: Tensor, order: Order = None) -> Form:
    return Form(tensor.shape, tensor.dtype, order)


def row_major(index: int, tensor: Tensor) -> Order:
    return None


@dataclass
class Signature:
    name: str
    # The tensors that can have a gradient, and those that cannot.
    inputs: Sequence[str]
    constants: Sequence[str]
    # Each option's type, as in PyTorch's schemas.
    options: dict[str, str]
    # From the tensors, and the options by name.
    results: Callable[..., Sequence[Form]]
    differentiable_results: int = 1
    # The rest matters to the compiler, which frees and reuses whatever backward is not said to read.
    unread: Sequence[str] = ()
    read_results: Sequence[int] = ()
    # The tensors that it writes, by position.
    written: Sequence[int] = ()
    # How the gradient of the input at an index lies.
    grad_order: Callable[[int, Tensor], Order] = row_major
    # The inputs whose gradient is that of an earlier one.
    same_grads: dict[int, int] = field(default_factory=dict)
    # Whether it makes an object for later ops, whose handle is then its last result.
    makes_object: bool = False

    def __post_init__(self) -> None:
        self.tensors = (*self.inputs, *self.constants)
