"""Each op against PyTorch in float64."""

import pickle

import pytest
import torch
from cases import CASES, differentiate
from torch.testing import assert_close

import backfuse as bf

# Of a result's norm. A 16-bit result has been rounded up to four times on its way.
BOUNDS = {torch.float32: 2e-6, torch.bfloat16: 2 * 2**-7, torch.float16: 2 * 2**-10}


@pytest.mark.parametrize("strided", [False, True])
@pytest.mark.parametrize("dtype", BOUNDS, ids=str)
@pytest.mark.parametrize("name", CASES)
def test_results_and_gradients_match_float64(name, dtype, strided, device):
    case = CASES[name]
    inputs, constants = case.inputs(device, dtype, strided)
    before = [each.detach().clone() for each in (*inputs, *constants)]
    results, grads = differentiate(case.ours, inputs, constants)
    exact = differentiate(
        case.theirs, [each.detach().double().requires_grad_() for each in inputs], constants
    )
    for ours, theirs in zip(results + grads, exact[0] + exact[1], strict=True):
        assert ours.shape == theirs.shape and ours.device == device
        assert (ours.double() - theirs).norm() <= BOUNDS[dtype] * theirs.double().norm()
    assert all(map(torch.equal, before, (*inputs, *constants)))


@pytest.mark.parametrize("name", [name for name in CASES if len(CASES[name].shapes) > 1])
def test_a_frozen_input_leaves_the_others_gradients_as_they_are(name, device):
    inputs, constants = CASES[name].inputs(device)
    _, grads = differentiate(CASES[name].ours, inputs, constants)
    for index, (tracked, expected) in enumerate(zip(inputs, grads, strict=True)):
        given = [each if each is tracked else each.detach() for each in inputs]
        _, [grad] = differentiate(
            lambda _, given=given: CASES[name].ours(*given, *constants), [inputs[index]]
        )
        assert_close(grad, expected)


def test_no_tokens_give_empty_results_and_zero_gradients(device):
    x, weight = torch.ones(0, 8, device=device, requires_grad=True), torch.ones(8, device=device)
    [normed], grads = differentiate(bf.rms_norm, [x, weight.requires_grad_()])
    assert normed.shape == grads[0].shape == (0, 8) and not grads[1].any()
    assert bf.cross_entropy(x, torch.zeros(0, dtype=torch.int64, device=device)) == 0


def test_embed_grad_add_sums_in_float32(device):
    total, ids = torch.ones(9, 8, device=device), torch.full((1000,), 7, device=device)
    bf.embed_grad_add(total, ids, torch.ones(1000, 8, dtype=torch.bfloat16, device=device))
    assert total[:, 0].tolist() == [1] * 7 + [1001, 1]


def test_a_tied_weight_adds_both_its_gradients_into_a_main_gradient(device):
    table, ids = torch.eye(2, device=device, requires_grad=True), torch.tensor([0], device=device)
    total = torch.zeros(2, 2, device=device)
    bf.linear_cross_entropy(bf.embedding(table, ids, main_grad=total), table, ids, main_grad=total).backward()
    assert_close(total.cpu(), torch.tensor([[-0.537883, 0.268941], [0.268941, 0]]))
    assert table.grad is None and total._version > 0


def test_dropout_follows_pytorchs_seed_and_keeps_the_mean(device):
    q, v = torch.zeros(1, 2, 256, 8, device=device), torch.ones(1, 2, 256, 8, device=device)
    draws = []
    for seed in [1, 1, 2]:
        torch.manual_seed(seed)
        draws.append(bf.sdpa(q, q, v, dropout_p=0.5))
    assert torch.equal(draws[0], draws[1]) and not torch.equal(draws[0], draws[2])
    assert abs(draws[0].mean() - 1) < 0.02 < draws[0].std()
    assert torch.equal(*(bf.sdpa(q, q, v, dropout_p=0.5, seed=5) for _ in range(2)))


