"""Walks a model, and gives each layer its swap or a reason."""

import inspect
import logging
from collections.abc import Collection

import torch
from torch import nn
from torch.nn.utils import parametrize

import backfuse

from .families import KINDS, swap_for
from .report import PatchReport
from .swap import DEVICES, Layer, Swap, forward_slot, install, parameter_names, swap_of
from .trial import verify

LOG = logging.getLogger("backfuse")


def patch(model: nn.Module, *, leave: Collection[str] = ()) -> PatchReport:
    """Swaps the fused ops into `model`, a model of transformers with or without peft, and no other.

    Parameters and the config are untouched. In training mode, a call with `labels` then returns no logits.
    Call it again after adding adapters.

    `leave` names kinds of swap to do without: "norm", "residual", "attention", "masks", "mlp", "experts",
    "lora" and "loss".
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"patch: model is a {type(model).__name__}, expected a torch.nn.Module")
    if isinstance(leave, str) or not KINDS.issuperset(leave):
        raise ValueError(f"patch: leave is {leave!r}, expected a collection of {sorted(KINDS)}")

    weights = [each for each in model.parameters() if each.is_floating_point()]
    device = next((each.device for each in weights if not each.is_meta), torch.device("meta"))
    report = PatchReport(str(device))
    unusable = device_obstacle(device)
    if any(each.dtype == torch.float64 for each in weights):
        unusable = "the ops do not take float64"

    layers = dict(model.named_modules())
    # Innermost first, since a swap may depend on those inside its layer.
    for name, layer in reversed(layers.items()):
        swap = swap_of(layer) or swap_for(layer, layers.get(name.rpartition(".")[0], model))
        if isinstance(swap, str):
            report.left[name] = swap
        elif swap is not None:
            asked = "it was asked to be left" if swap.kind in leave else None
            reason = None if swap_of(layer) else asked or unusable or attempt(layer, swap, report)
            if reason is None:
                report.patched[name] = swap.kind
            else:
                report.left[name] = reason
    report.patched, report.left = (dict(reversed(each.items())) for each in (report.patched, report.left))
    if not report.patched:
        report.left.setdefault("", "none of its layers could be swapped")
        LOG.warning("%s", report)
    return report


def device_obstacle(device: torch.device) -> str | None:
    # The weights of such a model come later, and each call checks where they are.
    if device.type == "meta":
        return None
    if device.type not in DEVICES:
        return f"the ops do not run on {device.type}"
    try:
        backfuse.rms_norm(torch.ones(1, 8, dtype=torch.float32, device=device))
    except Exception as error:
        LOG.exception("The ops do not run on %s", device)
        return f"the ops do not run on {device}: {error}"
    return None


def attempt(layer: Layer, swap: Swap, report: PatchReport) -> str | None:
    """Installs the swap, or says why not."""
    try:
        reason = code_obstacle(layer, swap) or swap.obstacle(layer)
        if reason is None:
            swap = swap.fitted(layer)
            verify(layer, swap)
            install(layer, swap)
    except Exception as error:
        reason = f"the swap failed its trial against this {type(layer).__name__}, with {type(error).__name__}"
        # Once for all the layers that fail alike.
        if reason not in report.left.values():
            LOG.exception("Leaving %s as it is", type(layer).__name__)
    return reason


def code_obstacle(layer: Layer, swap: Swap) -> str | None:
    if getattr(getattr(layer, forward_slot(layer)), "__func__", None) is not type(layer).forward:
        return "its forward was replaced on the instance"
    if inspect.unwrap(type(layer).forward).__module__.partition(".")[0] not in (
        "transformers",
        "peft",
        "torch",
    ):
        return "its forward was replaced in its class"
    if parametrize.is_parametrized(layer):
        return "it has parametrizations, which need its class"
    if swap.parameters is not None:
        unknown = [name for name in parameter_names(type(layer))[1:] if name not in swap.parameters]
        if unknown:
            return f"this version of it takes {', '.join(unknown)}"
    return None
