"""Threads on the CPU, and streams, graphs and memory on a GPU."""

import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from cases import CASES, differentiate
from torch.testing import assert_close

import backfuse as bf

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA card")


def busy_threads(work):
    """Those that ran for a tenth as long as the busiest."""

    def times():
        tasks = os.listdir("/proc/self/task")
        return {task: int(Path(f"/proc/self/task/{task}/schedstat").read_text().split()[0]) for task in tasks}

    before = times()
    work()
    spent = [after - before.get(task, 0) for task, after in times().items()]
    return sum(each > max(spent) / 10 for each in spent)


@pytest.mark.parametrize("threads", [1, 3])
def test_the_cpu_uses_as_many_threads_as_pytorch(threads):
    heads, usual = torch.randn(1, 8, 2048, 64), torch.get_num_threads()
    expected = bf.sdpa(heads, heads, heads)
    torch.set_num_threads(threads)
    try:
        assert busy_threads(lambda: [bf.sdpa(heads, heads, heads) for _ in range(3)]) == threads
        assert torch.equal(bf.sdpa(heads, heads, heads), expected)
    finally:
        torch.set_num_threads(usual)


def test_python_runs_beside_a_kernel():
    total, ids = torch.zeros(2**15, 64), torch.arange(2**15)
    rows, seen, stop = torch.ones_like(total), threading.Event(), threading.Event()
    values = total.numpy()

    def watch():
        # Only in the middle of a call is the first row ahead of the last.
        while not stop.is_set():
            if values[0, 0] > values[-1, 0]:
                seen.set()

    with ThreadPoolExecutor(1) as pool:
        pool.submit(watch)
        for _ in range(2000):
            if not seen.is_set():
                bf.embed_grad_add(total, ids, rows)
        stop.set()
    assert seen.is_set()


def test_threads_may_call_ops_at_once(device):
    given = [(case.ours, *case.inputs(device)) for case in CASES.values()]
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda call: differentiate(*call), given * 4))
    assert_close(results, [differentiate(*call) for call in given] * 4)


@needs_cuda
def test_ops_follow_the_current_stream():
    x, stream = torch.zeros(2048, 4096, device="cuda"), torch.cuda.Stream()
    bf.rms_norm(x), torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(10**8)
        assert bf.rms_norm(x.fill_(2), eps=0).eq(1).all()


@needs_cuda
def test_outputs_and_scratch_are_pytorchs():
    hidden, weight = (torch.randn(4096, 64, device="cuda") for _ in range(2))
    target = torch.zeros(4096, dtype=torch.int64, device="cuda")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    bf.linear_cross_entropy(hidden, weight, target)
    assert torch.cuda.max_memory_allocated() - before >= 4096 * 4096 * 4
    assert torch.cuda.memory_allocated() == before


@needs_cuda
@pytest.mark.parametrize(
    "name", [name for name in CASES if name not in ("sdpa, packed", "linear_cross_entropy")]
)
def test_a_cuda_graph_replays_forward_and_backward_on_new_values(name):
    case, graph, stream = CASES[name], torch.cuda.CUDAGraph(), torch.cuda.Stream()
    inputs, constants = case.inputs("cuda", torch.bfloat16)
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        differentiate(case.ours, inputs, constants)
        with torch.cuda.graph(graph, stream=stream):
            captured = differentiate(case.ours, inputs, constants)
        for _ in range(2):
            for each in inputs:
                each.detach().normal_()
            graph.replay()
            assert_close(captured, differentiate(case.ours, inputs, constants))


@needs_cuda
def test_a_cuda_graph_takes_sequences_made_before_it_and_draws_dropout_anew():
    heads, graph = torch.randn(1, 2, 200, 64, device="cuda").bfloat16(), torch.cuda.CUDAGraph()
    sequences = bf.Sequences([0, 70, 200], device="cuda")

    def attend(dropout_p):
        return bf.sdpa(heads, heads, heads, dropout_p=dropout_p, sequences=sequences)

    expected, _ = attend(0.0), attend(0.5)
    with torch.cuda.graph(graph):
        plain, dropped = attend(0.0), attend(0.5)
        with pytest.raises(ValueError, match="before the capture"):
            bf.Sequences([0, 200], device="cuda")
    graph.replay()
    first = dropped.clone()
    graph.replay()
    assert torch.equal(plain, expected) and not torch.equal(first, dropped)


@needs_cuda
def test_a_bad_id_in_the_last_call_is_reported_at_exit():
    script = "import torch, backfuse; x = torch.ones(1, 8).cuda(); backfuse.embedding(x, x.long())"
    assert (
        "has index 1" in subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr
    )
