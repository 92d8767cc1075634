"""Native state on its way through a compiled graph, which passes only tensors."""

from typing import Any

import torch
from torch import Tensor


def handle_for(state: object) -> Tensor:
    """A tensor whose storage keeps `state` alive, as its attribute of that name."""
    handle = torch.empty(1, dtype=torch.uint8, device="cpu")
    vars(handle.untyped_storage())["state"] = state
    return handle


def state_of(handle: Tensor) -> Any:
    attributes = vars(handle.untyped_storage())
    if "state" not in attributes:
        raise RuntimeError("a hook has copied a compiled op's handle; have it leave tensors on the CPU alone")
    return attributes["state"]
