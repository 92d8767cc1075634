"""The losses, as PyTorch and Liger-Kernel users would write them."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from workload import Maker, Workload, liger


def hard_labels(make: Maker, rows: int, classes: int) -> Callable[[], list[Tensor]]:
    return lambda: [make.leaf(rows, classes), torch.randint(classes, (rows,), device=make.device)]


def xent(make: Maker, rows: int, classes: int, reduction: str = "mean") -> Workload:
    def fused(npu: Any, logits: Tensor, target: Tensor) -> Any:
        return npu.npu_cross_entropy_loss(logits, target, reduction=reduction)[0].squeeze(0)

    return Workload(
        hard_labels(make, rows, classes),
        lambda logits, target: functional.cross_entropy(logits, target, reduction=reduction),
        {"liger": partial(liger("liger_cross_entropy"), reduction=reduction)}
        if make.has_liger()
        else make.on_npu(fused),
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


def l1_loss(make: Maker, rows: int, width: int) -> Workload:
    return Workload(
        lambda: [make.leaf(rows, width), make.leaf(rows, width)],
        lambda x, target: functional.l1_loss(x, target),
    )


ALL = (
    xent,
    xent_unreduced,
    xent_options,
    xent_soft,
    xent_softmax,
    linear_xent,
    linear_xent_half,
    log_probs,
    l1_loss,
)
