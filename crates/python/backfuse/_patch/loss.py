"""A language model's head and loss."""

import inspect
import typing
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from transformers.loss.loss_utils import ForCausalLMLoss
from transformers.utils import ModelOutput

import backfuse

from .swap import Arguments, Layer, Swap, Trial, plain_linear, supported
from .trial import linear, noise


@dataclass(frozen=True)
class Loss(Swap):
    kind = "loss"
    parameters = None

    softcap: bool = False
    # From the model's own module.
    output: type = ModelOutput
    balancing_loss: Callable[..., Tensor] | None = None

    def fitted(self, layer: Layer) -> "Loss":
        forward = inspect.unwrap(type(layer).forward)
        returned = typing.get_type_hints(forward)["return"]
        options = typing.get_args(returned) or (returned,)
        output = next(each for each in options if inspect.isclass(each) and issubclass(each, ModelOutput))
        return replace(
            self, output=output, balancing_loss=forward.__globals__.get("load_balancing_loss_func")
        )

    def obstacle(self, layer: Layer) -> str | None:
        return None if layer.loss_function is ForCausalLMLoss else "it has a loss function of its own"

    def forward(self, layer: Layer, x: Tensor, given: Arguments) -> Any:
        labels, keep = given.get("labels"), given.get("logits_to_keep", 0)
        if labels is None or not isinstance(keep, int) or keep != 0 or self.obstacle(layer) is not None:
            return None
        named = layer.config.return_dict if given.get("return_dict") is None else given["return_dict"]
        # Evaluation reads the logits, and a tuple without them would move its other members.
        needs_logits = not (layer.training and named)
        softcap = layer.config.final_logit_softcapping if self.softcap else None
        if needs_logits and softcap is not None:
            return None

        inputs = {name: value for name, value in given.items() if name not in ("labels", "logits_to_keep")}
        outputs = layer.model(**inputs | {"input_ids": x, "return_dict": True})
        fields = dict(outputs.items())
        hidden, head = fields.pop("last_hidden_state"), layer.lm_head

        if not needs_logits and plain_linear(head) and supported(hidden):
            targets, options = targets_and_options(given, hidden.device)
            rows = hidden.flatten(end_dim=-2)
            loss = backfuse.linear_cross_entropy(
                rows, head.weight, targets, head.bias, softcap=softcap, **options
            )
        else:
            logits = head(hidden)
            targets, options = targets_and_options(given, logits.device)
            # transformers takes the loss in f32 too, also from wider logits.
            rows = (logits if supported(logits) else logits.float()).flatten(end_dim=-2)
            loss = backfuse.cross_entropy(rows, targets, softcap=softcap, loss_dtype=torch.float32, **options)
            fields["logits"] = logits if softcap is None else None

        if self.balancing_loss is not None and fields.get("router_logits") is not None:
            config = layer.config.get_text_config()
            fields["aux_loss"] = self.balancing_loss(
                fields["router_logits"],
                config.num_experts,
                config.num_experts_per_tok,
                given.get("attention_mask"),
            )
            share = getattr(layer, "router_aux_loss_coef", config.router_aux_loss_coef)
            loss = loss + share * fields["aux_loss"].to(loss.device)
        result = self.output(loss=loss, **fields)
        return result if named else result.to_tuple()

    def trial(self, layer: Layer) -> Trial:
        config = layer.config.get_text_config()
        # Large enough for a cap on the logits to show.
        outputs = Outputs(last_hidden_state=noise(2, 3, 2) * 20)
        if self.balancing_loss is not None:
            outputs["router_logits"] = (noise(6, config.num_experts),)
        ids = torch.tensor([[1, 2, 3], [3, 2, 1]])
        given = {
            "labels": ids,
            "attention_mask": ids != 1,
            "output_router_logits": "router_logits" in outputs,
        }
        parts = {"model": lambda *_args, **_kwargs: outputs, "lm_head": linear(2, config.vocab_size)}
        return Trial(parts, [(ids, given | {"num_items_in_batch": 7})])


def targets_and_options(given: Arguments, device: torch.device) -> tuple[Tensor, Arguments]:
    ignored, targets = given.get("ignore_index", -100), given.get("shift_labels")
    if targets is None:
        targets = functional.pad(given["labels"][..., 1:], (0, 1), value=ignored)
    return targets.flatten().to(device), {"ignore_index": ignored, "divisor": given.get("num_items_in_batch")}


class Outputs(dict[Any, Any]):
    """Stands in for whichever class the stack returns."""

    def __getattr__(self, name: str) -> Any:
        return self.get(name)

    def __missing__(self, index: int) -> Any:
        return list(self.values())[index]
