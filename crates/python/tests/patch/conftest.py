import pytest
import torch

import backfuse

pytest.register_assert_rewrite("tiny")


@pytest.fixture(autouse=True)
def exact_convolutions():
    """cuDNN would round their inputs to TF32."""
    with torch.backends.cudnn.flags(enabled=False):
        yield


@pytest.fixture
def attention_calls(monkeypatch):
    """The mask and the options of each call of `sdpa`. Clear it after patching, whose trials call it too."""
    calls, sdpa = [], backfuse.sdpa

    def recorded(q, k, v, attn_mask=None, **options):
        calls.append({"mask": attn_mask, "sequences": None} | options)
        return sdpa(q, k, v, attn_mask, **options)

    monkeypatch.setattr(backfuse, "sdpa", recorded)
    return calls
