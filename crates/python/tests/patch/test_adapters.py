"""Models under peft."""

import copy

import peft
import pytest
import tiny
import torch

import backfuse
from backfuse._patch import mlp


@pytest.fixture(autouse=True)
def down_projection_fused_everywhere(monkeypatch, device):
    monkeypatch.setattr(mlp, "SHORT_OF_MEMORY", (device.type,))


def adapt(model, **options):
    torch.manual_seed(1)
    options = {"target_modules": "all-linear", "r": 8, "lora_alpha": 24, "init_lora_weights": False} | options
    return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", **options))


@pytest.mark.parametrize("kernel", ["glu_linear", "swiglu"])
def test_adapters_are_fused_when_patching_comes_last(kernel, device, monkeypatch):
    if kernel == "swiglu":
        monkeypatch.setattr(mlp, "SHORT_OF_MEMORY", ())
    plain = adapt(tiny.build("qwen2", device))
    ran = tiny.assert_same_step(plain, tiny.patched_copy(plain), tiny.padded(device))
    assert ran[kernel] == 2 and ran["linear_cross_entropy"] == 1
    assert "MulBackward0" not in ran


def test_adapters_can_come_after_patching(device):
    plain, patched = (adapt(model) for model in tiny.pair("qwen3", device))
    assert tiny.assert_same_step(plain, patched, tiny.padded(device))["swiglu"] == 2
    assert list(backfuse.patch(patched).patched.values()).count("lora") == 14
    assert tiny.assert_same_step(plain, patched, tiny.padded(device))["glu_linear"] == 2


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore:.*lora_bias")
@pytest.mark.parametrize("first", ["patch", "peft"])
@pytest.mark.parametrize(
    ("family", "options", "kernel"),
    [
        ("gemma3", {"target_modules": ["q_proj", "lm_head"]}, "cross_entropy"),
        ("qwen2", {"modules_to_save": ["lm_head", "post_attention_layernorm"]}, "cross_entropy"),
        ("qwen3", {"modules_to_save": ["q_norm"]}, "rope"),
        ("qwen3", {"use_dora": True}, "swiglu"),
        ("qwen3", {"lora_bias": True}, "swiglu"),
        ("qwen3", {"use_rslora": True, "rank_pattern": {"k_proj": 3, "down_proj": 5}}, "glu_linear"),
        (
            "qwen3_moe",
            {"target_modules": [], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]},
            "grouped_matmul",
        ),
    ],
)
def test_other_adapters_get_their_gradients(first, family, options, kernel, device):
    plain, patched = tiny.pair(family, device)
    plain = adapt(plain, **options)
    patched = adapt(patched, **options) if first == "patch" else copy.deepcopy(plain)
    backfuse.patch(patched)
    assert kernel in tiny.assert_same_step(plain, patched, tiny.padded(device))


def test_dropout_drops_the_same(device):
    plain, batch = adapt(tiny.build("llama", device), lora_dropout=0.5), tiny.padded(device)
    patched = tiny.patched_copy(plain)
    for model in (plain, patched):
        model.register_forward_pre_hook(lambda *_: torch.manual_seed(2) and None)
    assert tiny.assert_same_step(plain.train(), patched.train(), batch)["swiglu"] == 2


@torch.no_grad()
def test_adapters_can_be_disabled_mixed_and_merged(device):
    plain = adapt(tiny.build("qwen2", device)).eval()
    patched, ids = tiny.patched_copy(plain), tiny.text(device)["input_ids"]
    with plain.disable_adapter(), patched.disable_adapter():
        tiny.assert_near(patched(ids).logits, plain(ids).logits)
    names = ["default", "__base__", "default"]
    tiny.assert_near(patched(ids, adapter_names=names).logits, plain(ids, adapter_names=names).logits)
    patched.merge_adapter()
    tiny.assert_near(patched(ids).logits, plain(ids).logits)
    tiny.assert_near(patched.merge_and_unload()(ids).logits, plain(ids).logits)


@pytest.mark.parametrize(("adapters", "autocast"), [("bf16", False), ("f32", False), ("f32", True)])
def test_adapters_on_bf16_weights_keep_their_precision(adapters, autocast, device):
    exact = adapt(tiny.build("qwen3", device))
    plain = copy.deepcopy(exact)
    for parameter in plain.parameters():
        if adapters == "bf16" or not parameter.requires_grad:
            parameter.data = parameter.data.bfloat16()
    ran = tiny.assert_as_accurate(exact, plain, tiny.patched_copy(plain), tiny.padded(device), autocast)
    assert ("glu_linear" in ran) == (adapters == "bf16" or autocast)


@pytest.mark.parametrize("config", [peft.PrefixTuningConfig, peft.PromptTuningConfig])
@pytest.mark.parametrize("pad", [False, True])
def test_virtual_tokens_are_attended_to(config, pad, device):
    plain = peft.get_peft_model(
        tiny.build("llama", device), config(task_type="CAUSAL_LM", num_virtual_tokens=3)
    )
    batch = tiny.padded(device) if pad else tiny.text(device)
    assert tiny.assert_same_step(plain, tiny.patched_copy(plain), batch)["sdpa"] == 2
