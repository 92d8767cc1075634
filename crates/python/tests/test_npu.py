"""The route to an NPU: the library on the stand-in for CANN, and the glue on a mock of torch_npu."""

import ctypes
import math
import os
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
import torch
from cases import differentiate, rms, upstream_for
from torch.testing import assert_close

from backfuse import _calls, _devices, _native

HOME = Path(os.environ.get("ASCEND_HOME_PATH", "/"))
TO_DEVICE, TO_HOST = 1, 2


class StandIn:
    """Does what torch_npu does first. Its tensors call themselves the CPU's, but lie in the NPU's memory."""

    def __init__(self):
        self.acl, self.stream = ctypes.CDLL(str(next(HOME.rglob("libascendcl.so")))), ctypes.c_void_p()
        self.call("aclInit", None), self.call("aclrtSetDevice", 1)
        self.call("aclrtCreateStream", ctypes.byref(self.stream))
        self.place = "npu", 1, torch.device("cpu"), self.empty, _devices.alias, self.stream.value

    def call(self, name, *arguments):
        wide = [ctypes.c_size_t(each) if isinstance(each, int) else each for each in arguments]
        assert getattr(self.acl, name)(*wide) == 0

    def empty(self, shape, strides, dtype):
        address, size = ctypes.c_void_p(), math.prod(shape) * dtype.itemsize
        self.call("aclrtMalloc", ctypes.byref(address), size, 0)
        return torch.frombuffer((ctypes.c_char * size).from_address(address.value), dtype=dtype).view(shape)

    def copy(self, to, source, kind):
        self.call("aclrtSynchronizeStream", self.stream)
        self.call("aclrtMemcpy", to.data_ptr(), to.nbytes, source.data_ptr(), to.nbytes, kind)
        return to

    def upload(self, tensor):
        return self.copy(self.empty(tensor.shape, None, tensor.dtype), tensor, TO_DEVICE)

    def download(self, tensor):
        return self.copy(torch.empty_like(tensor), tensor, TO_HOST)


@pytest.mark.skipif(HOME.name != "stand-in", reason="needs the stand-in for CANN")
def test_ops_run_on_a_borrowed_stream_and_report_a_bad_id_later():
    npu, inputs = StandIn(), [torch.randn(shape, requires_grad=True) for shape in [(5, 32), 32]]
    x, weight = map(npu.upload, inputs)

    def norm():
        options = {"eps": 1e-6, "offset": 0.0, "mode": "llama"}
        return _native.forward(npu.place, "rms_norm", (x, weight), options, 0b11)

    [out], state, saved = norm()
    grads = state.backward(npu.place, tuple(saved), (npu.upload(*upstream_for([out])), None))[:2]
    assert_close(([npu.download(out)], list(map(npu.download, grads))), differentiate(rms, inputs))

    _native.forward(npu.place, "embedding", (x, npu.upload(torch.tensor([0, 5]))), {"padding_index": None}, 0)
    with pytest.raises(IndexError, match="row 1 has index 5"):
        for _ in range(2):
            npu.download(norm()[0][0])
    assert_close(npu.download(norm()[0][0]), rms(*inputs))
    _native.synchronize(npu.place)


def test_private_formats_are_cast_and_the_task_queue_is_emptied_before_a_launch(monkeypatch):
    mock, device = MagicMock(), MagicMock(type="npu", index=1)
    plain, tiled = (SimpleNamespace(device=device, format=format) for format in (2, 29))
    mock.get_npu_format = lambda tensor: tensor.format
    mock.npu.current_device.return_value = 0
    monkeypatch.setitem(sys.modules, "torch_npu", mock)
    monkeypatch.setattr(torch, "get_device_module", {"npu": mock.npu}.get)
    monkeypatch.setattr(_native, "forward", mock.forward)
    monkeypatch.setattr(_devices, "_used", {})

    _calls.run_forward("swiglu", [plain, tiled], {})
    steps = [name for name, _, _ in mock.mock_calls if name != "npu.current_device"]
    inside = ["npu.device().__enter__", "_C._npu_getCurrentRawStream", "forward", "npu.device().__exit__"]
    assert steps == ["npu_format_cast", "npu.device", *inside]
    assert mock.forward.call_args.args[2] == (plain, mock.npu_format_cast.return_value)
    with pytest.raises(ValueError, match="private NPU format"):
        _calls.run_forward("embed_grad_add", [tiled], {}, written=[0])
