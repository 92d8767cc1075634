"""Each benchmark as PyTorch and Liger-Kernel users would write it."""

import importlib.util
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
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


def hard_labels(make: Maker, rows: int, classes: int) -> Callable[[], list[Tensor]]:
    return lambda: [make.leaf(rows, classes), torch.randint(classes, (rows,), device=make.device)]


def xent(make: Maker, rows: int, classes: int, reduction: str = "mean") -> Workload:
    return Workload(
        hard_labels(make, rows, classes),
        lambda logits, target: functional.cross_entropy(logits, target, reduction=reduction),
        {"liger": partial(liger("liger_cross_entropy"), reduction=reduction)} if make.has_liger() else {},
    )


def xent_unreduced(make: Maker, rows: int, classes: int) -> Workload:
    return xent(make, rows, classes, "none")


def xent_options(make: Maker, rows: int, classes: int) -> Workload:
    weight = torch.randn(classes, device=make.device).exp()

    def plain(logits: Tensor, target: Tensor) -> Tensor:
        capped = 30 * torch.tanh(logits.float() / 30)
        predicted = capped.argmax(-1)
        z_loss = 0.01 * capped.logsumexp(-1).square().mean()
        loss = functional.cross_entropy(capped, target, weight, label_smoothing=0.1) + z_loss
        # Adding zeros keeps the compiler from dropping the extra outputs.
        return loss + 0 * (predicted == target).float().mean()

    def fused(logits: Tensor, target: Tensor) -> Any:
        options = {"label_smoothing": 0.1, "lse_square_scale": 0.01, "softcap": 30.0}
        extras = {"return_z_loss": True, "return_token_accuracy": True, "return_predicted_tokens": True}
        return liger("liger_cross_entropy")(logits, target, weight, **options, **extras).loss

    return Workload(hard_labels(make, rows, classes), plain, {"liger": fused} if make.has_liger() else {})


def xent_soft(make: Maker, rows: int, classes: int) -> Workload:
    return Workload(
        lambda: [make.leaf(rows, classes), make.fixed(rows, classes).exp() / classes],
        lambda logits, labels: functional.cross_entropy(logits, labels),
    )


def xent_softmax(make: Maker, rows: int, classes: int) -> Workload:
    return Workload(
        hard_labels(make, rows, classes),
        lambda logits, target: (functional.cross_entropy(logits, target), logits.detach().softmax(-1)),
    )


def output_layer(make: Maker, tokens: int, width: int, classes: int) -> list[Tensor]:
    weight = (make.fixed(classes, width) / width**0.5).requires_grad_()
    return [make.leaf(tokens, width), weight, torch.randint(classes, (tokens,), device=make.device)]


def linear_xent(make: Maker, tokens: int, width: int, classes: int) -> Workload:
    return Workload(
        partial(output_layer, make, tokens, width, classes),
        lambda hidden, weight, target: functional.cross_entropy(functional.linear(hidden, weight), target),
        {"liger": liger("liger_fused_linear_cross_entropy")} if make.has_liger() else {},
    )


def linear_xent_half(make: Maker, tokens: int, width: int, classes: int) -> Workload:
    def inputs() -> list[Tensor]:
        hidden, weight, target = output_layer(make, tokens, width, classes)
        target[torch.randperm(tokens)[: tokens // 2]] = -100
        return [hidden, weight, target]

    return replace(linear_xent(make, tokens, width, classes), inputs=inputs)


def log_probs(make: Maker, tokens: int, width: int, classes: int) -> Workload:
    def plain(hidden: Tensor, weight: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        logs = (functional.linear(hidden, weight).float() / 0.7).log_softmax(-1)
        return logs.gather(-1, target[:, None])[:, 0], -(logs.exp() * logs).sum(-1)

    return Workload(partial(output_layer, make, tokens, width, classes), plain)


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


LOSSES = (
    xent,
    xent_unreduced,
    xent_options,
    xent_soft,
    xent_softmax,
    linear_xent,
    linear_xent_half,
    log_probs,
)
OTHERS = (norm, rope, swiglu, sdpa, embed_grad_add, matmul, elementwise, autograd, copy, square)
WORKLOADS: dict[str, Callable[..., Workload]] = {workload.__name__: workload for workload in LOSSES + OTHERS}
