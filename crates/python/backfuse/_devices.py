"""PyTorch's current stream, threads and allocator on each kind of device."""

import atexit
import functools
import importlib
import os
import sys
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from . import _native

T = TypeVar("T")
Empty = Callable[[Sequence[int], torch.dtype], Tensor]
# The kind of device, its number, the device, its allocator, and a stream or a number of threads.
Place = tuple[str, int, torch.device, Empty, int]

# CANN's NCHW, NHWC, ND and NCDHW, which lie in memory as their strides say. All others are tiled.
_PLAIN_NPU_FORMATS = (0, 1, 2, 30)
_ND = 2

_native.configure([site for site in sys.path if os.path.isabs(site)], torch._C.__file__)

# The accelerators that ops have run on, and the process that ran them.
_used: dict[torch.device, int] = {}


@functools.cache
def _describe(device: torch.device) -> tuple[str, int, torch.device, Empty]:
    def empty(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=device)

    def empty_on_npu(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        tensor = empty(shape, dtype)
        # In deterministic mode a new tensor is filled, through the task queue.
        flush_queue(device)
        return tensor

    if device.type in ("cuda", "npu"):
        _used[device] = os.getpid()
    return device.type, device.index or 0, device, empty_on_npu if device.type == "npu" else empty


def _npu_stream(index: int) -> int:
    """Empties torch_npu's task queue first, so that what we launch follows what PyTorch has queued."""
    stream: int = importlib.import_module("torch_npu")._C._npu_getCurrentRawStream(index)
    return stream


def flush_queue(device: torch.device) -> None:
    """For after work of PyTorch's in the middle of an op."""
    if device.type == "npu":
        _npu_stream(device.index)


def run_on(device: torch.device, function: Callable[..., T], *arguments: Any) -> T:
    """Calls `function` with the place for `device` first. The current device stays what it was."""
    description = kind, index, _, _ = _describe(device)
    if kind not in ("cuda", "npu"):
        return function((*description, torch.get_num_threads()), *arguments)
    module = getattr(torch, kind)
    if module.current_device() != index:
        with module.device(index):
            return run_on(device, function, *arguments)
    stream = torch._C._cuda_getCurrentRawStream(index) if kind == "cuda" else _npu_stream(index)
    return function((*description, stream), *arguments)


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


def relay(empty: Empty, tensor: Tensor, strides: Sequence[int], span: int) -> Tensor:
    """A copy with these strides, for a saved tensor that a hook has brought back with others."""
    copy = empty([span], tensor.dtype).as_strided(tensor.shape, strides)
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
        run_on(each, _native.check, True)


# A bad index in the last call has no later one to report it.
atexit.register(synchronize)
