"""Runs layers of transformers on random inputs, and writes what they took and gave to standard output.

The output is a safetensors file. A layer's tensors are `<layer>/<dtype>/<input|output|upstream|grad><n>`.
"""

import sys

import torch
import transformers as hf
from safetensors.torch import save
from transformers import vision_utils
from transformers.models.gemma import modeling_gemma as gemma
from transformers.models.glm4 import modeling_glm4 as glm4
from transformers.models.gpt_oss import modeling_gpt_oss as gpt_oss
from transformers.models.llama import modeling_llama as llama
from transformers.models.qwen2_vl import modeling_qwen2_vl as qwen2_vl
from transformers.models.qwen3 import modeling_qwen3 as qwen3
from transformers.models.qwen3_5 import modeling_qwen3_5 as qwen3_5
from transformers.models.qwen3_moe import modeling_qwen3_moe as qwen3_moe

TENSORS = {}
WIDTH = 96


def record(name, function, shapes, modules=(), fixed=(), dtypes=("f32", "bf16"), scale=1.0):
    """The inputs are random tensors of `shapes`, then the modules' parameters, then the `fixed` tensors."""
    for label in dtypes:
        torch.manual_seed(0)
        dtype = {"f32": torch.float32, "bf16": torch.bfloat16}[label]
        given = [(torch.randn(shape) * scale).to(dtype).requires_grad_() for shape in shapes]
        parameters = [parameter for module in modules for parameter in module.to(dtype).parameters()]
        for parameter in parameters:
            parameter.data.normal_(std=1 if parameter.dim() == 1 else 0.2)
        outputs = function(*given, *fixed)
        outputs = outputs if isinstance(outputs, tuple) else (outputs,)
        upstream = [torch.randn_like(output) for output in outputs]
        grads = torch.autograd.grad(outputs, given + parameters, upstream)
        groups = {
            "input": [*given, *parameters, *fixed],
            "output": outputs,
            "upstream": upstream,
            "grad": grads,
        }
        for role, tensors in groups.items():
            for index, tensor in enumerate(tensors):
                TENSORS[f"{name}/{label}/{role}{index}"] = tensor.detach().clone(
                    memory_format=torch.contiguous_format
                )


def norms():
    rows = (2, 20, WIDTH)
    plain = {
        "llama_norm": llama.LlamaRMSNorm(WIDTH),
        "gemma_norm": gemma.GemmaRMSNorm(WIDTH),
        "qwen3_5_norm": qwen3_5.Qwen3_5RMSNorm(WIDTH),
        "gpt_oss_norm": gpt_oss.GptOssRMSNorm(WIDTH),
        "layer_norm": torch.nn.LayerNorm(WIDTH, eps=1e-6),
    }
    for name, norm in plain.items():
        record(name, norm, [rows], [norm])
    gated, after_add = qwen3_5.Qwen3_5RMSNormGated(WIDTH), qwen3.Qwen3RMSNorm(WIDTH)
    record("qwen3_5_gated_norm", gated, [rows, rows], [gated])
    record(
        "qwen3_add_norm",
        lambda x, residual: (after_add(x + residual), x + residual),
        [rows, rows],
        [after_add],
    )


def rope(name, model, embedding, size, streams=(), head_norms=()):
    def run(q, k, positions):
        if head_norms:
            q, k = head_norms[0](q), head_norms[1](k)
        return model.apply_rotary_pos_emb(q, k, *embedding(q, positions))

    positions = torch.randint(300, (*streams, 2, 5), generator=torch.Generator().manual_seed(0))
    record(name, run, [(2, 4, 5, size), (2, 2, 5, size)], head_norms, [positions])


def ropes():
    context = {"original_max_position_embeddings": 128}
    scalings = {
        "default": {},
        "linear": {"factor": 4.0},
        "llama3": {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, **context},
        "yarn": {"factor": 16.0, **context},
    }
    for kind, settings in scalings.items():
        config = hf.LlamaConfig(
            head_dim=64, rope_parameters={"rope_type": kind, "rope_theta": 5e4, **settings}
        )
        rope(f"llama_rope_{kind}", llama, llama.LlamaRotaryEmbedding(config), 64)
    rope("gemma_rope", gemma, gemma.GemmaRotaryEmbedding(hf.GemmaConfig()), 256)
    rope("glm4_rope", glm4, glm4.Glm4RotaryEmbedding(hf.Glm4Config()), 128)
    rope("gpt_oss_rope", gpt_oss, gpt_oss.GptOssRotaryEmbedding(hf.GptOssConfig()), 64)
    head_norms = [qwen3.Qwen3RMSNorm(128), qwen3.Qwen3RMSNorm(128)]
    rope("qwen3_norm_rope", qwen3, qwen3.Qwen3RotaryEmbedding(hf.Qwen3Config()), 128, (), head_norms)
    rope("qwen2_vl_rope", qwen2_vl, qwen2_vl.Qwen2VLRotaryEmbedding(hf.Qwen2VLTextConfig()), 128, (3,))
    head_norms = [qwen3_5.Qwen3_5RMSNorm(256), qwen3_5.Qwen3_5RMSNorm(256)]
    embedding = qwen3_5.Qwen3_5TextRotaryEmbedding(hf.Qwen3_5TextConfig())
    rope("qwen3_5_norm_rope", qwen3_5, embedding, 256, (3,), head_norms)

    vision = qwen3_5.Qwen3_5VisionRotaryEmbedding(hf.Qwen3_5VisionConfig())
    patches = vision_utils.get_vision_position_ids(torch.tensor([[2, 4, 6], [1, 6, 2]]), 2)
    record(
        "qwen3_5_vision_rope",
        lambda q, k: qwen3_5.apply_rotary_pos_emb_vision(q, k, *vision(q, patches)),
        [(60, 3, 72)] * 2,
    )


def activations():
    sizes = {
        "hidden_size": WIDTH,
        "intermediate_size": 40,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
    }
    mlps = {
        "llama": llama.LlamaMLP(hf.LlamaConfig(**sizes)),
        "gemma": gemma.GemmaMLP(hf.GemmaConfig(**sizes)),
    }
    for name, mlp in mlps.items():
        record(f"{name}_mlp", mlp, [(2, 20, WIDTH)], [mlp])
        record(f"{name}_activation", lambda gate, up, mlp=mlp: mlp.act_fn(gate) * up, [(40, WIDTH)] * 2)


def experts():
    """In f32 only: in bf16, logits tie, and either expert may then be chosen."""
    sizes = {"hidden_size": WIDTH, "num_experts_per_tok": 3, "experts_implementation": "eager"}
    for name, renormalise in (("qwen3_moe", True), ("qwen3_moe_unnormalised", False)):
        config = hf.Qwen3MoeConfig(
            num_experts=16, moe_intermediate_size=24, norm_topk_prob=renormalise, **sizes
        )
        block = qwen3_moe.Qwen3MoeSparseMoeBlock(config)
        record(name, block, [(2, 9, WIDTH)], [block.gate, block.experts], dtypes=["f32"])
    block = gpt_oss.GptOssMLP(hf.GptOssConfig(num_local_experts=16, intermediate_size=24, **sizes))
    # Large enough for the clamps to act.
    record(
        "gpt_oss_moe",
        lambda x: block(x)[0],
        [(2, 9, WIDTH)],
        [block.router, block.experts],
        dtypes=["f32"],
        scale=2.5,
    )


if __name__ == "__main__":
    for family in (norms, ropes, activations, experts):
        family()
    sys.stdout.buffer.write(save(TENSORS))
