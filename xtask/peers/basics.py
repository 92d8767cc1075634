"""Products, arithmetic, and the cases that set the floors."""

import torch
from torch import Tensor
from torch.nn import functional
from workload import Maker, Workload


def matmul(make: Maker, rows: int, depth: int, cols: int) -> Workload:
    return Workload(
        lambda: [make.leaf(rows, depth), make.leaf(cols, depth)], functional.linear, compiles=False
    )


def linear(make: Maker, rows: int, depth: int, cols: int, rank: int) -> Workload:
    def inputs() -> list[Tensor]:
        return [
            make.leaf(rows, depth),
            make.fixed(cols, depth),
            make.leaf(rank, depth),
            make.leaf(cols, rank),
        ]

    def adapted(x: Tensor, weight: Tensor, a: Tensor, b: Tensor) -> Tensor:
        return functional.linear(x, weight) + functional.linear(functional.linear(x, a), b) * 0.37

    return Workload(inputs, adapted) if rank else matmul(make, rows, depth, cols)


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


def round(make: Maker, rows: int, width: int) -> Workload:
    return Workload(lambda: [make.fixed(rows, width) * 100], lambda x: x.round().long())


ALL = (matmul, linear, elementwise, round, autograd, copy, square)
