"""Training under transformers' Trainer."""

import os
import subprocess
import sys

import pytest
import train

SMOL = pytest.param("HuggingFaceTB/SmolLM2-135M", marks=[pytest.mark.download, pytest.mark.full])


@pytest.mark.parametrize("name", ["tiny", SMOL])
def test_one_process_trains_as_unpatched(name, device):
    train.assert_trains_alike(name, on_cpu=device.type == "cpu")


@pytest.mark.parametrize("name", [pytest.param("tiny", marks=pytest.mark.full), SMOL])
def test_two_processes_train_as_unpatched(name):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    environment = os.environ | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    command = [*torchrun, *rendezvous, train.__file__, name]
    run = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert run.returncode == 0, run.stdout + run.stderr
