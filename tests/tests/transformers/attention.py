"""Writes attention's inputs, and its results in f64 and in PyTorch's 16 bits, as safetensors."""

import sys

import torch
from safetensors.torch import save
from torch.nn.functional import scaled_dot_product_attention

DEVICES = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]
# Tokens, head size, and the spread of the queries: 4 gives a peaked softmax.
SIZES = [(333, 64, 1), (200, 128, 4), (130, 256, 1)]


def results(inputs, upstream, dtype, device, kind, mask):
    leaves = [x.to(device, dtype, copy=True).requires_grad_() for x in inputs]
    if mask is not None:
        mask = mask.to(device, dtype if mask.is_floating_point() else None)
    out = scaled_dot_product_attention(*leaves, mask, is_causal=kind == "causal", enable_gqa=True)
    return [out.detach(), *torch.autograd.grad(out, leaves, upstream.to(device, dtype))]


def main():
    torch.manual_seed(0)
    tensors = {}
    for dtype in (torch.bfloat16, torch.float16):
        for tokens, size, spread in SIZES:
            masks = {"bool": torch.rand(tokens, tokens) < 0.5, "bias": torch.randn(tokens, tokens).to(dtype)}
            for kind, mask in ({"full": None, "causal": None} | masks).items():
                q, k, v, upstream = (torch.randn(1, heads, tokens, size).to(dtype) for heads in (4, 2, 2, 4))
                inputs = [q * spread, k, v]
                roles = {
                    "input": [upstream, *inputs] + ([] if mask is None else [mask]),
                    "exact": [x.float() for x in results(inputs, upstream, torch.float64, "cpu", kind, mask)],
                } | {device: results(inputs, upstream, dtype, device, kind, mask) for device in DEVICES}
                for role, values in roles.items():
                    for index, value in enumerate(values):
                        tensors[f"{kind} {dtype} {tokens}x{size}/{role}{index}"] = value.cpu().contiguous()
    sys.stdout.buffer.write(save(tensors))


main()
