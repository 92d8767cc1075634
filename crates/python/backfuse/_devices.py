"""PyTorch's current stream, threads and allocator on each kind of device."""

import atexit
import functools
import importlib
import os
import sys
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from . import _native

T = TypeVar("T")
Axes = tuple[int, ...]
Empty = Callable[[Axes, Axes, torch.dtype], Tensor]
Alias = Callable[[Tensor, Axes, Axes, int], Tensor]
# The kind of device, its number, the device, its allocator's two calls, and a stream or a number of threads.
Place = tuple[str, int, torch.device, Empty, Alias, int]

# What the code that torch.compile writes allocates with. It skips the dispatcher, at a third of the cost.
_DIRECT: Any = torch._C._dynamo.guards

# CANN's NCHW, NHWC, ND and NCDHW, which lie in memory as their strides say. All others are tiled.
_PLAIN_NPU_FORMATS = (0, 1, 2, 30)
_ND = 2

_native.configure([site for site in sys.path if os.path.isabs(site)], torch._C.__file__)

# The accelerators that ops have run on, and the process that ran them.
_used: dict[torch.device, int] = {}


class Home:
    """A device, with the quickest calls for what an op must know of it."""

    def __init__(self, device: torch.device) -> None:
        kind, index = device.type, device.index or 0
        self.device, self.index, self.is_npu = device, index, kind == "npu"
        self.current: Callable[[], int] = lambda: index
        self.lane: Callable[[], int] = torch.get_num_threads
        allocator = _DIRECT._empty_strided_cpu, _DIRECT._reinterpret_tensor
        if kind == "cuda":
            self.current = torch._C._cuda_getDevice
            self.lane = functools.partial(torch._C._cuda_getCurrentRawStream, index)
            allocator = _DIRECT._empty_strided_cuda, _DIRECT._reinterpret_tensor
        elif kind == "npu":
            self.current = torch.get_device_module(kind).current_device
            self.lane = functools.partial(_npu_stream, index)
            allocator = self._empty_on_npu, alias
        if kind in ("cuda", "npu"):
            _used[device] = os.getpid()
        self.description = kind, index, device, *allocator

    def _empty_on_npu(self, shape: Axes, strides: Axes, dtype: torch.dtype) -> Tensor:
        tensor = torch.empty_strided(shape, strides, dtype=dtype, device=self.device)
        # In deterministic mode a new tensor is filled, through the task queue.
        flush_queue(self.device)
        return tensor

    def run(self, function: Callable[..., T], *arguments: Any) -> T:
        """Calls `function` with the place first. The current device stays what it was."""
        if self.current() == self.index:
            return function((*self.description, self.lane()), *arguments)
        with torch.get_device_module(self.device.type).device(self.index):
            return function((*self.description, self.lane()), *arguments)


home_of = functools.cache(Home)


def _npu_stream(index: int) -> int:
    """Empties torch_npu's task queue first, so that what we launch follows what PyTorch has queued."""
    stream: int = importlib.import_module("torch_npu")._C._npu_getCurrentRawStream(index)
    return stream


def flush_queue(device: torch.device) -> None:
    """For after work of PyTorch's in the middle of an op."""
    if device.type == "npu":
        _npu_stream(device.index)


def resolve(device: torch.device | str | int | None) -> torch.device:
    """With its number, and PyTorch's default for `None`."""
    return torch.empty(0, device=device).device


def in_plain_format(op: str, tensor: Tensor | None, is_written: bool) -> Tensor | None:
    """An NPU's tensor, or a copy of it if it lies in one of torch_npu's private formats."""
    npu = importlib.import_module("torch_npu")
    if tensor is None or tensor.device.type != "npu" or npu.get_npu_format(tensor) in _PLAIN_NPU_FORMATS:
        return tensor
    if is_written:
        raise ValueError(f"{op}: a tensor that it writes is in a private NPU format, expected ND")
    copy: Tensor = npu.npu_format_cast(tensor, _ND)
    return copy


def alias(tensor: Tensor, shape: Axes, strides: Axes, offset: int) -> Tensor:
    """Another tensor over the same memory, from `offset` elements further on."""
    return tensor.as_strided(shape, strides, tensor.storage_offset() + offset).detach()


def relay(empty: Empty, tensor: Tensor, strides: Axes) -> Tensor:
    """A copy with these strides, for a saved tensor that a hook has brought back with others."""
    copy = empty(tuple(tensor.shape), strides, tensor.dtype)
    once = tuple(slice(None) if stride else slice(1) for stride in strides)
    copy[once].copy_(tensor[once])
    flush_queue(copy.device)
    return copy


def synchronize(device: torch.device | str | int | None = None) -> None:
    """Waits for the current stream, and raises `IndexError` if an op has met a bad index.

    Without this, the error comes from a later op. By default it checks each accelerator that was used.
    """
    used = [each for each, process in list(_used.items()) if process == os.getpid()]
    for each in used if device is None else [resolve(device)]:
        home_of(each).run(_native.synchronize)


# A bad index in the last call has no later one to report it.
atexit.register(synchronize)
