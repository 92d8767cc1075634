"""The stack of decoder layers, which hands them a layout where it would build masks."""

import copy
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers.utils.import_utils import is_tracing

from .._autocast import FLOATS
from . import layout
from .attention import Attention, attend_masked, cache_of, known_cache, replaceable
from .layout import Layout
from .swap import DEVICES, Arguments, Layer, Swap, Trial, swap_of
from .trial import linear, noise


def attentions(stack: Layer) -> list[Any]:
    return [getattr(layer, "self_attn", None) for layer in stack.layers if not hasattr(layer, "linear_attn")]


@dataclass(frozen=True)
class Stack(Swap):
    kind = "masks"
    parameters = ("attention_mask", "position_ids", "inputs_embeds", "use_cache", "cache", "past_key_values")

    # Positions of `[batch, tokens]` can mark packed sequences.
    flat_positions_pack: bool = True
    # Some layers are recurrent, and take the padding mask as it is.
    recurrent: bool = False

    def obstacle(self, layer: Layer) -> str | None:
        swapped = all(isinstance(swap_of(each), Attention) for each in attentions(layer))
        return None if swapped else "an attention layer that was left needs its masks"

    def forward(self, layer: Layer, x: Tensor, given: Arguments) -> None:
        embeds = given.get("inputs_embeds")
        inputs = x if embeds is None else embeds
        if inputs is None or inputs.shape[1] < 2 or inputs.device.type not in DEVICES:
            return
        plan = self.layout_of(layer, inputs, given) if self.is_causal_and_ours(layer, given) else None
        if plan is None:
            return
        # transformers hands on any mask of four axes. A layer that reads this one fails on its size.
        mask = inputs.new_empty((0, 0, 0, 0), dtype=torch.bool)
        given["attention_mask"] = (
            {"full_attention": mask, "linear_attention": plan.kept} if self.recurrent else mask
        )
        given[layout.KEYWORD] = plan

    def is_causal_and_ours(self, stack: Layer, given: Arguments) -> bool:
        config = stack.config
        return (
            given.get("is_causal", getattr(config, "is_causal", None)) in (None, True)
            and replaceable(config, given)
            and known_cache(cache_of(given))
            and self.obstacle(stack) is None
            and all(each.is_causal for each in attentions(stack))
            and stack.norm.weight.dtype in FLOATS
            and next(stack.rotary_emb.parameters(), None) is None
        )

    def layout_of(self, stack: Layer, inputs: Tensor, given: Arguments) -> Layout | None:
        """`None` where only transformers' own masks say what it would compute."""
        mask, cache = given.get("attention_mask"), cache_of(given)
        batch, tokens = inputs.shape[:2]
        past = 0 if cache is None else cache.get_seq_length()
        name = stack.config._attn_implementation
        flash = name.startswith("flash")

        if mask is not None:
            if not isinstance(mask, Tensor) or mask.shape != (batch, past + tokens):
                return None
            kept = mask.to(inputs.device, torch.bool)
            plan = Layout(kept=kept) if is_tracing(kept) else layout.padded(kept)
            if plan.kept is not None:
                # Eager attention gives a query with no key the mean of all values, and not zeros.
                return None if past or name == "eager" or (flash and is_tracing(kept)) else plan
        if given.get("cu_seq_lens_q") is not None and given.get("cu_seq_lens_k") is not None:
            return (
                None if past else Layout((given["cu_seq_lens_q"].tolist(), given["cu_seq_lens_k"].tolist()))
            )

        # As in transformers, a mask or a cache turns packing off, except under flash attention.
        positions = self.text_positions(given.get("position_ids"))
        if positions is None or past or not (flash or (mask is None and not caches(stack, given))):
            return Layout()
        return None if is_tracing(positions) else layout.packed(positions, batch)

    def text_positions(self, positions: Tensor | None) -> Tensor | None:
        if positions is not None and positions.dim() == 3:
            # The text's own come before time, height and width.
            return positions[0] if len(positions) == 4 else None
        return positions if self.flat_positions_pack else None

    def trial(self, layer: Layer) -> Trial:
        config = copy.copy(layer.config)
        if getattr(config, "sliding_window", None) is not None:
            config.sliding_window = 3
        parts = {
            "config": config,
            "layers": nn.ModuleList(StandIn(each) for each in layer.layers),
            "norm": linear(8, 8),
            "rotary_emb": NoTables(),
            "training": False,
        }
        positions = torch.tensor([[0, 1, 0, 1, 2, 3]] * 2)
        batches: list[Arguments] = [
            {"attention_mask": torch.tensor([[0, 1, 1, 1, 1, 1], [1, 1, 1, 1, 0, 0]])},
            {"position_ids": positions},
            {"position_ids": positions.expand(4, -1, -1)}
            if "mrope_section" in config.rope_parameters
            else {},
            {"position_ids": positions, "use_cache": True},
        ]
        calls = [{"inputs_embeds": noise(2, 6, 8), "use_cache": False} | batch for batch in batches]
        return Trial(parts, [(None, given) for given in calls], attention="sdpa")


def caches(stack: Layer, given: Arguments) -> bool:
    """Whether the stack has a cache, or will make one."""
    wanted = stack.config.use_cache if given.get("use_cache") is None else given["use_cache"]
    checkpoints = stack.gradient_checkpointing and stack.training and torch.is_grad_enabled()
    return cache_of(given) is not None or bool(wanted and not checkpoints)


class StandIn(nn.Module):
    """A layer of a trial, whose result shows which keys it was allowed."""

    _backfuse_swap = Attention()
    is_causal = True

    def __init__(self, layer: Layer) -> None:
        super().__init__()
        self.recurrent = hasattr(layer, "linear_attn")
        swap = None if self.recurrent else swap_of(layer.self_attn)
        self.window = 3 if isinstance(swap, Attention) and swap.window(layer.self_attn) is not None else None

    @property
    def self_attn(self) -> "StandIn":
        return self

    def forward(self, x: Tensor, attention_mask: Tensor | None, **given: Any) -> Tensor:
        if self.recurrent:
            return x if attention_mask is None else x + attention_mask[..., None] - 1
        heads = x.sin()[:, None]
        plan: Layout | None = given.get(layout.KEYWORD)
        if plan is None:
            return x + attend_masked(heads, heads, heads, attention_mask, causal=True)[:, 0] / 16
        return x + plan.attend(heads, heads, heads, self.window)[:, 0] / 16


class NoTables(nn.Module):
    def forward(self, *_args: Any, **_kwargs: Any) -> None:
        return None
