"""The ops under PyTorch's rules for graphs, saved tensors and writes."""

import gc
import weakref
from functools import partial

import pytest
import torch
from cases import CASES, differentiate, listed, upstream_for
from torch.multiprocessing.reductions import StorageWeakRef
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import backfuse as bf

every_case = pytest.mark.parametrize("case", CASES.values(), ids=list(CASES))


@every_case
def test_a_retained_graph_gives_its_gradients_again_and_a_freed_one_refuses(case, device):
    inputs, constants = case.inputs(device)
    _, once = differentiate(case.ours, inputs, constants)
    results = [each for each in listed(case.ours(*inputs, *constants)) if each.requires_grad]
    for retains in [True, True, False]:
        torch.autograd.backward(results, upstream_for(results), retain_graph=retains)
    assert_close([each.grad for each in inputs], [3 * grad for grad in once])
    with pytest.raises(RuntimeError, match="retain_graph"):
        torch.autograd.backward(results, upstream_for(results))


@every_case
def test_a_double_backward_is_an_error(case, device):
    with pytest.raises(RuntimeError, match="no double backward"):
        differentiate(case.ours, *case.inputs(device), create_graph=True)


@every_case
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradients_the_results_are_the_same(case, mode, device):
    inputs, constants = case.inputs(device)
    expected = listed(case.ours(*inputs, *constants))
    with mode():
        results = listed(case.ours(*(each.clone() for each in inputs), *constants))
    assert_close(results, expected)
    assert not any(result.requires_grad for result in results)


@every_case
def test_checkpointing_gives_the_same_gradients_and_frees_the_inputs(case, device):
    (inputs, constants), memory = case.inputs(device), []

    def layer(*given):
        copies = [each * 1 for each in given]
        memory.extend(StorageWeakRef(copy.untyped_storage()) for copy in copies)
        return tuple(listed(case.ours(*copies, *constants)))

    def checkpointed(*given):
        results = checkpoint(layer, *given, use_reentrant=False)
        assert all(each.expired() for each in memory)
        return results

    assert_close(differentiate(checkpointed, inputs), differentiate(layer, inputs))


@every_case
def test_saved_tensors_may_come_back_elsewhere_and_with_other_strides(case, device):
    inputs, constants = case.inputs(device, strided=True)
    expected = differentiate(case.ours, inputs, constants)

    def unpack(packed):
        values, place = packed
        return (
            torch.empty(values.numel() + 1, dtype=values.dtype, device=place)[1:]
            .view(values.shape)
            .copy_(values)
        )

    with torch.autograd.graph.saved_tensors_hooks(
        lambda saved: (saved.to("cpu", copy=True), saved.device), unpack
    ):
        assert_close(differentiate(case.ours, inputs, constants), expected)


@every_case
def test_a_write_before_backward_is_refused_or_harmless(case, device):
    leaves, constants = case.inputs(device)
    _, expected = differentiate(case.ours, leaves, constants)
    for index in range(len(leaves) + len(constants) + 2):
        given = [*(leaf * 1 for leaf in leaves), *(constant.clone() for constant in constants)]
        results = [each for each in listed(case.ours(*given)) if each.requires_grad]
        with torch.no_grad():
            (given + results * 2)[index].zero_()
        try:
            grads = torch.autograd.grad(results, leaves, upstream_for(results))
        except RuntimeError as error:
            assert "modified by an inplace operation" in str(error)
        else:
            assert_close(list(grads), expected)


def test_checkpointing_drops_what_forward_dropped(device):
    inputs, _ = CASES["sdpa"].inputs(device)
    attend = partial(bf.sdpa, dropout_p=0.5)
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        expected = differentiate(attend, inputs)
    assert_close(differentiate(partial(checkpoint, attend, use_reentrant=False), inputs), expected)


def test_results_may_be_written_in_place(device):
    x = torch.randn(2, 3, 8, device=device, requires_grad=True)
    _, [expected] = differentiate(bf.rms_norm, [x])
    assert_close(differentiate(lambda x: bf.rms_norm(x).mul_(2), [x])[1], [2 * expected])


