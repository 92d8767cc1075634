"""The ops under `torch.compile`."""

import pytest
import torch
from cases import CASES, differentiate, listed, upstream_for
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import backfuse as bf


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    with torch.compiler.config.patch(force_disable_caches=True):
        yield


def surrounded(case):
    """With arithmetic on both sides, whose buffers the compiler would like to reuse."""

    def function(*given):
        inputs = [each * 0.5 for each in given[: len(case.shapes)]]
        results = listed(case.ours(*inputs, *given[len(case.shapes) :]))
        return [result * 3 for result in results] + [each + 1 for each in inputs]

    return function


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.full)])
@pytest.mark.parametrize("name", CASES)
def test_each_op_compiles_whole(name, backend, device):
    function, (inputs, constants) = surrounded(CASES[name]), CASES[name].inputs(device)
    compiled = torch.compile(function, fullgraph=True, backend=backend)
    assert_close(differentiate(compiled, inputs, constants), differentiate(function, inputs, constants))


@pytest.mark.parametrize("mode", ["real", "fake"])
def test_a_traced_graph_computes_and_does_not_remember(mode, device):
    first, second = torch.randn(2, 4, 8, device=device)
    assert torch.equal(
        make_fx(lambda x: bf.rms_norm(x), tracing_mode=mode)(first)(second), bf.rms_norm(second)
    )


def layer(x, gain, table, cos, sin, target, count):
    normed, x = bf.add_rms_norm(x.tanh(), x, gain)
    heads = normed.unflatten(-1, (2, 16)).transpose(1, 2)
    attended = bf.sdpa(*bf.rope(heads, heads * 2, cos, sin), heads, is_causal=True)
    x = checkpoint(bf.swiglu, attended.transpose(1, 2).flatten(2).add(1), x, use_reentrant=False)
    return bf.linear_cross_entropy(bf.rms_norm(x, gain), table, target, divisor=count)


def layer_inputs(tokens, device):
    inputs = [
        torch.randn(shape, device=device, requires_grad=True) for shape in [(2, tokens, 32), 32, (50, 32)]
    ]
    target = torch.randint(50, (2, tokens), device=device)
    return inputs, [*bf.rope_tables(torch.arange(tokens, device=device), 16), target, 3 * tokens]


@pytest.mark.full
def test_a_layer_compiles_once_for_every_length(device):
    compiled = torch.compile(layer, fullgraph=True, dynamic=True)
    for tokens, stance in [(7, "default"), (70, "fail_on_recompile"), (9, "fail_on_recompile")]:
        inputs, constants = layer_inputs(tokens, device)
        with torch.compiler.set_stance(stance):
            results = differentiate(compiled, inputs, constants)
        assert_close(results, differentiate(layer, inputs, constants), rtol=1e-4, atol=1e-4)


def test_a_retained_compiled_graph_gives_its_gradients_again(device):
    [logits], [target] = CASES["cross_entropy"].inputs(device)
    loss = torch.compile(bf.cross_entropy, fullgraph=True, backend="aot_eager")(logits, target)
    first, second = (
        torch.autograd.grad(loss, logits, upstream_for([loss]), retain_graph=True) for _ in range(2)
    )
    assert_close(first, second)
    assert_close(list(first), differentiate(bf.cross_entropy, [logits], [target])[1])


def test_a_compiled_write_lands_and_dropout_is_drawn_anew(device):
    @torch.compile(fullgraph=True, backend="aot_eager")
    def step(total, ids, heads):
        bf.embed_grad_add(total, ids, heads[0, 0, :3] * 2)
        return bf.sdpa(heads, heads, heads, dropout_p=0.5)

    given = torch.zeros(4, 8, device=device), torch.tensor([1, 1, 3], device=device)
    heads = torch.ones(1, 1, 64, 8, device=device)
    assert not torch.equal(step(*given, heads), step(*given, heads))
    assert given[0][:, 0].tolist() == [0, 8, 0, 4]


@pytest.mark.full
def test_the_mode_that_uses_cuda_graphs_gives_the_same(device):
    compiled = torch.compile(layer, fullgraph=True, mode="reduce-overhead")
    for _ in range(4):
        inputs, constants = layer_inputs(70, device)
        expected = differentiate(layer, inputs, constants)
        assert_close(differentiate(compiled, inputs, constants), expected, rtol=1e-4, atol=1e-4)
