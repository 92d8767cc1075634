"""Times the Python package's ops beside the peers, forward plus backward, all by the wall clock."""

import argparse
import json
import statistics
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from serve import DTYPES, prepare, set_up
from torch import Tensor
from workload import Function

import backfuse

ROUNDS = 9

# Inputs are rotated until this much has passed, so that none is still in a cache.
ROTATED_BYTES = 512 << 20
MOST_SETS = 64


def adding_into(main_grad: Tensor) -> Function:
    def add(ids: Tensor, out_grad: Tensor) -> Tensor:
        backfuse.embed_grad_add(main_grad, ids, out_grad)
        return ids

    return add


FUNCTIONS: dict[str, Function] = {
    "xent": backfuse.cross_entropy,
    "xent_unreduced": partial(backfuse.cross_entropy, reduction="none"),
    "linear_xent": backfuse.linear_cross_entropy,
    "linear_xent_half": backfuse.linear_cross_entropy,
    "norm": backfuse.rms_norm,
    "add_norm": backfuse.add_rms_norm,
    "rope": backfuse.rope,
    "norm_rope": lambda q, k, cos, sin, of_q, of_k: backfuse.rms_norm_rope(q, k, of_q, of_k, cos, sin),
    "swiglu": backfuse.swiglu,
    "sdpa": partial(backfuse.sdpa, is_causal=True),
    "sdpa_full": backfuse.sdpa,
}

# Each makes a function from the workload's state.
WITH_STATE: dict[str, Callable[[Tensor], Function]] = {
    "embed_grad_add": adding_into,
    "grouped_matmul": lambda offsets: lambda x, weight: backfuse.grouped_matmul(x, weight, offsets),
}

SMALL = """norm:512x1024 xent:64x32000 linear_xent:128x576x8192 rope:1x128x16x8x128 swiglu:512x3072
    add_norm:77x1000 norm_rope:1x77x16x8x128 sdpa:1x16x8x200x64"""
LARGE = {
    "cpu": """xent:1024x32000 linear_xent:1024x576x49152 norm:4096x4096 rope:2x2048x32x8x128
        swiglu:2048x11008 embed_grad_add:4096x49152x576 sdpa:1x8x8x1024x64""",
    "cuda": """xent:8192x128256 xent:4096x151936 xent:16384x32000 xent:8192x50257
        linear_xent:8192x4096x128256 linear_xent:16384x1024x151936 norm:32768x4096 norm:524288x128
        rope:4x4096x32x8x128 swiglu:16384x14336 embed_grad_add:32768x151936x4096
        grouped_matmul:128x65536x2048x1536 sdpa:4x32x8x4096x128 sdpa:16x16x8x512x128 sdpa:8x9x3x2048x64""",
}


def parse(row: str, dtype: str) -> dict[str, Any]:
    op, sizes = row.split(":")
    shape = [int(size) for size in sizes.split("x")]
    return {
        "op": op,
        "shape": shape,
        "dtype": dtype,
        "layout": "usual",
        "forward": False,
        "one_thread": False,
    }


def describe(job: dict[str, Any]) -> str:
    words = [job["layout"]] * (job["layout"] != "usual") + [
        key for key in ("forward", "one_thread") if job[key]
    ]
    return " ".join([f"{job['op']}:{'x'.join(map(str, job['shape']))}", job["dtype"], *words])


def measure(job: dict[str, Any], device: torch.device) -> dict[str, float]:
    workload = set_up(job, device)
    ours = FUNCTIONS.get(job["op"]) or WITH_STATE[job["op"]](workload.state)
    sets = min(-(-ROTATED_BYTES // sum(tensor.nbytes for tensor in workload.inputs())), MOST_SETS)
    peers = prepare(replace(workload, others={**workload.others, "backfuse": ours}), sets, device)
    rounds = [{name: peer.wall_ms() for name, peer in peers.items()} for _ in range(ROUNDS)]
    return {name: statistics.median(times[name] for times in rounds) for name in peers}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "rows", nargs="*", help="such as norm:512x1024 [default: large and small ones of each op]"
    )
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu", type=torch.device)
    parser.add_argument("--dtype", default="bf16", choices=DTYPES)
    parser.add_argument("--like", type=Path, help="take the cases from what `bench --json` wrote")
    arguments = parser.parse_args()
    rows = arguments.rows or [*LARGE[arguments.device.type].split(), *SMALL.split()]
    jobs = [parse(row, arguments.dtype) for row in rows]
    if arguments.like:
        timed = json.loads(arguments.like.read_text())["results"]
        jobs = [job for job in timed if job["op"] in FUNCTIONS | WITH_STATE]
    for job in jobs:
        times = measure(job, arguments.device)
        own = times.pop("backfuse")
        peers = ", ".join(f"{name} {time:.3f}" for name, time in times.items())
        print(f"{describe(job):<60} {own:8.3f} ms {min(times.values()) / own:5.2f}x   {peers}", flush=True)


if __name__ == "__main__":
    main()
