"""What patching touches, what it leaves, and what a patched model survives."""

import copy
import functools
import inspect
import pickle
from types import MethodType

import accelerate
import pytest
import tiny
import torch
import transformers as hf
from transformers.models.llama import modeling_llama as llama

import backfuse


def classes(model):
    return [type(layer) for layer in model.modules()]


def test_nothing_else_changes(device):
    model = tiny.build("llama", device)
    other = type(model)(model.config).to(device)
    config, state, members = model.config.to_dict(), model.state_dict(), dict(vars(llama))
    signature, random = inspect.signature(model.forward), torch.get_rng_state()
    backfuse.patch(model)
    assert torch.equal(torch.get_rng_state(), random)
    assert (model.config.to_dict(), vars(llama), inspect.signature(model.forward)) == (
        config,
        members,
        signature,
    )
    assert {name: each.data_ptr() for name, each in model.state_dict().items()} == {
        name: each.data_ptr() for name, each in state.items()
    }
    assert not tiny.nodes(other(**tiny.padded(device)).loss).keys() & {"rms_norm", "sdpa", "glu_linear"}


def test_a_second_call_changes_nothing(device):
    model = tiny.build("qwen3_5", device)
    first, before = backfuse.patch(model), classes(model)
    assert backfuse.patch(model) == first and classes(model) == before
    assert str(first).splitlines() == [
        f"Patched on {device}: 1 loss, 1 masks, 2 residual, 8 norm, 2 mlp, 1 attention",
        "Left model.layers.0.linear_attn: no fused op has the gated delta rule",
    ]


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_is_patched_and_has_weights_of_its_own(duplicate, device):
    plain, patched = tiny.pair("qwen3_moe", device)
    copied = duplicate(patched)
    for parameter in patched.parameters():
        parameter.data.zero_()
    assert classes(copied) == classes(patched)
    tiny.assert_same_step(plain, copied, tiny.padded(device))


def test_the_saved_files_are_the_same(device, tmp_path):
    saved = []
    for index, model in enumerate(tiny.pair("qwen3_moe", device)):
        model.save_pretrained(tmp_path / str(index))
        saved.append({path.name: path.read_bytes() for path in (tmp_path / str(index)).iterdir()})
    assert "config.json" in saved[0] and saved[0] == saved[1]


def test_weights_can_come_or_move_after_patching(device):
    plain, moved = tiny.pair("qwen2", "cpu")
    with accelerate.init_empty_weights():
        empty = type(plain)(plain.config)
    assert backfuse.patch(empty).device == "meta"
    empty.load_state_dict(copy.deepcopy(plain.state_dict()), assign=True)
    for model in (moved, empty):
        assert tiny.assert_same_step(plain.to(device), model.to(device), tiny.padded(device))["sdpa"] == 2


def test_float64_runs_on_the_original_code(device):
    plain, patched = (model.double() for model in tiny.pair("qwen3", device))
    assert not tiny.assert_same_step(plain, patched, tiny.padded(device)).keys() & {"rms_norm", "sdpa"}
    assert set(backfuse.patch(plain).left.values()) == {"the ops do not take float64"}


@pytest.mark.parametrize(
    ("settings", "name", "reason"),
    [({"hidden_act": "relu"}, "mlp", "activation, ReLU"), ({"head_dim": 264}, "self_attn", "264 elements")],
)
def test_an_unsupported_layer_is_left(settings, name, reason, device):
    plain, patched = tiny.pair("llama", device, **settings)
    assert reason in backfuse.patch(patched).left[f"model.layers.0.{name}"]
    assert "rms_norm" in tiny.assert_same_step(plain, patched, tiny.padded(device))


def test_an_unknown_family_is_left_with_a_warning(caplog):
    model = hf.GPT2LMHeadModel(hf.GPT2Config(n_layer=1, n_embd=8, n_head=1, vocab_size=8))
    report = backfuse.patch(model)
    assert (report.patched, report.left) == ({}, {"": "the family gpt2 is not supported"})
    assert "gpt2 is not supported" in caplog.text


