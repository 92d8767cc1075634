"""Each benchmark as PyTorch and Liger-Kernel users would write it."""

import importlib.util
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

Function = Callable[..., Any]


@dataclass
class Maker:
    """Makes random inputs."""

    device: torch.device
    dtype: torch.dtype

    def fixed(self, *shape: int) -> Tensor:
        return torch.randn(shape, device=self.device, dtype=self.dtype)

    def leaf(self, *shape: int) -> Tensor:
        return self.fixed(*shape).requires_grad_()

    def heads(self, batch: int, heads: int, tokens: int, size: int) -> Tensor:
        """Laid out token by token, as after a projection."""
        return self.fixed(batch, tokens, heads, size).transpose(1, 2).requires_grad_()

    def has_liger(self) -> bool:
        return self.device.type == "cuda" and importlib.util.find_spec("liger_kernel") is not None


@dataclass
class Workload:
    """Implementations of one function, the first being plain PyTorch."""

    inputs: Callable[[], list[Tensor]]
    eager: Function
    others: Mapping[str, Function] = field(default_factory=dict)
    compiles: bool = True


def liger(name: str) -> Any:
    return getattr(importlib.import_module("liger_kernel.transformers.functional"), name)


def xent(make: Maker, rows: int, classes: int) -> Workload:
    def inputs() -> list[Tensor]:
        return [make.leaf(rows, classes), torch.randint(classes, (rows,), device=make.device)]

    others = {"liger": liger("liger_cross_entropy")} if make.has_liger() else {}
    return Workload(inputs, lambda logits, target: functional.cross_entropy(logits, target), others)


def norm(make: Maker, rows: int, width: int) -> Workload:
    others = {"liger": partial(liger("liger_rms_norm"), eps=1e-6)} if make.has_liger() else {}
    return Workload(
        lambda: [make.leaf(rows, width), make.leaf(width)],
        lambda x, weight: functional.rms_norm(x, (width,), weight, 1e-6),
        others,
    )


def rope(make: Maker, batch: int, tokens: int, q_heads: int, k_heads: int, size: int) -> Workload:
    def inputs() -> list[Tensor]:
        angles = make.fixed(1, tokens, size // 2).repeat(1, 1, 2)
        q, k = (make.heads(batch, heads, tokens, size) for heads in (q_heads, k_heads))
        return [q, k, angles.cos(), angles.sin()]

    def rotate(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
        half = size // 2
        return tuple(x * cos + torch.cat((-x[..., half:], x[..., :half]), -1) * sin for x in (q, k))

    return Workload(inputs, rotate, {"liger": liger("liger_rope")} if make.has_liger() else {})


def swiglu(make: Maker, rows: int, width: int) -> Workload:
    return Workload(
        lambda: [make.leaf(rows, width), make.leaf(rows, width)],
        lambda gate, up: functional.silu(gate) * up,
        {"liger": liger("liger_swiglu")} if make.has_liger() else {},
    )


def sdpa(make: Maker, batch: int, heads: int, key_heads: int, tokens: int, size: int) -> Workload:
    attend = partial(functional.scaled_dot_product_attention, is_causal=True, enable_gqa=True)

    def attend_with(backend: SDPBackend, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        with sdpa_kernel(backend):
            return attend(q, k, v)

    backends = {"flash2": SDPBackend.FLASH_ATTENTION, "cudnn": SDPBackend.CUDNN_ATTENTION}
    on_tensor_cores = make.device.type == "cuda" and make.dtype != torch.float32
    return Workload(
        lambda: [make.heads(batch, count, tokens, size) for count in (heads, key_heads, key_heads)],
        attend,
        {name: partial(attend_with, backend) for name, backend in backends.items() if on_tensor_cores},
    )


def embed_grad_add(make: Maker, tokens: int, vocabulary: int, width: int) -> Workload:
    table = make.fixed(vocabulary, width)
    main_grad = torch.zeros_like(table, dtype=torch.float32)

    def inputs() -> list[Tensor]:
        zipf = (vocabulary + 1) ** torch.rand(tokens, device=make.device, dtype=torch.float64)
        return [zipf.long() - 1, make.fixed(tokens, width)]

    def look_up_and_add(ids: Tensor, out_grad: Tensor) -> Tensor:
        main_grad.index_add_(0, ids, out_grad.float())
        return functional.embedding(ids, table)

    return Workload(inputs, look_up_and_add)


def matmul(make: Maker, rows: int, depth: int, cols: int) -> Workload:
    return Workload(
        lambda: [make.leaf(rows, depth), make.leaf(cols, depth)], functional.linear, compiles=False
    )


def elementwise(make: Maker, rows: int, width: int) -> Workload:
    return Workload(lambda: [make.leaf(rows, width), make.leaf(rows, width)], lambda a, b: a * b)


def autograd(make: Maker, ops: int, elements: int) -> Workload:
    def inputs() -> list[Tensor]:
        return [torch.full((elements,), value, requires_grad=True) for value in (0.999, 0.001)]

    def chain(a: Tensor, b: Tensor) -> Tensor:
        y = a
        for _ in range(ops // 2):
            y = y * a + b
        return y.sum()

    return Workload(inputs, chain, compiles=False)


def copy(make: Maker, count: int) -> Workload:
    return Workload(lambda: [make.fixed(count)], torch.clone, {"scale": lambda x: x * 1.0}, compiles=False)


def square(make: Maker, side: int) -> Workload:
    return Workload(
        lambda: [make.fixed(side, side), make.fixed(side, side)], functional.linear, compiles=False
    )


WORKLOADS: dict[str, Callable[..., Workload]] = {
    workload.__name__: workload
    for workload in (
        xent,
        norm,
        rope,
        swiglu,
        sdpa,
        embed_grad_add,
        matmul,
        elementwise,
        autograd,
        copy,
        square,
    )
}
