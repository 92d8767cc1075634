"""Bad input gives an ordinary exception that names it."""

import copy

import pytest
import torch

import backfuse as bf


def freed(x):
    whole = x.repeat(2, 1)
    part = whole[2:]
    whole.untyped_storage().resize_(0)
    return part


def heads(x):
    return [x[None, None]] * 3


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda x: bf.rms_norm(x, x[0, :3]), ValueError, r"rms_norm: `weight` is f32 \[3\].*shape \[8\]"),
        (lambda x: bf.rms_norm(x.double()), ValueError, "`x` is torch.float64"),
        (lambda x: bf.rms_norm([1.0]), TypeError, "`x` is of type list"),
        (lambda x: bf.rms_norm(None), TypeError, "is None"),
        (lambda x: bf.rms_norm(x.to("meta")), ValueError, "on meta"),
        (lambda x: bf.rms_norm(x, x[0].to("meta")), ValueError, "on meta"),
        (lambda x: bf.rms_norm(freed(x)), ValueError, "without plain memory"),
        (lambda x: bf.rms_norm(torch.complex(x, x).conj().imag), ValueError, "without plain memory"),
        (lambda x: bf.rms_norm(x.to_sparse()), RuntimeError, "storage"),
        (lambda x: bf.rms_norm(x, eps="small"), TypeError, "`eps` is 'small'"),
        (lambda x: bf.rms_norm(x, eps=-1), ValueError, "`eps` is -1"),
        (lambda x: bf.rms_norm(x, mode="gpt"), ValueError, '`mode` is "gpt", expected one of'),
        (lambda x: bf.swiglu(x, x.bfloat16()), ValueError, "`up` is bf16"),
        (lambda x: bf.swiglu(x, slope=2), ValueError, "`slope`"),
        (lambda x: bf.swiglu(x, x, interleaved=True), ValueError, "`up`"),
        (lambda x: bf.rope(x, x, x, None), TypeError, "`sin` is None"),
        (lambda x: bf.route(x, -1), ValueError, "`top_k` is -1"),
        (lambda x: bf.grouped_matmul(x, x[None]), TypeError, "either"),
        (lambda x: bf.sdpa(*heads(x), dropout_p=1.5), ValueError, "`dropout` is 1.5"),
        (lambda x: bf.sdpa(*heads(x), bottom_right=True), ValueError, "`is_causal`"),
        (lambda x: bf.sdpa(*heads(x), sequences=[0, 2]), TypeError, "expected Sequences"),
        (lambda x: bf.sdpa(*heads(x), window=3), TypeError, "`window` is 3"),
        (lambda x: bf.permute_tokens(x, None), TypeError, "expected Dispatch"),
        (lambda x: bf.permute_tokens(x, copy.deepcopy(bf.Dispatch(x.long(), 2))), ValueError, "a copy"),
        (
            lambda x: bf.embedding(x, x.long(), main_grad=x.clone().requires_grad_()),
            ValueError,
            "`main_grad`",
        ),
        (lambda x: bf.cross_entropy([1.0], x, overwrite_logits=True), TypeError, "`logits` is of type list"),
        (lambda x: bf.Sequences([0, 5, 2]), ValueError, "2 after 5"),
        (lambda x: bf.Sequences([0, -1]), ValueError, "`offsets`"),
        (lambda x: bf.rope_tables(x.long(), 8, scaling={"factor": 2}), ValueError, "factor"),
        (lambda x: bf.cross_entropy(x, x[:, 0].long(), group=0), TypeError, "`group`"),
        (lambda x: bf.rms_norm(x[:1].expand(2**44, 8)), RuntimeError, "(?i)memory"),
    ],
)
def test_bad_arguments_are_refused(call, kind, message, device):
    x = torch.ones(2, 8, device=device)
    with pytest.raises(kind, match=message):
        call(x)
    assert bf.rms_norm(x, eps=0).equal(x)


def test_a_bad_target_is_an_error_at_once_or_at_a_later_call(device):
    x, target = torch.zeros(2, 100, device=device), torch.tensor([0, 100], device=device)
    for later in [bf.synchronize, lambda: [bf.rms_norm(x).sum().item() for _ in range(3)]]:
        with pytest.raises(IndexError, match="row 1 has index 100"):
            assert bf.cross_entropy(x, target).isnan()
            later()
        assert bf.cross_entropy(x, target // 2).item() == pytest.approx(4.60517)
        bf.synchronize()