def test_gradients_that_are_one_tensor_do_not_end_up_sharing_memory(device):
    for used in [0, 1]:
        x, residual = (torch.randn(2, 3, 8, device=device, requires_grad=True) for _ in range(2))
        upstream = torch.ones_like(x)
        bf.add_rms_norm(x, residual, None)[used].backward(upstream)
        assert len({each.data_ptr() for each in (x.grad, residual.grad, upstream)}) == 3
        assert torch.equal(x.grad, residual.grad)


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("overwrite_logits", [False, True])
def test_a_second_backward_after_an_in_place_scale_is_refused(reduction, overwrite_logits, device):
    [leaf], [target] = CASES["cross_entropy"].inputs(device)
    _, expected = differentiate(lambda x: bf.cross_entropy(x, target, reduction=reduction), [leaf])
    loss = bf.cross_entropy(
        leaf * 1, target, reduction=reduction, in_place=True, overwrite_logits=overwrite_logits
    )
    grads = torch.autograd.grad(loss, leaf, upstream_for([loss]), retain_graph=True)
    assert torch.equal(grads[0], expected[0])
    with pytest.raises(RuntimeError, match=r"in_place|inplace"):
        torch.autograd.grad(loss, leaf, upstream_for([loss]))


def test_overwritten_logits_are_refused_by_the_op_that_saved_them(device):
    leaf, target = torch.zeros(1, 3, device=device, requires_grad=True), torch.tensor([0], device=device)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        bf.cross_entropy(leaf.exp(), target, overwrite_logits=True).backward()
    bf.cross_entropy(leaf[:], target, overwrite_logits=True).backward()
    assert_close(leaf.grad.cpu(), torch.tensor([[-2, 1, 1]]) / 3)
    assert not leaf.any()


def test_writes_raise_the_version(device):
    total, ids = torch.zeros(4, 8, device=device), torch.tensor([1], device=device)
    bf.embed_grad_add(total[2:], ids, torch.ones(1, 8, device=device))
    assert total._version > 0 and total[3].all()

    (q, k), table = CASES["rope"].inputs(device)
    q, k, expected = q.detach(), k.detach(), bf.rope(q, k, *table)
    turned = bf.rope(q, k, *table, in_place=True)
    assert_close(turned, expected)
    assert turned[0].data_ptr() == q.data_ptr() and q._version > 0 and k._version > 0


def test_views_of_one_memory_are_seen_to_overlap(device):
    (q, _), table = CASES["rope"].inputs(device)
    q, expected = q.detach(), bf.rope(q, q[1:].expand_as(q), *table)[0]
    assert_close(bf.rope(q, q[:], *table, in_place=True), (expected, expected))


@pytest.mark.parametrize("name", ["rope", "sdpa, float mask", "cross_entropy, soft labels"])
def test_a_tensor_without_a_gradient_formula_must_not_need_one(name, device):
    inputs, constants = CASES[name].inputs(device)
    with pytest.raises(RuntimeError, match="has no gradient for"):
        CASES[name].ours(*inputs, *(each.requires_grad_() for each in constants))


def test_forward_mode_is_an_error(device):
    x = torch.ones(2, 8, device=device)
    with torch.autograd.forward_ad.dual_level(), pytest.raises(NotImplementedError):
        bf.rms_norm(torch.autograd.forward_ad.make_dual(x, x))


@every_case
def test_a_dropped_graph_is_freed_without_the_collector(case, device):
    leaves, constants = case.inputs(device)
    gc.disable()
    try:
        given = [leaf * 1 for leaf in leaves]
        results = listed(case.ours(*given, *constants))
        alive = [weakref.ref(each.untyped_storage()) for each in given + results]
        del given, results
        assert not any(each() is not None for each in alive)
    finally:
        gc.enable()


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("sdpa", torch.bfloat16),
        ("glu_linear", torch.bfloat16),
        ("grouped_matmul", torch.bfloat16),
        ("linear_cross_entropy", torch.bfloat16),
        ("add_rms_norm", torch.float32),
        ("swiglu", torch.float32),
        ("rope", torch.float32),
    ],
)
def test_autocast_lowers_products_and_promotes_the_rest(name, dtype, device):
    (first, *others), constants = CASES[name].inputs(device)
    inputs = [first.detach().bfloat16().requires_grad_(), *others]
    cast = differentiate(
        lambda *given: CASES[name].ours(*(each.to(dtype) for each in given), *constants), inputs
    )
    with torch.autocast(device.type, torch.bfloat16):
        assert_close(differentiate(CASES[name].ours, inputs, constants), cast)


def test_autocast_gives_the_loss_in_float32(device):
    [logits], [target] = CASES["cross_entropy"].inputs(device, torch.bfloat16)
    with torch.autocast(device.type, torch.bfloat16):
        assert_close(
            bf.cross_entropy(logits, target), torch.nn.functional.cross_entropy(logits.float(), target)
        )
