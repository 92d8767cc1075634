"""Times the peers for `cargo xtask bench --peers`: one JSON request and one JSON answer a line."""

import importlib.metadata
import itertools
import json
import math
import os
import sys
import time
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import basics
import experts
import layers
import losses
import torch
from torch import Tensor
from torch.nn import functional
from workload import Function, Maker, Workload

WORKLOADS: dict[str, Callable[..., Workload]] = {
    workload.__name__: workload for workload in (*basics.ALL, *experts.ALL, *layers.ALL, *losses.ALL)
}
DTYPES = {"f32": torch.float32, "bf16": torch.bfloat16, "f16": torch.float16}
SAMPLE_MS = 20.0
ALL_THREADS = torch.get_num_threads()

# PyTorch takes many seconds for 16-bit products on some processors.
TIMED_ONCE_MS = 1000.0

# Below this, launching takes longer than the kernels, and the wall time is reported as well.
LAUNCH_BOUND_MS = 0.05


def as_tuple(outputs: Any) -> tuple[Tensor, ...]:
    return tuple(outputs) if isinstance(outputs, tuple | list) else (outputs,)


def tracked(tensors: Iterable[Tensor]) -> list[Tensor]:
    return [tensor for tensor in tensors if tensor.requires_grad]


def upstream_for(output: Tensor) -> Tensor:
    if output.dim() == 0:
        return torch.ones_like(output)
    return torch.empty_like(output).copy_(Maker(output.device, output.dtype).fixed(*output.shape))


def laid_out(tensor: Tensor, layout: str) -> Tensor:
    """The same values, lying as `bench --layout` says."""
    values = tensor.detach()
    if layout == "transposed":
        values = values.mT.contiguous().mT if values.dim() == 2 else values.contiguous()
    elif layout == "sliced":
        values = functional.pad(values.contiguous(), (1, 2))[..., 1:-2]
    return values.requires_grad_(tensor.requires_grad)


def after_a_copy(function: Function) -> Function:
    return lambda first, *others: function(first.clone(memory_format=torch.contiguous_format), *others)


def set_up(job: dict[str, Any], device: torch.device) -> Workload:
    """The workload of one of the benchmark's jobs. It also sets PyTorch's threads and gradient mode."""
    torch.set_num_threads(1 if job["one_thread"] else ALL_THREADS)
    torch.set_grad_enabled(not job["forward"])
    workload = WORKLOADS[job["op"]](Maker(device, DTYPES[job["dtype"]]), *job["shape"])
    plain = workload.inputs

    def inputs() -> list[Tensor]:
        first, *others = plain()
        return [laid_out(first, job["layout"]), *others]

    if job["layout"] == "sliced" and job["op"].startswith("sdpa") and device.type == "cuda":
        # PyTorch's kernels fault on unaligned heads, so their user must copy these first.
        others = {name: after_a_copy(function) for name, function in workload.others.items()}
        workload = replace(workload, eager=after_a_copy(workload.eager), others=others)
    return replace(workload, inputs=inputs)


class Peer:
    """One implementation, with inputs of its own, since Liger overwrites them."""

    def __init__(self, function: Function, make_inputs: Callable[[], list[Tensor]], sets: int) -> None:
        torch.manual_seed(0)
        self.function = function
        inputs = [make_inputs() for _ in range(sets)]
        self.device = inputs[0][0].device
        outputs = as_tuple(function(*inputs[0]))
        self.fingerprint = outputs[0].detach().flatten()[:4096].float().clone()
        upstream = [[upstream_for(out) for out in tracked(outputs)] for _ in inputs]
        del outputs
        self.sets = itertools.cycle(zip(inputs, upstream, strict=True))
        self.repeats = 1
        self.last_ms = 0.0
        for _ in range(3):
            self.repeats = min(math.ceil(SAMPLE_MS / self.wall_ms()), 2000)

    def step(self) -> None:
        inputs, upstream = next(self.sets)
        outputs = tracked(as_tuple(self.function(*inputs)))
        if outputs:
            torch.autograd.grad(outputs, tracked(inputs), upstream)

    def run(self, steps: int) -> None:
        for _ in range(steps):
            self.step()
        torch.get_device_module(self.device).synchronize(self.device)

    def wall_ms(self) -> float:
        if self.last_ms > TIMED_ONCE_MS and self.device.type == "cpu":
            return self.last_ms
        self.run(0 if self.last_ms > SAMPLE_MS else 1)
        start = time.perf_counter()
        self.run(self.repeats)
        self.last_ms = (time.perf_counter() - start) * 1e3 / self.repeats
        return self.last_ms

    def kernel_ms(self) -> float:
        """The sum of the kernels' own times, which forgives a peer its Python overhead."""
        self.run(1)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            self.run(self.repeats)
        total_us: float = sum(event.self_device_time_total for event in profile.key_averages())
        return total_us / 1e3 / self.repeats


def prepare(workload: Workload, sets: int, device: torch.device) -> dict[str, Peer]:
    functions = {"eager": workload.eager, **workload.others}
    if workload.compiles and device.type != "npu":
        torch.compiler.reset()
        functions["compile"] = torch.compile(workload.eager, dynamic=False)
    peers = {}
    for name, function in functions.items():
        try:
            peers[name] = Peer(function, workload.inputs, sets)
        except (RuntimeError, AssertionError) as error:
            # A peer may lack an op, a layout or the memory, which must not end the other rows' timing.
            print(f"{name} cannot run this case: {str(error)[:300]}")
    for peer in peers.values():
        torch.testing.assert_close(
            peer.fingerprint, next(iter(peers.values())).fingerprint, rtol=0.05, atol=0.05
        )
    return peers


def sample(peers: dict[str, Peer]) -> dict[str, float]:
    times = {}
    for name, peer in peers.items():
        on_gpu = peer.device.type == "cuda"
        times[name] = peer.kernel_ms() if on_gpu else peer.wall_ms()
        if on_gpu and times[name] < LAUNCH_BOUND_MS:
            times[f"{name} wall"] = peer.wall_ms()
        # OpenMP's threads spin for a while, and would slow whoever is timed next.
        time.sleep(0 if on_gpu else 0.03)
    return times


def describe(device: torch.device) -> str:
    installed = {dist.name.replace("_", "-"): dist.version for dist in importlib.metadata.distributions()}
    names = ("torch", "torch-npu" if device.type == "npu" else "liger-kernel")
    return ", ".join(f"{name} {installed.get(name, 'not installed')}" for name in names)


def main() -> None:
    # Libraries print too, so the answers get the real output to themselves.
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    if sys.argv[1].startswith("ascend"):
        # Importing it registers the device.
        importlib.import_module("torch_npu")
    device = torch.device(sys.argv[1].replace("ascend", "npu"))
    runtime = torch.get_device_module(device)
    runtime.set_device(device)
    release_memory = getattr(runtime, "empty_cache", lambda: None)
    peers: dict[str, Peer] = {}
    for line in sys.stdin:
        request = json.loads(line)
        answer: object = None
        if request["do"] == "describe":
            answer = describe(device)
        elif request["do"] == "prepare":
            peers.clear()
            release_memory()
            workload = set_up(request["job"], device)
            workload.compiles &= request["compiles"]
            peers = prepare(workload, request["sets"], device)
            del workload
            release_memory()
        else:
            answer = sample(peers)
        print(json.dumps(answer), file=answers, flush=True)


if __name__ == "__main__":
    main()
