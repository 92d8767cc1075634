"""An op of the native library as a PyTorch function, eager or compiled."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from . import _compiled
from ._calls import run_backward, run_forward
from ._handles import handle_for
from ._signature import Signature


def _is_traced() -> bool:
    """`make_fx` and fake tensors see only operators, and would take a native result for a constant."""
    keys = torch._C._TorchDispatchModeKey
    return any(torch._C._get_dispatch_mode(key) is not None for key in (keys.PROXY, keys.FAKE))


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, call: tuple[Signature, dict[str, Any], int], *tensors: Tensor | None
    ) -> tuple[Tensor, ...]:
        signature, options, needs = call
        main_grad = options.get("main_grad")
        if main_grad is not None and getattr(main_grad, "requires_grad", True):
            raise ValueError(f"{signature.name}: `main_grad` must be a tensor that needs no gradient itself")
        results, state, saved = run_forward(signature.name, tensors, options, needs, signature.written)
        if signature.makes_object:
            return (*results, handle_for(state))
        ctx.kept = signature.name, state, main_grad, len(tensors)
        ctx.save_for_backward(*saved)
        ctx.set_materialize_grads(False)
        if len(results) > signature.differentiable_results:
            ctx.mark_non_differentiable(*results[signature.differentiable_results :])
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        name, state, main_grad, count = ctx.kept
        if torch.is_grad_enabled():
            raise RuntimeError(f"{name} has no double backward; leave `create_graph` off")
        grads = run_backward(name, state, ctx.saved_tensors, upstream, main_grad)
        # PyTorch ignores a `None` too many.
        return (None, *grads, *(None,) * count)


class Op:
    def __init__(self, signature: Signature) -> None:
        self.signature = signature
        # A class of its own gives the graph's node the op's name.
        self.node: Any = type(signature.name, (_Node,), {})
        self.compiled = _compiled.register(signature)

    def __call__(self, *tensors: Tensor | None, **options: Any) -> Sequence[Tensor]:
        signature, needs, is_tracking = self.signature, 0, torch.is_grad_enabled()
        for index, tensor in enumerate(tensors):
            if tensor is None:
                continue
            if not isinstance(tensor, Tensor):
                name, got = signature.tensors[index], type(tensor).__name__
                raise TypeError(f"{signature.name}: `{name}` is of type {got}, expected a tensor")
            if is_tracking and tensor.requires_grad:
                if index >= len(signature.inputs):
                    name = signature.tensors[index]
                    raise RuntimeError(f"{signature.name} has no gradient for `{name}`; detach it")
                needs |= 1 << index
        if torch.compiler.is_compiling() or (torch._C._len_torch_dispatch_stack() and _is_traced()):
            return _compiled.call(self.compiled, signature, tensors, options, needs)
        results: Sequence[Tensor] = self.node.apply((signature, options, needs), *tensors)
        return results
