"""Padding, packing, windows and caches."""

import pytest
import tiny
import torch
import transformers as hf
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

POSITIONS = [[*range(9), *range(5)], [*range(14)], [0, *range(3, 16)]]


def step(family, device, batch, calls, **settings):
    plain, patched = tiny.pair(family, device, **settings)
    calls.clear()
    tiny.assert_same_step(plain, patched, batch)


@pytest.mark.parametrize("kept", [None, [range(14)] * 2])
def test_a_plain_batch_has_a_window_and_no_mask(kept, device, attention_calls):
    step("qwen2", device, tiny.text(device, kept), attention_calls)
    assert [(call["mask"], call["sequences"], call["window"]) for call in attention_calls] == [
        (None, None, (4, 0)),
        (None, None, None),
    ]


@pytest.mark.parametrize("use_cache", [False, True])
def test_padding_becomes_sequences_that_all_layers_share(use_cache, device, attention_calls):
    batch = tiny.text(device, [range(0), range(13, 14), range(1), range(4, 9)])
    step("qwen2", device, batch, attention_calls, use_cache=use_cache)
    first, second = attention_calls
    assert first["mask"] is None and first["sequences"] is second["sequences"] is not None


def test_holes_become_a_mask_of_keys(device, attention_calls):
    step("qwen2", device, tiny.text(device, [{0, 1, 5, 6, 13}, range(14)]), attention_calls)
    assert [call["mask"].shape for call in attention_calls] == [(2, 1, 1, 14)] * 2


@pytest.mark.parametrize("family", ["mistral", "gemma2", "qwen3_5"])
def test_restarting_positions_become_sequences(family, device, attention_calls):
    step(
        family,
        device,
        tiny.text(device) | {"position_ids": torch.tensor(POSITIONS).to(device)},
        attention_calls,
    )
    assert {(call["mask"], call["sequences"] is None) for call in attention_calls} == {(None, False)}


@pytest.mark.parametrize("extra", ["use_cache", "attention_mask"])
def test_positions_do_not_pack_where_transformers_would_not(extra, device, attention_calls):
    batch = tiny.text(device, [range(14)] * 3 if extra == "attention_mask" else None)
    batch |= {"position_ids": torch.tensor(POSITIONS).to(device), "use_cache": extra == "use_cache"}
    step("llama", device, batch, attention_calls)
    assert [call["sequences"] for call in attention_calls] == [None, None]


@pytest.mark.parametrize("marks", ["offsets", "flash"])
def test_a_flattened_batch_equals_its_parts(marks, device):
    plain, patched = tiny.pair("llama", device, use_cache=True)
    ids = tiny.text(device)["input_ids"][:1]
    if marks == "offsets":
        offsets = torch.tensor([0, 9, 14], dtype=torch.int32).to(device)
        given = {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets}
    else:
        patched.config._attn_implementation = "flash_attention_2"
        given = {"position_ids": torch.tensor(POSITIONS[:1]).to(device)}
    parts = [plain(part).logits for part in ids.split([9, 5], dim=1)]
    tiny.assert_near(patched(ids, **given).logits, torch.cat(parts, dim=1))


def test_a_mask_of_four_axes_is_used_as_it_is(device, attention_calls):
    mask = torch.randn(3, 1, 14, 14).to(device)
    step("mistral", device, tiny.text(device) | {"attention_mask": mask}, attention_calls)
    assert [call["mask"] is mask for call in attention_calls] == [True, True]


def test_a_mask_that_learns_gets_its_gradient(device):
    mask, batch = torch.randn(3, 1, 14, 14).to(device).requires_grad_(), tiny.text(device)
    models = tiny.pair("llama", device, attn_implementation="eager")
    theirs, ours = (
        torch.autograd.grad(model(**batch, attention_mask=mask).loss, mask)[0] for model in models
    )
    tiny.assert_near(ours, theirs)


@pytest.mark.parametrize("pad", [False, True])
def test_attention_can_look_both_ways(pad, device):
    batch = tiny.padded(device) if pad else tiny.text(device)
    assert tiny.assert_same_step(*tiny.pair("llama", device), batch | {"is_causal": False})["sdpa"] == 2
    assert (
        tiny.assert_same_step(*tiny.pair("gemma3", device, use_bidirectional_attention=True), batch)["sdpa"]
        == 2
    )


def test_a_replaced_attention_function_is_still_called(device, monkeypatch):
    plain, patched = tiny.pair("llama", device)
    sdpa = ALL_ATTENTION_FUNCTIONS["sdpa"]
    monkeypatch.setitem(
        ALL_ATTENTION_FUNCTIONS._local_mapping,
        "sdpa",
        lambda layer, q, *rest, **more: sdpa(layer, -q, *rest, **more),
    )
    assert "sdpa" not in tiny.assert_same_step(plain, patched, tiny.padded(device))


def test_dropout_applies_in_training_alone(device):
    plain, patched = tiny.pair("llama", device, attention_dropout=0.5)
    batch = tiny.padded(device)
    assert patched(**batch).loss != patched(**batch).loss
    tiny.assert_same_step(plain.eval(), patched.eval(), batch)


@pytest.mark.parametrize("family", ["qwen2", "qwen3_5"])
@pytest.mark.parametrize("pad", [False, True])
@torch.no_grad()
def test_chunks_attend_to_the_cache(family, pad, device):
    batch = tiny.text(device, [range(14), range(3 * pad, 14)])
    logits = []
    for model in tiny.pair(family, device):
        cache, chunks = hf.DynamicCache(config=model.config), []
        name = "cache" if "cache" in model.forward.__annotations__ else "past_key_values"
        for start, end in [(0, 7), (7, 10), (10, 11), (11, 14)]:
            ids, mask = batch["input_ids"][:, start:end], batch["attention_mask"][:, :end]
            chunks.append(model.eval()(ids, mask, use_cache=True, **{name: cache}).logits)
        logits.append(torch.cat(chunks, dim=1))
    tiny.assert_near(logits[1], logits[0])


@pytest.mark.parametrize("family", ["qwen3", "mistral", "gemma2", "qwen3_5_moe", "qwen2_5_vl"])
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generate_gives_the_same(family, cache, device):
    plain, patched = tiny.pair(family, device)
    batch = tiny.with_images(plain, device)
    batch = {
        name: value[:2] if len(value) == 4 else value for name, value in batch.items() if name != "labels"
    }
    options = {"max_new_tokens": 4, "use_cache": True, "cache_implementation": cache, "disable_compile": True}
    options |= {"output_logits": True, "return_dict_in_generate": True}
    theirs, ours = (model.eval().generate(**batch, **options) for model in (plain, patched))
    assert torch.equal(ours.sequences, theirs.sequences)
    tiny.assert_near(torch.stack(ours.logits), torch.stack(theirs.logits))
