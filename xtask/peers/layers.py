"""Norms, RoPE, activations, attention and embeddings, as PyTorch and Liger-Kernel users would write them."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from workload import Function, Maker, Workload, liger


def rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    return functional.rms_norm(x, weight.shape, weight, 1e-6)


def with_liger(make: Maker, name: str, **options: object) -> dict[str, Function]:
    return {"liger": partial(liger(name), **options)} if make.has_liger() else {}


def norm(make: Maker, rows: int, width: int) -> Workload:
    others = with_liger(make, "liger_rms_norm", eps=1e-6)
    others |= make.on_npu(lambda npu, x, weight: npu.npu_rms_norm(x, weight, 1e-6)[0])
    return Workload(lambda: [make.leaf(rows, width), make.leaf(width)], rms_norm, others)


def add_norm(make: Maker, rows: int, width: int) -> Workload:
    def plain(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        summed = x + residual
        return rms_norm(summed, weight), summed

    others = with_liger(make, "liger_fused_add_rms_norm", eps=1e-6)
    return Workload(
        lambda: [make.leaf(rows, width), make.fixed(rows, width), make.leaf(width)], plain, others
    )


def gated_norm(make: Maker, rows: int, width: int) -> Workload:
    return Workload(
        lambda: [make.leaf(rows, width), make.leaf(rows, width), make.leaf(width)],
        lambda x, gate, weight: rms_norm(x, weight) * functional.silu(gate),
    )


def layer_norm(make: Maker, rows: int, width: int) -> Workload:
    return Workload(
        lambda: [make.leaf(rows, width), make.leaf(width), make.leaf(width)],
        lambda x, weight, bias: functional.layer_norm(x, (width,), weight, bias, 1e-6),
        with_liger(make, "liger_layer_norm", eps=1e-6),
    )


def rope_inputs(make: Maker, shape: tuple[int, ...], table: tuple[int, int]) -> Callable[[], list[Tensor]]:
    """`table` has the tables' batch and width."""
    batch, tokens, q_heads, k_heads, size = shape

    def inputs() -> list[Tensor]:
        angles = make.fixed(table[0], tokens, table[1] // 2).repeat(1, 1, 2)
        q, k = (make.heads(batch, heads, tokens, size) for heads in (q_heads, k_heads))
        return [q, k, angles.cos(), angles.sin()]

    return inputs


def turn(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat((-second, first), -1) * sin


def rotate(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    return turn(q, cos, sin), turn(k, cos, sin)


def rope(make: Maker, *shape: int) -> Workload:
    def fused(npu: Any, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> list[Tensor]:
        tables = cos[:, :, None], sin[:, :, None]
        return [npu.npu_rotary_mul(x.transpose(1, 2), *tables).transpose(1, 2) for x in (q, k)]

    others = with_liger(make, "liger_rope") | make.on_npu(fused)
    return Workload(rope_inputs(make, shape, (1, shape[-1])), rotate, others)


def rope_interleaved(make: Maker, *shape: int) -> Workload:
    def plain(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> list[Tensor]:
        cos, sin = cos.chunk(2, -1)[0], sin.chunk(2, -1)[0]
        pairs = [torch.unflatten(x, -1, (-1, 2)).unbind(-1) for x in (q, k)]
        return [torch.stack((a * cos - b * sin, b * cos + a * sin), -1).flatten(-2) for a, b in pairs]

    return Workload(rope_inputs(make, shape, (1, shape[-1])), plain)


def rope_partial(make: Maker, *shape: int) -> Workload:
    rotary = shape[-1] // 8 * 2

    def plain(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> list[Tensor]:
        return [
            torch.cat((turn(x[..., :rotary], cos[:, None], sin[:, None]), x[..., rotary:]), -1)
            for x in (q, k)
        ]

    return Workload(rope_inputs(make, shape, (shape[0], rotary)), plain)


def rope_in_place(make: Maker, *shape: int) -> Workload:
    """Liger overwrites its inputs and upstream gradients, and so skips what passes through."""
    return replace(rope_partial(make, *shape), others=with_liger(make, "liger_rope"))


def rope_vision(make: Maker, batch: int, tokens: int, q_heads: int, k_heads: int, size: int) -> Workload:
    def inputs() -> list[Tensor]:
        angles = make.fixed(batch * tokens, 1, size // 2).float().repeat(1, 1, 2)
        return [
            *(make.leaf(batch * tokens, heads, size) for heads in (q_heads, k_heads)),
            angles.cos(),
            angles.sin(),
        ]

    return Workload(inputs, lambda q, k, cos, sin: [turn(x.float(), cos, sin).to(x.dtype) for x in (q, k)])


def norm_rope(make: Maker, *shape: int) -> Workload:
    def after(norm: Function, rope: Function) -> Function:
        def run(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, q_weight: Tensor, k_weight: Tensor) -> object:
            q, k = (
                norm(x.transpose(1, 2), weight).transpose(1, 2)
                for x, weight in ((q, q_weight), (k, k_weight))
            )
            return rope(q, k, cos, sin)

        return run

    heads = rope_inputs(make, shape, (1, shape[-1]))
    others = {
        name: after(norm, liger("liger_rope"))
        for name, norm in with_liger(make, "liger_rms_norm", eps=1e-6).items()
    }
    return Workload(
        lambda: [*heads(), make.leaf(shape[-1]), make.leaf(shape[-1])], after(rms_norm, rotate), others
    )


def swiglu(make: Maker, rows: int, width: int) -> Workload:
    return Workload(
        lambda: [make.leaf(rows, width), make.leaf(rows, width)],
        lambda gate, up: functional.silu(gate) * up,
        with_liger(make, "liger_swiglu")
        | make.on_npu(lambda npu, *halves: npu.npu_swiglu(torch.cat(halves, -1))),
    )


def geglu(make: Maker, rows: int, width: int) -> Workload:
    return Workload(
        lambda: [make.leaf(rows, width), make.leaf(rows, width)],
        lambda gate, up: functional.gelu(gate, approximate="tanh") * up,
        with_liger(make, "liger_geglu"),
    )


def swiglu_clamped(make: Maker, rows: int, width: int) -> Workload:
    def plain(both: Tensor) -> Tensor:
        gate, up = both[:, 0::2].clamp(max=7), both[:, 1::2].clamp(-7, 7)
        return gate * (1.702 * gate).sigmoid() * (up + 1)

    return Workload(lambda: [make.leaf(rows, 2 * width)], plain)


def glu_linear(make: Maker, rows: int, width: int, outputs: int) -> Workload:
    def inputs() -> list[Tensor]:
        weight = (make.fixed(outputs, width) / width**0.5).requires_grad_()
        return [make.leaf(rows, width), make.leaf(rows, width), weight]

    return Workload(inputs, lambda gate, up, weight: functional.linear(functional.silu(gate) * up, weight))


def sdpa(make: Maker, *shape: int, causal: bool = True) -> Workload:
    batch, heads, key_heads, tokens, size = shape
    attend = partial(functional.scaled_dot_product_attention, is_causal=causal, enable_gqa=True)

    def attend_with(backend: SDPBackend, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        with sdpa_kernel(backend):
            return attend(q, k, v)

    hidden = torch.ones(2048, 2048, dtype=torch.bool, device=make.device).triu(1)

    def fused(npu: Any, *inputs: Tensor) -> Any:
        masking = {"atten_mask": hidden, "next_tockens": 0, "sparse_mode": 2} if causal else {}
        options = {"scale": size**-0.5, **masking}
        tokens_first = [x.transpose(1, 2) for x in inputs]
        return npu.npu_fusion_attention(*tokens_first, heads, "BSND", **options)[0].transpose(1, 2)

    backends = {"flash2": SDPBackend.FLASH_ATTENTION, "cudnn": SDPBackend.CUDNN_ATTENTION}
    on_tensor_cores = make.device.type == "cuda" and make.dtype != torch.float32
    return Workload(
        lambda: [make.heads(batch, count, tokens, size) for count in (heads, key_heads, key_heads)],
        attend,
        make.on_npu(fused)
        | {name: partial(attend_with, backend) for name, backend in backends.items() if on_tensor_cores},
    )


def sdpa_full(make: Maker, *shape: int) -> Workload:
    return sdpa(make, *shape, causal=False)


def sdpa_repeatable(make: Maker, *shape: int) -> Workload:
    """The peers are not asked to repeat."""
    return sdpa(make, *shape)


def sdpa_packed(make: Maker, *shape: int) -> Workload:
    """The peers take sequences of equal length, with as many scores."""
    return sdpa(make, *shape)


def sdpa_full_repeatable(make: Maker, *shape: int) -> Workload:
    return sdpa_full(make, *shape)


def sdpa_with(make: Maker, shape: tuple[int, ...], eager: Function, **others: Function) -> Workload:
    return Workload(sdpa(make, *shape).inputs, eager, others, compiles=False)


def attend_grouped(**options: Any) -> Function:
    return partial(functional.scaled_dot_product_attention, enable_gqa=True, **options)


def flex(make: Maker, tokens: int, sees: Function, change: Function | None = None) -> dict[str, Function]:
    """FlexAttention, which has a backward only on a GPU."""
    if make.device.type != "cuda":
        return {}
    torch.compiler.reset()
    blocks = create_block_mask(lambda _b, _h, query, key: sees(query - key), None, None, tokens, tokens)
    compiled = torch.compile(flex_attention, dynamic=False)
    return {"flex": partial(compiled, score_mod=change, block_mask=blocks, enable_gqa=True)}


def sdpa_windowed(make: Maker, *shape: int) -> Workload:
    def sees(behind: Tensor) -> Tensor:
        return (behind >= 0) & (behind <= shape[3] // 4)

    places = torch.arange(shape[3], device=make.device)
    eager = attend_grouped(attn_mask=sees(places[:, None] - places))
    return sdpa_with(make, shape, eager, **flex(make, shape[3], sees))


def sdpa_masked(make: Maker, *shape: int) -> Workload:
    return sdpa_with(make, shape, attend_grouped(attn_mask=make.fixed(shape[0], 1, shape[3], shape[3]) > 0))


def sdpa_biased(make: Maker, *shape: int) -> Workload:
    return sdpa_with(make, shape, attend_grouped(attn_mask=make.fixed(shape[0], 1, shape[3], shape[3])))


def sdpa_capped(make: Maker, *shape: int) -> Workload:
    _, heads, key_heads, tokens, size = shape
    hidden = torch.ones(tokens, tokens, dtype=torch.bool, device=make.device).triu(1)

    def cap(scores: Tensor) -> Tensor:
        return 50 * torch.tanh(scores / 50)

    def eager(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        k, v = (x.repeat_interleave(heads // key_heads, 1) for x in (k, v))
        return cap(q @ k.mT * size**-0.5).masked_fill(hidden, -torch.inf).softmax(-1) @ v

    fused = flex(make, tokens, lambda behind: behind >= 0, lambda score, _b, _h, _query, _key: cap(score))
    return sdpa_with(make, shape, eager, **fused)


def sdpa_dropout(make: Maker, *shape: int) -> Workload:
    return sdpa_with(make, shape, attend_grouped(is_causal=True, dropout_p=0.1))


def zipf_ids(make: Maker, tokens: int, vocabulary: int) -> Tensor:
    return ((vocabulary + 1) ** torch.rand(tokens, device=make.device, dtype=torch.float64)).long() - 1


def add_rows(
    make: Maker, ids: Callable[[], Tensor], shape: tuple[int, ...], table: Tensor | None
) -> Workload:
    """Adds into an f32 main gradient, and looks up the `table` if there is one."""
    tokens, vocabulary, width = shape
    main_grad = torch.zeros(vocabulary, width, device=make.device)

    def plain(ids: Tensor, out_grad: Tensor) -> Tensor:
        main_grad.index_add_(0, ids, out_grad.float())
        return ids if table is None else functional.embedding(ids, table)

    return Workload(lambda: [ids(), make.fixed(tokens, width)], plain, state=main_grad)


def embedding(make: Maker, *shape: int) -> Workload:
    return add_rows(make, partial(zipf_ids, make, *shape[:2]), shape, make.fixed(*shape[1:]))


def embed_grad_add(make: Maker, *shape: int) -> Workload:
    return add_rows(make, partial(zipf_ids, make, *shape[:2]), shape, None)


def embed_frequent(make: Maker, *shape: int) -> Workload:
    def ids() -> Tensor:
        uniform = torch.randint(shape[1], shape[:1], device=make.device)
        return uniform.masked_fill(torch.rand(shape[0], device=make.device) < 0.5, shape[1] - 1)

    return add_rows(make, ids, shape, None)


NORMS = (norm, add_norm, gated_norm, layer_norm)
ROPES = (rope, rope_interleaved, rope_partial, rope_in_place, rope_vision, norm_rope)
ACTIVATIONS = (swiglu, geglu, swiglu_clamped, glu_linear)
ATTENTIONS = (sdpa, sdpa_full, sdpa_repeatable, sdpa_full_repeatable, sdpa_packed)
ATTENTION_OPTIONS = (sdpa_windowed, sdpa_masked, sdpa_biased, sdpa_capped, sdpa_dropout)
ALL = (
    *NORMS,
    *ROPES,
    *ACTIVATIONS,
    *ATTENTIONS,
    *ATTENTION_OPTIONS,
    embedding,
    embed_grad_add,
    embed_frequent,
)