@pytest.mark.parametrize("kind", ["norm", "residual", "attention", "masks", "mlp", "experts", "loss"])
def test_each_kind_can_be_left(kind, device):
    plain = tiny.build("qwen3_5_moe", device)
    patched = copy.deepcopy(plain)
    report = backfuse.patch(patched, leave=[kind])
    assert report.patched and kind not in report.patched.values()
    tiny.assert_same_step(plain, patched, tiny.padded(device))


def test_bad_arguments_are_refused():
    with pytest.raises(TypeError, match="model is a str"):
        backfuse.patch("llama")
    with pytest.raises(ValueError, match="expected a collection of"):
        backfuse.patch(tiny.build("llama", "cpu"), leave=["rope"])


def doubled(result):
    if isinstance(result, dict):
        return type(result)(**{name: 2 * value for name, value in result.items()})
    return (2 * result[0], *result[1:]) if isinstance(result, tuple) else 2 * result


@pytest.mark.parametrize("name", ["RMSNorm", "MLP", "Attention", "DecoderLayer", "ForCausalLM"])
def test_a_layer_that_computes_something_else_is_left(name, device, monkeypatch, caplog):
    changed = getattr(llama, f"Llama{name}")
    forward = changed.forward
    monkeypatch.setattr(
        changed, "forward", functools.wraps(forward)(lambda *a, **k: doubled(forward(*a, **k)))
    )
    plain, patched = tiny.pair("llama", device)
    assert [record.exc_info[0] for record in caplog.records if record.name == "backfuse"] == [AssertionError]
    assert changed in classes(patched)
    tiny.assert_same_step(plain, patched, tiny.padded(device))


def test_a_stack_that_masks_otherwise_is_left(device, monkeypatch):
    monkeypatch.setattr(llama, "create_causal_mask", hf.masking_utils.create_sliding_window_causal_mask)
    plain, patched = tiny.pair("llama", device, sliding_window=4)
    assert "failed its trial" in backfuse.patch(patched).left["model"]
    assert tiny.assert_same_step(plain, patched, tiny.padded(device))["sdpa"] == 2


def test_another_library_keeps_its_forward(device, monkeypatch):
    model = tiny.build("llama", device)
    model.model.norm.forward = MethodType(lambda self, x: x, model.model.norm)
    monkeypatch.setattr(llama.LlamaMLP, "forward", lambda self, x: x)
    left = backfuse.patch(model).left
    assert "on the instance" in left["model.norm"] and "in its class" in left["model.layers.0.mlp"]


def test_a_device_that_fails_leaves_every_layer(device, monkeypatch, caplog):
    def fail(*_):
        raise RuntimeError("install the compiler")

    monkeypatch.setattr(backfuse, "rms_norm", fail)
    report = backfuse.patch(tiny.build("llama", device))
    assert not report.patched and "install the compiler" in report.left["model.norm"]
    assert "Traceback" in caplog.text


@pytest.mark.parametrize("name", ["q_norm", "post_attention_layernorm", "act_fn", "down_proj", "lm_head"])
def test_the_hooks_of_an_absorbed_layer_still_run(name, device):
    plain, patched = tiny.pair("qwen3", device)
    for path, layer in (*plain.named_modules(), *patched.named_modules()):
        if path.endswith(name):
            layer.register_forward_hook(lambda _layer, _inputs, output: 2 * output)
    assert tiny.assert_same_step(plain, patched, tiny.padded(device))["sdpa"] == 2


@pytest.mark.parametrize("first", ["patch", "offload"])
def test_offloaded_weights_are_fetched(first, device):
    plain, patched = tiny.pair("qwen3_moe", "cpu")
    patched = accelerate.cpu_offload(patched if first == "patch" else copy.deepcopy(plain), device)
    assert not backfuse.patch(patched).left
    batch = tiny.padded(device)
    ours = patched(**batch).loss
    assert tiny.nodes(ours).keys() >= {"rms_norm", "sdpa", "grouped_matmul", "cross_entropy"}
    tiny.assert_near(ours, plain.to(device)(**batch).loss)
