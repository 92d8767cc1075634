"""The parts of a mixture-of-experts layer, as PyTorch users would write them."""

import torch
from torch import Tensor
from torch.nn import functional
from workload import Maker, Workload


def grouped_matmul(make: Maker, groups: int, rows: int, depth: int, cols: int) -> Workload:
    counts = torch.randint(groups, (rows,)).bincount(minlength=groups)
    sizes, offsets = counts.tolist(), counts.cumsum(0).int().to(make.device)

    def one_by_one(x: Tensor, weight: Tensor) -> Tensor:
        return torch.cat(
            [part @ matrix for part, matrix in zip(torch.split(x, sizes), weight.unbind(), strict=True)]
        )

    return Workload(
        lambda: [make.leaf(rows, depth), (make.fixed(groups, depth, cols) / depth**0.5).requires_grad_()],
        lambda x, weight: functional.grouped_mm(x, weight, offs=offsets),
        {"loop": one_by_one},
        compiles=False,
        state=offsets,
    )


def route(make: Maker, tokens: int, experts: int, top_k: int) -> Workload:
    def plain(logits: Tensor) -> tuple[Tensor, Tensor]:
        best, chosen = logits.topk(top_k)
        return best.float().softmax(-1).to(logits.dtype), chosen

    return Workload(lambda: [make.leaf(tokens, experts)], plain)


def dispatch(make: Maker, tokens: int, experts: int, top_k: int, width: int) -> Workload:
    def inputs() -> list[Tensor]:
        chosen = torch.randint(experts, (tokens * top_k,), device=make.device, dtype=torch.int32)
        return [make.leaf(tokens, width), make.leaf(tokens * top_k, width), make.leaf(tokens, top_k), chosen]

    def plain(x: Tensor, rows: Tensor, weights: Tensor, chosen: Tensor) -> tuple[Tensor, ...]:
        in_order, slots = chosen.sort(stable=True)
        offsets = torch.searchsorted(
            in_order, torch.arange(experts, device=make.device, dtype=torch.int32), right=True
        )
        places = torch.empty_like(slots).scatter_(0, slots, torch.arange(len(slots), device=make.device))
        summed = (rows.index_select(0, places).view(tokens, top_k, width) * weights[..., None]).sum(1)
        return x.index_select(0, slots // top_k), summed, offsets

    return Workload(inputs, plain)


ALL = (grouped_matmul, route, dispatch)
