"""Each op and option beside the same formula in PyTorch."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise

import torch
import torch.nn.functional as F

import backfuse as bf


@dataclass
class Case:
    # Of the float inputs, which get gradients.
    shapes: list
    ours: Callable
    theirs: Callable
    # From a device, the inputs that get none.
    constants: Callable = lambda device: []

    def inputs(self, device, dtype=torch.float32, strided=False):
        def draw(shape):
            if not strided:
                return torch.randn(shape, device=device).to(dtype)
            # Transposed, with gaps, and at an odd address.
            wide = torch.randn([2 * size + 1 for size in reversed(shape)], device=device).to(dtype)
            return wide[(slice(1, None, 2),) * len(shape)].permute(*reversed(range(len(shape))))

        return [draw(shape).requires_grad_() for shape in self.shapes], self.constants(device)


def listed(results):
    return [results] if isinstance(results, torch.Tensor) else [each for each in results if each is not None]


def differentiate(function, inputs, constants=(), **backward):
    """The results, and the gradients for an uneven upstream one that every dtype holds exactly."""
    results = listed(function(*inputs, *constants))
    tracked = [result for result in results if result.requires_grad]
    return results, list(torch.autograd.grad(tracked, inputs, upstream_for(tracked), **backward))


def upstream_for(results):
    def uneven(result):
        steps = torch.arange(result.numel(), device=result.device) * 7 % 13
        return (steps / 4 - 1.25).view(result.shape).to(result.dtype)

    return [uneven(result) for result in results]


def rms(x, weight=1.0, eps=1e-6):
    return x * (x.square().mean(-1, keepdim=True) + eps).rsqrt() * weight


def turn(x, cos, sin, interleaved=False):
    pairs = cos.shape[-1] // 2
    cos, sin, rest = cos[..., :pairs].to(x), sin[..., :pairs].to(x), x[..., 2 * pairs :]
    a, b = (
        (x[..., : 2 * pairs].unflatten(-1, (pairs, 2)).unbind(-1)) if interleaved else x.split(pairs, -1)[:2]
    )
    turned = torch.stack([a * cos - b * sin, b * cos + a * sin], -1 if interleaved else -2)
    return torch.cat([turned.flatten(-2), rest], -1)


def tables(tokens, rotary):
    return lambda device: list(bf.rope_tables(torch.arange(tokens, device=device), rotary))


def attend(q, k, v, sees=None, bias=0.0, scale=None, softcap=None):
    k, v = (each.repeat_interleave(q.shape[1] // k.shape[1], 1) for each in (k, v))
    scores = q @ k.mT * (scale or q.shape[-1] ** -0.5)
    scores = (scores if softcap is None else softcap * (scores / softcap).tanh()) + bias
    if sees is not None:
        rows, cols = (torch.arange(size, device=q.device) for size in scores.shape[-2:])
        scores = scores.masked_fill(~sees(rows[:, None], cols), -torch.inf)
    return scores.softmax(-1) @ v


def targets(*shape, classes=37):
    def draw(device):
        target = torch.randint(classes, shape, device=device)
        target.view(-1)[1] = -100
        return [target]

    return draw


def fancy_loss(logits, target, weight):
    capped, kept = 4 * (logits / 4).tanh(), target != -100
    z_loss = 0.01 * capped.logsumexp(-1)[kept].square().mean()
    loss = F.cross_entropy(capped, target, weight.to(logits), label_smoothing=0.1) + z_loss
    predicted = capped.argmax(-1).where(kept, -1)
    return loss, z_loss.detach(), (predicted == target)[kept].double().mean(), predicted


def log_probs(hidden, weight, bias, target):
    logs = (F.linear(hidden, weight, bias) / 2).log_softmax(-1)
    kept = target != -100
    return logs.gather(-1, target.clamp(0)[..., None])[..., 0] * kept, -(logs.exp() * logs).sum(-1) * kept


def our_experts(x, logits, up, down):
    weights, chosen = bf.route(logits, 2)
    dispatch = bf.Dispatch(chosen, 4)
    hidden = bf.swiglu(bf.grouped_matmul(bf.permute_tokens(x, dispatch), up.mT, dispatch.offsets) / 4)
    return bf.unpermute_tokens(bf.grouped_matmul(hidden, down, dispatch.offsets), weights, dispatch)


def their_experts(x, logits, up, down):
    chosen = logits.sort(dim=-1, descending=True, stable=True).indices[:, :2]
    gate, linear = (torch.einsum("tw,tkfw->tkf", x, up[chosen]) / 4).chunk(2, -1)
    weights = logits.gather(-1, chosen).softmax(-1)
    return torch.einsum("tkf,tkfw,tk->tw", F.silu(gate) * linear, down[chosen], weights)


def clamped_glu(packed):
    # Not `clamp`: PyTorch's releases differ on the gradient of a value on the limit.
    gate, up = 2 * packed[..., ::2], packed[..., 1::2]
    gate, up = gate.where(gate <= 1.5, 1.5), up.where(up.abs() <= 1.5, 1.5 * up.sign())
    return gate * (1.702 * gate).sigmoid() * (up + 1) / 2


X, W = (3, 5, 40), (40,)
Q, K = (2, 4, 70, 16), (2, 2, 70, 16)
LINEAR = [(2, 9, 24), (37, 24), (37,)]
OFFSETS = [0, 3, 3, 50, 140]
FANCY = {"label_smoothing": 0.1, "lse_square_scale": 0.01, "softcap": 4.0}
EXTRAS = {"return_z_loss": True, "return_token_accuracy": True, "return_predicted_tokens": True}
CLAMPED = {"activation": "swish", "slope": 1.702, "limit": 1.5, "up_offset": 1.0, "interleaved": True}

CASES = {
    "rms_norm": Case([X, W], bf.rms_norm, rms),
    "rms_norm, no weight": Case([X], lambda x: bf.rms_norm(x, eps=0.5), lambda x: rms(x, eps=0.5)),
    "rms_norm, gemma": Case(
        [X, W], lambda x, w: bf.rms_norm(x, w, offset=1.0, mode="gemma"), lambda x, w: rms(x, 1 + w)
    ),
    "add_rms_norm": Case([X, X, W], bf.add_rms_norm, lambda x, r, w: (rms(x + r, w), x + r)),
    "gated_rms_norm": Case([X, X, W], bf.gated_rms_norm, lambda x, gate, w: rms(x, w) * F.silu(gate)),
    "layer_norm": Case([X, W, W], bf.layer_norm, lambda x, w, b: F.layer_norm(x, W, w, b, 1e-6)),
    "rope": Case([Q, K], bf.rope, lambda q, k, *table: (turn(q, *table), turn(k, *table)), tables(70, 16)),
    "rope, partial and interleaved": Case(
        [(7, 4, 16), (7, 2, 16)],
        lambda *given: bf.rope(*given, interleaved=True, rotary=8, tokens_first=True, in_place=True),
        lambda q, k, cos, sin: [turn(each, cos[:, None], sin[:, None], True) for each in (q, k)],
        tables(7, 8),
    ),
    "rms_norm_rope": Case(
        [(2, 9, 4, 16), (2, 9, 2, 16), (16,), (16,)],
        lambda q, k, *rest: bf.rms_norm_rope(q.transpose(1, 2), k.transpose(1, 2), *rest),
        lambda q, k, u, w, *table: [turn(rms(*each).transpose(1, 2), *table) for each in ((q, u), (k, w))],
        tables(9, 16),
    ),
    "swiglu": Case([X, X], bf.swiglu, lambda gate, up: F.silu(gate) * up),
    "swiglu, one tensor twice": Case([X], lambda x: bf.swiglu(x, x), lambda x: F.silu(x) * x),
    "swiglu, clamped": Case(
        [X], lambda x: bf.swiglu(x, gate_multiplier=2.0, down_multiplier=0.5, **CLAMPED), clamped_glu
    ),
    "geglu, packed": Case([X], bf.geglu, lambda x: F.gelu(x[..., :20], approximate="tanh") * x[..., 20:]),
    "glu_linear": Case([X, X, (9, 40)], bf.glu_linear, lambda gate, up, w: F.linear(F.silu(gate) * up, w)),
    "sdpa": Case(
        [Q, K, K], lambda *qkv: bf.sdpa(*qkv, is_causal=True), lambda *qkv: attend(*qkv, lambda i, j: j <= i)
    ),
    "sdpa, cached and windowed": Case(
        [(2, 4, 9, 16), K, (2, 2, 70, 24)],
        lambda *qkv: bf.sdpa(*qkv, None, 0.0, True, 0.3, bottom_right=True, window=(20, None), softcap=2.0),
        lambda *qkv: attend(*qkv, lambda i, j: (j <= i + 61) & (j >= i + 41), scale=0.3, softcap=2.0),
    ),
    "sdpa, bool mask": Case(
        [Q, K, K],
        bf.sdpa,
        lambda q, k, v, mask: attend(q, k, v, lambda i, j: mask),
        lambda device: [torch.rand(2, 1, 1, 70, device=device).expand(2, 1, 70, 70) < 0.7],
    ),
    "sdpa, float mask": Case(
        [Q, K, K],
        lambda q, k, v, bias: bf.sdpa(q, k, v, bias.expand(2, 4, 70, 70), deterministic=True),
        lambda q, k, v, bias: attend(q, k, v, bias=bias),
        lambda device: [torch.randn(70, 70, device=device)],
    ),
    "sdpa, packed": Case(
        [(1, 4, 140, 16), (1, 2, 140, 16), (1, 2, 140, 16)],
        lambda q, k, v: bf.sdpa(q, k, v, sequences=bf.Sequences(OFFSETS, device=q.device)),
        lambda *qkv: torch.cat([attend(*(t[:, :, a:b] for t in qkv)) for a, b in pairwise(OFFSETS)], 2),
    ),
    "cross_entropy": Case([(9, 37)], bf.cross_entropy, F.cross_entropy, targets(9)),
    "cross_entropy, every term": Case(
        [(9, 37)],
        lambda *given: bf.cross_entropy(*given, loss_dtype=torch.float32, **FANCY, **EXTRAS),
        fancy_loss,
        lambda device: [*targets(9)(device), torch.rand(37, device=device) + 0.5],
    ),
    "cross_entropy, unreduced on another axis": Case(
        [(2, 37, 5)],
        lambda x, target: bf.cross_entropy(x, target, axis=1, reduction="none", return_softmax=True),
        lambda x, target: (F.cross_entropy(x, target, reduction="none"), x.softmax(1).detach()),
        targets(2, 5),
    ),
    "cross_entropy, soft labels": Case(
        [(9, 37)],
        lambda x, labels: bf.cross_entropy(x, labels, divisor=4),
        lambda x, labels: F.cross_entropy(x, labels.to(x), reduction="sum") / 4,
        lambda device: [torch.randn(9, 37, device=device).softmax(-1)],
    ),
    "cross_entropy, of probabilities": Case(
        [(9, 37)],
        lambda x, target: bf.cross_entropy(x.abs() + 1, target, use_softmax=False, reduction="sum"),
        lambda x, target: F.nll_loss((x.abs() + 1).log(), target, reduction="sum"),
        targets(9),
    ),
    "linear_cross_entropy": Case(
        LINEAR,
        lambda h, w, b, target, count: bf.linear_cross_entropy(
            h / 4, w, target, b, divisor=count, most_tokens=5
        ),
        lambda h, w, b, target, count: (
            F.cross_entropy(F.linear(h / 4, w, b).mT, target, reduction="sum") / count
        ),
        lambda device: [*targets(2, 9)(device), torch.tensor(11)],
    ),
    "linear_cross_entropy, every term": Case(
        [(9, 24), (37, 24)],
        lambda h, w, target, weight: bf.linear_cross_entropy(
            h / 4, w, target, ce_weight=weight, most_kept=8, recompute=True, return_z_loss=True, **FANCY
        ),
        lambda h, w, *rest: fancy_loss(F.linear(h / 4, w), *rest)[:2],
        lambda device: [*targets(9)(device), torch.rand(37, device=device) + 0.5],
    ),
    "linear_log_probs": Case(
        LINEAR,
        lambda h, w, b, target: bf.linear_log_probs(h / 4, w, target, b, temperature=2.0),
        lambda h, *rest: log_probs(h / 4, *rest),
        targets(2, 9),
    ),
    "matmul": Case([X, (9, 40)], lambda x, weight: bf.matmul(x, weight.T), F.linear),
    "matmul, broadcast": Case([(2, 1, 5, 8), (3, 8, 7)], bf.matmul, torch.matmul),
    "l1_loss": Case([X, X], bf.l1_loss, F.l1_loss),
    "embedding": Case(
        [(11, 24)],
        lambda table, ids: bf.embedding(table, ids, padding_index=3),
        lambda table, ids: F.embedding(ids, table, padding_idx=3),
        lambda device: [torch.randint(11, (4, 9), device=device)],
    ),
    "route": Case(
        [(9, 6)],
        lambda logits: bf.route(logits, 2, renormalise=False)[0],
        lambda logits: logits.softmax(-1).sort(dim=-1, descending=True, stable=True).values[:, :2],
    ),
    "grouped_matmul": Case(
        [(9, 16), (3, 16, 24)],
        lambda x, weight, counts: bf.grouped_matmul(x, weight, counts=counts),
        lambda x, weight, _: torch.cat([x[:5] @ weight[0], x[5:8] @ weight[2], x[8:] @ weight[1] * 0]),
        lambda device: [torch.tensor([5, 0, 3], device=device)],
    ),
    "experts": Case([(13, 16), (13, 4), (4, 48, 16), (4, 24, 16)], our_experts, their_experts),
}
