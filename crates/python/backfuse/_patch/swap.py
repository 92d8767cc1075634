"""A swap, and how one layer gets it.

The layer's class becomes a subclass of the same name. Unlike a `forward` set on the instance, that
follows the layer into copies and replicas, and stays inside transformers' checkpointing.
"""

import functools
import inspect
from abc import ABC, abstractmethod
from dataclasses import dataclass
from types import MethodType
from typing import Any, ClassVar

from torch import Tensor, nn
from torch.nn.modules import module as torch_module

from .._autocast import FLOATS

Arguments = dict[str, Any]
# An `nn.Module`, whose attributes depend on the family.
Layer = Any

DEVICES = ("cpu", "cuda", "npu")


@dataclass
class Trial:
    """Calls on which a swap must agree with the layer, once small `parts` replace the layer's own."""

    parts: dict[str, Any]
    calls: list[tuple[Tensor | None, Arguments]]
    attention: str = "eager"


@dataclass(frozen=True)
class Swap(ABC):
    """A fused `forward` for one sort of layer."""

    kind: ClassVar[str]
    # What the layer's `forward` may name after its input. `None` if the swap hands everything on.
    parameters: ClassVar[tuple[str, ...] | None] = ()

    @abstractmethod
    def forward(self, layer: Layer, x: Tensor, given: Arguments) -> Any:
        """The result, or `None` to run the layer's own code on `x` and what `given` then holds."""

    @abstractmethod
    def trial(self, layer: Layer) -> Trial: ...

    def fitted(self, layer: Layer) -> "Swap":
        """The swap, with what it has to learn from the installed version of the layer."""
        return self

    def obstacle(self, layer: Layer) -> str | None:
        """Why this layer cannot have the swap."""
        return None


def supported(*tensors: Tensor) -> bool:
    """Whether the ops take these. A subclass, such as a sharded or quantised tensor, has its own rules."""
    return all(
        type(tensor) in (Tensor, nn.Parameter) and tensor.dtype in FLOATS and tensor.device.type in DEVICES
        for tensor in tensors
    )


def unobserved(layer: Layer) -> bool:
    """Whether a call may be skipped. Offloading and sharding fetch a layer's weights in its hooks."""
    return not (
        "forward" in layer.__dict__
        or layer._forward_pre_hooks
        or layer._forward_hooks
        or layer._backward_pre_hooks
        or layer._backward_hooks
        or torch_module._global_forward_pre_hooks
        or torch_module._global_forward_hooks
    )


def plain_linear(layer: Layer) -> bool:
    return type(layer) is nn.Linear and unobserved(layer) and supported(layer.weight)


def swap_of(layer: Layer) -> Swap | None:
    # From the class, since wrappers answer for the attributes of what they wrap.
    return getattr(type(layer), "_backfuse_swap", None)


def parameter_names(base: Any) -> tuple[str, ...]:
    """The named parameters of `forward`, after `self`."""
    parameters = inspect.signature(base.forward).parameters.values()
    return tuple(each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD)[1:]


@functools.cache
def swapped_class(base: Any, swap: Swap) -> type[nn.Module]:
    names = parameter_names(base)

    # The Trainer and `generate` choose what to pass by the signature.
    @functools.wraps(base.forward)
    def forward(self: Layer, *args: Any, **kwargs: Any) -> Any:
        given = dict(zip(names, args))  # noqa: B905
        if len(args) > len(names) or any(name in kwargs for name in given):
            return base.forward(self, *args, **kwargs)
        given.update(kwargs)
        x = given.pop(names[0], None)
        result = swap.forward(self, x, given)
        return base.forward(self, x, **given) if result is None else result

    # Pickle would look the class up by its name, and find the base.
    def reduce(self: Layer, _protocol: int) -> tuple[Any, ...]:
        return blank, (base, swap), self.__getstate__()

    members = {"forward": forward, "__reduce_ex__": reduce, "_backfuse_swap": swap}
    identity = {name: getattr(base, name) for name in ("__module__", "__qualname__", "__doc__")}
    return type(base.__name__, (base,), members | identity)


def blank(base: Any, swap: Swap) -> nn.Module:
    return object.__new__(swapped_class(base, swap))


def forward_slot(layer: Layer) -> str:
    """The attribute that holds the layer's own code: accelerate's hooks move it."""
    return "_old_forward" if "_hf_hook" in vars(layer) else "forward"


def install(layer: Layer, swap: Swap) -> None:
    layer.__class__ = swapped_class(layer.__class__, swap)
    if (slot := forward_slot(layer)) in vars(layer):
        setattr(layer, slot, MethodType(type(layer).forward, layer))
