"""Each family computes the same patched as unpatched, on our kernels."""

import copy

import pytest
import tiny
import torch

import backfuse

ALWAYS = {"rms_norm", "add_rms_norm", "sdpa", "glu_linear", "linear_cross_entropy"}
MIXTURE = {"route", "permute_tokens", "grouped_matmul", "swiglu", "unpermute_tokens"}
HYBRID = {"rms_norm_rope", "gated_rms_norm"}
KERNELS = {
    "llama": {"rope"},
    "mistral": {"rope"},
    "qwen2": {"rope"},
    "qwen3": {"rms_norm_rope"},
    "qwen3_moe": {"rms_norm_rope"} | MIXTURE,
    "qwen2_5_vl": {"rope", "swiglu"},
    "qwen3_5": HYBRID,
    "qwen3_5_moe": HYBRID | MIXTURE,
    "qwen3_5_vision": HYBRID | {"rope", "layer_norm"},
    "qwen3_5_moe_vision": HYBRID | MIXTURE | {"rope", "layer_norm"},
    "gemma2": {"rope"},
    "gemma3": {"rms_norm_rope"},
    "gemma3_vision": {"rms_norm_rope"},
}
NO_OP = {"no fused op has the gated delta rule", "it has no gate", "the family siglip is not supported"}


@pytest.mark.parametrize("family", tiny.MODELS)
def test_a_padded_batch_gives_the_same_loss_and_gradients(family, device):
    plain = tiny.build(family, device)
    patched = copy.deepcopy(plain)
    report = backfuse.patch(patched)
    assert set(report.left.values()) <= NO_OP
    assert {"norm", "residual", "attention", "masks", "mlp", "loss"} <= set(report.patched.values())
    ran = tiny.assert_same_step(plain, patched, tiny.with_images(plain, device))
    assert ran.keys() >= ALWAYS | KERNELS[family]
    assert ran["sdpa"] == list(report.patched.values()).count("attention")


@pytest.mark.parametrize("family", ["llama", "qwen3", "gemma3"])
@pytest.mark.parametrize("autocast", [False, True])
def test_bf16_is_as_accurate_as_unpatched(family, autocast, device):
    exact = tiny.build(family, device)
    plain = copy.deepcopy(exact) if autocast else copy.deepcopy(exact).bfloat16()
    # Long enough for Hopper's attention kernel.
    batch = tiny.text(device, [range(200), range(70, 200), range(131)], tokens=200)
    ran = tiny.assert_as_accurate(exact, plain, tiny.patched_copy(plain), batch, autocast)
    assert ran.keys() >= {"sdpa", "glu_linear", "linear_cross_entropy"} | KERNELS[family]


@pytest.mark.parametrize("family", ["qwen3_moe", "qwen2_5_vl", "qwen3_5_moe_vision", "gemma2"])
@pytest.mark.parametrize("autocast", [False, True])
def test_the_other_layers_train_in_bf16(family, autocast, device):
    plain, patched = (model if autocast else model.bfloat16() for model in tiny.pair(family, device))
    batch = tiny.with_images(plain, device)
    with torch.autocast(device.type, torch.bfloat16, enabled=autocast):
        theirs, ours = plain(**batch).loss, patched(**batch).loss
    assert tiny.nodes(ours).keys() >= KERNELS[family]
    torch.testing.assert_close(ours.bfloat16(), theirs.bfloat16())
    assert all(each.isfinite().all() for each in tiny.gradients(patched, ours).values())


@pytest.mark.parametrize("family", ["qwen3_moe", "qwen3_5_moe_vision"])
def test_the_balancing_loss_is_added(family, device):
    plain, patched = tiny.pair(family, device)
    batch = tiny.padded(device) | {"output_router_logits": True}
    assert tiny.assert_same_step(plain, patched, batch)["linear_cross_entropy"] == 1
    theirs, ours = plain(**batch), patched(**batch)
    assert type(ours) is type(theirs)
    tiny.assert_near(ours.aux_loss, theirs.aux_loss)
    tiny.assert_near(torch.stack(ours.router_logits), torch.stack(theirs.router_logits))


def test_biases_and_scaled_rope_are_kept(device):
    rope = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 512}
    plain, patched = tiny.pair("llama", device, mlp_bias=True, attention_bias=True, rope_parameters=rope)
    assert tiny.assert_same_step(plain, patched, tiny.padded(device))["swiglu"] == 2


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointed_layers_run_again_in_backward(reentrant, device, attention_calls):
    plain, patched = tiny.pair("qwen3", device)
    patched.gradient_checkpointing_enable({"use_reentrant": reentrant})
    attention_calls.clear()
    tiny.assert_same_step(plain, patched, tiny.padded(device))
    assert len(attention_calls) == 4


@pytest.mark.parametrize("family", ["qwen3", "qwen3_moe", "gemma3"])
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
@pytest.mark.full
def test_it_compiles_to_one_graph(family, backend, device):
    torch.compiler.reset()
    plain, patched = tiny.pair(family, device)
    patched.compile(fullgraph=True, backend=backend)
    tiny.assert_same_step(plain, patched, tiny.padded(device))
    tiny.assert_same_step(plain, patched, tiny.text(device))
