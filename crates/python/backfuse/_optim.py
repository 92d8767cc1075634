"""AdamW with float32 state, and float32 master weights for 16-bit parameters."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from ._calls import run_forward

_STATE = ("exp_avg", "exp_avg_sq", "next_step", "master")
# The parameter and its state, among the native op's tensors.
_WRITTEN = (0, 2, 3, 4, 5)


class AdamW(torch.optim.Optimizer):
    """As `torch.optim.AdamW`, but updates too small for a 16-bit parameter add up in its master weight.

    `grad_scale` multiplies each gradient first. It and `lr` may be float32 tensors on the parameters' device.
    """

    def __init__(
        self,
        params: Iterable[Any],
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.01,
        *,
        grad_scale: float | Tensor = 1.0,
    ) -> None:
        defaults = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "grad_scale": grad_scale,
        }
        super().__init__(params, defaults)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        for group in self.param_groups:
            on_device = {
                name: group[name] for name in ("lr", "grad_scale") if isinstance(group[name], Tensor)
            }
            options = group | dict.fromkeys(on_device, 0.0)
            for parameter in group["params"]:
                if parameter.grad is None:
                    continue
                state = self.state[parameter] = self.state[parameter] or _first_state(parameter)
                tensors = [parameter.detach(), parameter.grad, *map(state.get, _STATE)]
                tensors += [on_device.get("lr"), on_device.get("grad_scale")]
                run_forward("adamw", tensors, options, written=_WRITTEN)
        return loss

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        # PyTorch would round the state to each parameter's dtype.
        super().load_state_dict(state_dict | {"state": {}})
        for saved, group in zip(state_dict["param_groups"], self.param_groups, strict=True):
            for key, parameter in zip(saved["params"], group["params"], strict=True):
                for name, tensor in state_dict["state"].get(key, {}).items():
                    self.state[parameter][name] = _state_from(tensor, parameter.device)


def _state_from(tensor: Tensor, device: torch.device) -> Tensor:
    return tensor.detach().to(device, torch.float32, copy=True, memory_format=torch.contiguous_format)


def _first_state(parameter: Tensor) -> dict[str, Tensor]:
    state = {name: parameter.new_zeros(parameter.shape, dtype=torch.float32) for name in _STATE[:2]}
    state["next_step"] = parameter.new_ones((), dtype=torch.float32)
    if parameter.dtype != torch.float32:
        state["master"] = _state_from(parameter, parameter.device)
    return state
