"""A decoder layer, whose first residual sum goes into the norm after it."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from .norms import add_and_norm
from .swap import Arguments, Layer, Swap, Trial
from .trial import linear, noise


@dataclass(frozen=True)
class Decoder(Swap):
    kind = "residual"
    parameters = (
        "position_embeddings",
        "attention_mask",
        "position_ids",
        "use_cache",
        "cache",
        "past_key_values",
    )

    # There is a norm after each half too, as in Gemma.
    sandwich: bool = False

    def forward(self, layer: Layer, x: Tensor, given: Arguments) -> Any:
        normed = layer.input_layernorm(x)
        if hasattr(layer, "linear_attn"):
            mixed = layer.linear_attn(hidden_states=normed, **recurrent_arguments(given))
        else:
            mixed, _ = layer.self_attn(hidden_states=normed, **given)
        if self.sandwich:
            normed, x = add_and_norm(
                layer.pre_feedforward_layernorm, layer.post_attention_layernorm(mixed), x
            )
            return x + layer.post_feedforward_layernorm(layer.mlp(normed))
        normed, x = add_and_norm(layer.post_attention_layernorm, mixed, x)
        return x + layer.mlp(normed)

    def trial(self, layer: Layer) -> Trial:
        parts: dict[str, nn.Module] = {name: linear(8, 8) for name, _ in layer.named_children()}
        recurrent = "linear_attn" in parts
        parts["linear_attn" if recurrent else "self_attn"] = Mixer(recurrent)
        return Trial(
            parts, [(noise(2, 3, 8), {"position_embeddings": None, "attention_mask": noise(2, 3, 1)})]
        )


def recurrent_arguments(given: Arguments) -> Arguments:
    # Its cache was renamed when the other layers' was.
    return {
        "cache_params" if name == "past_key_values" else name: value
        for name, value in given.items()
        if name not in ("position_embeddings", "position_ids")
    }


class Mixer(nn.Module):
    """Stands in for attention in a trial."""

    def __init__(self, recurrent: bool) -> None:
        super().__init__()
        self.recurrent = recurrent

    def forward(self, hidden_states: Tensor, attention_mask: Tensor, **_: Any) -> Any:
        mixed = hidden_states.sin() * attention_mask
        return mixed if self.recurrent else (mixed, None)
