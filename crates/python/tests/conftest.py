import os

import pytest
import torch


@pytest.fixture
def device():
    """The one that `BACKFUSE_DEVICE` names, or else the first GPU or the CPU."""
    name = os.environ.get("BACKFUSE_DEVICE", "cuda" if torch.cuda.is_available() else "cpu")
    if name.startswith("ascend"):
        import torch_npu  # noqa: F401
    return torch.empty(0, device=name.replace("ascend", "npu")).device


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