def test_sequences_survive_pickling(device):
    heads, sequences = torch.randn(1, 2, 6, 8, device=device), bf.Sequences([0, 2, 6], device=device)
    both = sequences, pickle.loads(pickle.dumps(sequences))
    assert torch.equal(*(bf.sdpa(heads, heads, heads, sequences=each) for each in both))


def test_the_gradient_from_a_softmax_is_that_of_the_loss(device):
    logits, target = torch.randn(5, 9, device=device, requires_grad=True), torch.arange(5, device=device)
    upstream = torch.randn(5, device=device)
    torch.nn.functional.cross_entropy(logits, target, reduction="none").backward(upstream)
    softmax = logits.detach().softmax(-1)
    assert_close(
        bf.cross_entropy_backward_from_softmax(softmax, target, upstream, dtype=torch.float32), logits.grad
    )


def test_rounding_takes_ties_to_even(device):
    halves = torch.tensor([0.5, 1.5, 2.5, -1.5], device=device)
    assert_close(bf.round_to_integers(halves, torch.int32), halves.round().int())


def test_tables_have_each_pairs_angle(device):
    positions = torch.arange(30, device=device).view(3, 2, 5)
    angles = (positions[..., None] / 4 * 100.0 ** -(torch.arange(6, device=device) / 6)).repeat(1, 1, 1, 2)
    cos, sin = bf.rope_tables(positions, 12, 100.0, scaling={"rope_type": "linear", "factor": 4})
    assert_close((cos, sin), (angles.cos(), angles.sin()))
    for interleaved, streams in [(False, [0, 0, 0, 1, 1, 2]), (True, [0, 1, 2, 0, 1, 0])]:
        merged = torch.stack([sin[stream, ..., pair] for pair, stream in enumerate(streams * 2)], -1)
        assert_close(bf.merge_rope_streams(cos, sin, [3, 2, 1], interleaved=interleaved)[1], merged)
    _, by_patch = bf.patch_rope_tables([(1, 2, 2)], 4, device=device)
    assert_close(by_patch.cpu(), torch.tensor([[0, 0], [0, 1], [1, 0], [1, 1.0]]).repeat(1, 2).sin())


@pytest.mark.parametrize("kind", ["llama3", "yarn"])
def test_scaled_tables_are_those_of_transformers(kind):
    from transformers import LlamaConfig
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    extra = {"low_freq_factor": 1.0, "high_freq_factor": 4.0} if kind == "llama3" else {"beta_fast": 8.0}
    scaling = {"rope_type": kind, "factor": 8.0, "original_max_position_embeddings": 256, **extra}
    config = LlamaConfig(
        head_dim=32, max_position_embeddings=2048, rope_parameters={**scaling, "rope_theta": 1e4}
    )
    frequencies, magnitude = ROPE_INIT_FUNCTIONS[kind](config)
    _, sin = bf.rope_tables(torch.tensor([3]), 32, scaling=scaling)
    assert_close(sin[0, :16], magnitude * (3 * frequencies).sin())


def test_adamw_follows_pytorchs_through_a_saved_state_and_keeps_small_updates(device):
    start = torch.randn(33, 7, device=device).bfloat16()
    ours, theirs = start.clone().requires_grad_(), start.double().requires_grad_()
    optimiser, reference = (
        bf.AdamW([ours], torch.tensor(1e-4, device=device)),
        torch.optim.AdamW([theirs], 1e-4),
    )
    for step in range(20):
        ours.grad = torch.randn_like(ours) + 1
        theirs.grad = ours.grad.double()
        optimiser.step(), reference.step()
        if step == 9:
            saved, optimiser = optimiser.state_dict(), bf.AdamW([ours])
            optimiser.load_state_dict(saved)
    assert_close(optimiser.state[ours]["master"], theirs.float())
    assert torch.equal(ours, optimiser.state[ours]["master"].bfloat16()) and ours._version == 20
