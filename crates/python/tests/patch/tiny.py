"""Tiny random models of each family, batches for them, and the comparison of two models."""

import copy
from collections import Counter

import torch
import transformers as hf

import backfuse

VOCABULARY, TOKENS = 97, 14
IMAGE, START = 95, 94
TEXT = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "initializer_range": 0.1,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
    "use_cache": False,
}
DENSE = TEXT | {"intermediate_size": 96, "head_dim": 16}
WINDOWS = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
QWEN_WINDOWS = WINDOWS | {"use_sliding_window": True}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
VISION = {"depth": 2, "hidden_size": 32, "intermediate_size": 48, "num_heads": 2, "out_hidden_size": 64}
VISION |= {"patch_size": 2, "initializer_range": 0.1}
MARKS = {"image_token_id": IMAGE, "video_token_id": 96, "vision_start_token_id": START}
HYBRID = {
    "head_dim": 32,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "rope_parameters": {"rope_theta": 1e4, "partial_rotary_factor": 0.5, "mrope_section": [3, 3, 2]},
}
HYBRID_MIXTURE = TEXT | HYBRID | EXPERTS | {"shared_expert_intermediate_size": 32}
GEMMA = DENSE | WINDOWS | {"final_logit_softcapping": 2.0, "query_pre_attn_scalar": 12}
SIGLIP = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}

MODELS = {
    "llama": ("LlamaForCausalLM", DENSE | {"tie_word_embeddings": True}),
    "mistral": ("MistralForCausalLM", DENSE | {"sliding_window": 5}),
    "qwen2": ("Qwen2ForCausalLM", DENSE | QWEN_WINDOWS),
    "qwen3": ("Qwen3ForCausalLM", DENSE | {"tie_word_embeddings": True}),
    "qwen3_moe": ("Qwen3MoeForCausalLM", DENSE | EXPERTS | {"mlp_only_layers": [0]}),
    "qwen2_5_vl": (
        "Qwen2_5_VLForConditionalGeneration",
        MARKS
        | {
            "text_config": DENSE | {"rope_parameters": {"rope_theta": 1e4, "mrope_section": [2, 3, 3]}},
            "vision_config": VISION | {"window_size": 4, "fullatt_block_indexes": [1]},
        },
    ),
    "qwen3_5": ("Qwen3_5ForCausalLM", DENSE | HYBRID),
    "qwen3_5_moe": ("Qwen3_5MoeForCausalLM", HYBRID_MIXTURE),
    "qwen3_5_vision": (
        "Qwen3_5ForConditionalGeneration",
        MARKS | {"text_config": DENSE | HYBRID, "vision_config": VISION | {"num_position_embeddings": 16}},
    ),
    "qwen3_5_moe_vision": (
        "Qwen3_5MoeForConditionalGeneration",
        MARKS | {"text_config": HYBRID_MIXTURE, "vision_config": VISION | {"num_position_embeddings": 16}},
    ),
    "gemma2": ("Gemma2ForCausalLM", GEMMA | {"attn_logit_softcapping": 1.0, "attn_implementation": "eager"}),
    "gemma3": ("Gemma3ForCausalLM", GEMMA),
    "gemma3_vision": (
        "Gemma3ForConditionalGeneration",
        {
            "text_config": GEMMA,
            "vision_config": SIGLIP | {"image_size": 8, "patch_size": 2, "vision_use_head": False},
            "mm_tokens_per_image": 4,
            "image_token_index": IMAGE,
        },
    ),
}


def build(family, device, **settings):
    name, defaults = MODELS[family]
    model_class = getattr(hf, name)
    model = model_class(model_class.config_class(**copy.deepcopy(defaults | settings)))
    with torch.no_grad():
        # Norms start at 0 or 1, and biases and routers at 0, which would hide a mistake.
        for parameter in model.parameters():
            if parameter.dim() == 1 or not parameter.any():
                parameter += torch.randn_like(parameter) / 4
    return model.to(device).train()


def patched_copy(model, **options):
    model = copy.deepcopy(model)
    backfuse.patch(model, **options)
    return model


def pair(family, device, **settings):
    model = build(family, device, **settings)
    return model, patched_copy(model)


def text(device, kept=None, tokens=TOKENS):
    """`kept` has each row's range of tokens. Padding keeps its labels, so that its results count too."""
    ids = torch.randint(2, START, (3 if kept is None else len(kept), tokens), device=device)
    batch = {"input_ids": ids, "labels": ids}
    if kept is not None:
        batch["attention_mask"] = torch.tensor([[int(t in row) for t in range(tokens)] for row in kept]).to(
            device
        )
    return batch


def padded(device):
    return text(device, [range(TOKENS), range(3, TOKENS), range(8), range(2, 12)])


def with_images(model, device):
    """A padded batch, with an image in each of two rows if the model takes them."""
    batch = padded(device)
    if not hasattr(model.config, "vision_config"):
        return batch
    ids, gemma = batch["input_ids"], model.config.model_type == "gemma3"
    ids[:2, 4], ids[0, 5:9], ids[1, 5 : 9 if gemma else 7] = START, IMAGE, IMAGE
    if gemma:
        return batch | {
            "pixel_values": torch.randn(2, 3, 8, 8).to(device),
            "token_type_ids": (ids == IMAGE).long(),
        }
    return batch | {
        "pixel_values": torch.randn(24, 24).to(device),
        "image_grid_thw": torch.tensor([[1, 4, 4], [1, 2, 4]]).to(device),
        "mm_token_type_ids": (ids == IMAGE).long(),
    }


def nodes(tensor):
    """How often each kind of node is in the tensor's graph."""
    seen, waiting = set(), [tensor.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [parent for parent, _ in node.next_functions]
    return Counter(type(node).__name__.removesuffix("Backward") for node in seen)


def assert_near(ours, theirs, name=""):
    """To f32's rounding through a few layers, by the largest element."""
    assert ours.shape == theirs.shape, name
    assert (ours - theirs).abs().max() <= 1e-4 * theirs.abs().max() + 1e-7, name


def gradients(model, loss):
    model.zero_grad()
    (3 * loss).backward()
    return {name: each.grad for name, each in model.named_parameters() if each.grad is not None}


def assert_same_step(plain, patched, batch):
    """Returns the nodes of the patched model's graph."""
    theirs, ours = plain(**batch).loss, patched(**batch).loss
    ran = nodes(ours)
    torch.testing.assert_close(ours, theirs, rtol=1e-5, atol=0)
    theirs, ours = gradients(plain, theirs), gradients(patched, ours)
    assert theirs and ours.keys() == theirs.keys()
    for name in theirs:
        assert_near(ours[name], theirs[name], name)
    return ran


def assert_as_accurate(exact, plain, patched, batch, autocast=False):
    """In bf16, all gradients together are at most 1.5 times as far from f32's as the plain model's are."""
    truth = gradients(exact, exact(**batch).loss)
    errors = []
    for model in (plain, patched):
        with torch.autocast(batch["input_ids"].device.type, torch.bfloat16, enabled=autocast):
            loss = model(**batch).loss
        ran, found = nodes(loss), gradients(model, loss)
        errors.append(torch.cat([(found[name] - truth[name]).flatten() for name in truth]).norm())
    assert errors[1] <= 1.5 * errors[0]
    return ran
