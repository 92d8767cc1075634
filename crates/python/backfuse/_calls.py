"""The two ways into the native library."""

from collections.abc import Container, Sequence
from typing import Any

from torch import Tensor

from . import _native
from ._devices import home_of, in_plain_format


def run_forward(
    name: str,
    tensors: Sequence[Tensor | None],
    options: dict[str, Any],
    needs: int = 0,
    written: Container[int] = (),
) -> tuple[list[Tensor], _native.State | None, list[Tensor]]:
    """The results, the state, and the tensors that its backward must be given again.

    It runs on the first tensor's device, or without tensors on the option `device`.
    """
    if not tensors:
        home = home_of(options["device"])
    elif tensors[0] is None:
        raise TypeError(f"{name}: the first argument is None, expected a tensor")
    else:
        home = home_of(tensors[0].device)
    if home.is_npu:
        tensors = [in_plain_format(name, tensor, index in written) for index, tensor in enumerate(tensors)]
    return home.run(_native.forward, name, tuple(tensors), options, needs)


def run_backward(
    name: str,
    state: _native.State,
    saved: Sequence[Tensor],
    upstream: Sequence[Tensor | None],
    main_grad: Tensor | None = None,
) -> list[Tensor | None]:
    """The inputs' gradients, as far as there are any. `None` stands for zero on both sides."""
    for grad in upstream:
        if grad is not None:
            home, given = home_of(grad.device), (*upstream, main_grad)
            if home.is_npu:
                given = tuple(in_plain_format(name, tensor, tensor is main_grad) for tensor in given)
            return home.run(state.backward, tuple(saved), given)
    return []
