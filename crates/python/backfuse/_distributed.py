"""The collectives that the native library asks of a process group."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ._devices import flush_queue


def name_of(group: Any) -> str | None:
    """A group goes by its name, since an operator takes no other objects."""
    if group is not None and not isinstance(group, dist.ProcessGroup):
        raise TypeError(f"`group` is of type {type(group).__name__}, expected a process group of this rank")
    return None if group is None else str(group.group_name)


class Group:
    def __init__(self, name: str) -> None:
        self._group = torch._C._distributed_c10d._resolve_process_group(name)  # type: ignore[arg-type]
        self.rank: int = self._group.rank()
        self.size: int = self._group.size()

    def all_gather(self, out: Tensor, own: Tensor) -> None:
        dist.all_gather(list(out.unbind()), own, group=self._group)
        flush_queue(out.device)

    def all_reduce(self, sums: Tensor) -> None:
        dist.all_reduce(sums, group=self._group)
        flush_queue(sums.device)
