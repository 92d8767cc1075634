"""The ops as PyTorch's custom operators, which `torch.compile` can trace.

Besides its results, a forward gives a handle that carries its state and scratch to the one backward operator.
"""

import json
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ._calls import run_backward, run_forward
from ._handles import handle_for, state_of
from ._signature import Form, Signature

# A handle is made on the host, which a replay would skip.
_TAGS = (torch.Tag.cudagraph_unsafe,)

# Permissions to overwrite, which change no result. The compiler decides by itself what memory is reused.
_PERMISSIONS = ("in_place", "overwrite_logits")

_HANDLE = Form([1], torch.uint8)


def call(
    operator: Callable[..., Any],
    signature: Signature,
    tensors: Sequence[Tensor | None],
    options: dict[str, Any],
    needs: int,
) -> Sequence[Tensor]:
    if options.get("main_grad") is not None:
        raise ValueError(f"{signature.name}: `main_grad` cannot be used under torch.compile")
    values = [False if name in _PERMISSIONS else options[name] for name in signature.options]
    results: Sequence[Tensor] = operator(*tensors, *values, needs) or []
    return results if signature.makes_object else results[:-1]


def _empty(form: Form, device: torch.device | str) -> Tensor:
    order = form.order or range(len(form.shape))
    return torch.empty_permuted(form.shape, list(order), dtype=form.dtype, device=device)


def _conformed(tensor: Tensor, form: Form, others: Sequence[Tensor | None]) -> Tensor:
    """The compiler trusts that a result lies as its form says, and shares no memory."""
    start = tensor.untyped_storage().data_ptr()
    is_shared = any(other is not None and other.untyped_storage().data_ptr() == start for other in others)
    lies_right = (tensor.permute(*form.order) if form.order else tensor).is_contiguous()
    return tensor if lies_right and not is_shared else _empty(form, tensor.device).copy_(tensor)


def _read(signature: Signature, tensors: Sequence[Tensor | None], results: Sequence[Tensor]) -> list[Any]:
    """What backward may read of a call's tensors and results."""
    named = zip(signature.tensors, tensors, strict=True)
    read = [tensor for name, tensor in named if name not in signature.unread]
    return read + [results[index] for index in signature.read_results]


def register(signature: Signature) -> Callable[..., Any]:
    count = len(signature.tensors)

    def split(arguments: Sequence[Any]) -> tuple[Sequence[Any], dict[str, Any]]:
        return arguments[:count], dict(zip(signature.options, arguments[count:-1], strict=True))

    def forward(*arguments: Any) -> list[Tensor] | None:
        tensors, options = split(arguments)
        made, state, saved = run_forward(signature.name, tensors, options, arguments[-1], signature.written)
        if signature.written:
            return None
        results: list[Tensor] = []
        for tensor, form in zip(made, signature.results(*tensors, **options), strict=True):
            results.append(_conformed(tensor, form, [*tensors, *results]))
        if signature.makes_object:
            return [*results, handle_for(state)]
        # What the graph holds comes back through it, and the handle holds the rest.
        places = {id(tensor): place for place, tensor in enumerate(_read(signature, tensors, results))}
        unlisted = {id(tensor) for tensor in (*tensors, *results)} - places.keys()
        assert unlisted.isdisjoint(map(id, saved)), f"{signature.name} saves more than its signature says"
        return [*results, handle_for((signature.name, state, [places.get(id(each), each) for each in saved]))]

    def fake(*arguments: Any) -> list[Tensor] | None:
        tensors, options = split(arguments)
        results = [_empty(form, tensors[0].device) for form in signature.results(*tensors, **options)]
        return None if signature.written else [*results, _empty(_HANDLE, "cpu")]

    def keep(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
        ctx.save_for_backward(output[-1], *_read(signature, inputs[:count], output))
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*output[signature.differentiable_results :])
        ctx.count, wanted = len(inputs), [index for index in range(count) if inputs[-1] >> index & 1]
        ctx.sources = {index: index for index in wanted}
        ctx.sources.update(
            {to: of for to, of in signature.same_grads.items() if to in wanted and of in wanted}
        )
        computed = sorted(set(ctx.sources.values()))
        ctx.sizes = [size for index in computed for size in inputs[index].shape]
        ctx.forms = [
            (index, inputs[index].dim(), str(inputs[index].dtype), signature.grad_order(index, inputs[index]))
            for index in computed
        ]

    def differentiate(ctx: Any, upstream: Sequence[Tensor | None]) -> tuple[Tensor | None, ...]:
        (handle, *read), upstream = ctx.saved_tensors, list(upstream[:-1])
        if all(grad is None for grad in upstream):
            return (None,) * int(ctx.count)
        grads = _backward(handle, read, upstream, ctx.sizes, json.dumps(ctx.forms))
        by_index = {form[0]: grad for form, grad in zip(ctx.forms, grads, strict=True)}
        return tuple(by_index.get(ctx.sources.get(index)) for index in range(ctx.count))

    written = [signature.tensors[index] for index in signature.written]
    parameters = [
        f"Tensor(a!) {name}" if name in written else f"Tensor? {name}" for name in signature.tensors
    ]
    parameters += [f"{kind} {name}_option" for name, kind in signature.options.items()]
    schema = f"({', '.join(parameters)}, int needs) -> {'()' if written else 'Tensor[]'}"
    name = f"backfuse::{signature.name}"
    operator = torch.library.custom_op(name, forward, mutates_args=written, schema=schema, tags=_TAGS)
    operator.register_fake(fake)
    if signature.inputs:
        operator.register_autograd(differentiate, setup_context=keep)
    traced: Callable[..., Any] = getattr(torch.ops.backfuse, signature.name).default
    return traced


def _grad_forms(sizes: Sequence[int], forms: str) -> dict[int, Form]:
    remaining = iter(sizes)
    return {
        index: Form(
            [next(remaining) for _ in range(rank)], getattr(torch, dtype.removeprefix("torch.")), order
        )
        for index, rank, dtype, order in json.loads(forms)
    }


def _device(upstream: Sequence[Tensor | None]) -> torch.device:
    return next(grad.device for grad in upstream if grad is not None)


def _run_backward(
    handle: Tensor, read: list[Any], upstream: list[Tensor | None], sizes: list[int], forms: str
) -> list[Tensor]:
    name, state, sources = state_of(handle)
    saved = [read[source] if isinstance(source, int) else source for source in sources]
    made = run_backward(name, state, saved, upstream)
    grads: list[Tensor] = []
    for index, form in _grad_forms(sizes, forms).items():
        grad, others = made[index], [*read, *upstream, *grads]
        grads.append(
            _empty(form, _device(upstream)).zero_() if grad is None else _conformed(grad, form, others)
        )
    return grads


def _fake_backward(
    handle: Tensor, read: list[Any], upstream: list[Tensor | None], sizes: list[int], forms: str
) -> list[Tensor]:
    return [_empty(form, _device(upstream)) for form in _grad_forms(sizes, forms).values()]


_backward = torch.library.custom_op(
    "backfuse::backward",
    _run_backward,
    mutates_args=(),
    schema="(Tensor handle, Tensor?[] read, Tensor?[] upstream, SymInt[] sizes, str forms) -> Tensor[]",
    tags=_TAGS,
)
_backward.register_fake(_fake_backward)
