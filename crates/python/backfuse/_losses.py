"""Cross entropy, from logits or fused with the output layer, and the L1 loss."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import torch
from torch import Tensor

from ._autocast import is_autocasting, lowered, promoted
from ._distributed import name_of
from ._op import Op
from ._signature import Form, Signature

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

Reduction = Literal["mean", "sum", "none"]


class Loss(NamedTuple):
    """A loss with the extras that were asked for, none of which has a gradient."""

    loss: Tensor
    z_loss: Tensor | None
    token_accuracy: Tensor | None
    predicted_tokens: Tensor | None
    softmax: Tensor | None


_RETURNS = ("return_z_loss", "return_token_accuracy", "return_predicted_tokens")
_CRITERION = {
    "ignore_index": "int",
    "reduction": "str",
    "label_smoothing": "float",
    "lse_square_scale": "float",
    "softcap": "float?",
    "divisor": "float?",
    "group": "str?",
    **dict.fromkeys(_RETURNS, "bool"),
}
_LOGITS = {
    "axis": "int",
    "use_softmax": "bool",
    "loss_dtype": "ScalarType?",
    "in_place": "bool",
    "overwrite_logits": "bool",
    "return_softmax": "bool",
}
_CHUNKING = {
    "scratch_bytes": "int?",
    "most_tokens": "int?",
    "most_kept": "SymInt?",
    "recompute": "bool",
    "allow_tf32": "bool",
}


def _loss_forms(tokens: Sequence[int], dtype: torch.dtype, options: dict[str, Any]) -> list[Form]:
    shape = tokens if options["reduction"] == "none" else []
    extras = Form(shape, dtype), Form(shape, torch.float32), Form(tokens, torch.int64)
    return [Form(shape, dtype), *(form for form, name in zip(extras, _RETURNS, strict=True) if options[name])]


def _logits_forms(logits: Tensor, *_: Tensor, **options: Any) -> list[Form]:
    tokens = [size for axis, size in enumerate(logits.shape) if axis != options["axis"] % logits.dim()]
    dtype = options["loss_dtype"] or logits.dtype
    return _loss_forms(tokens, dtype, options) + [Form(logits.shape, dtype)] * int(options["return_softmax"])


_cross_entropy = Op(
    Signature(
        "cross_entropy", ["logits"], ["target", "weight", "divisor"], _CRITERION | _LOGITS, _logits_forms
    )
)
_linear = Op(
    Signature(
        "linear_cross_entropy",
        ["hidden", "weight", "bias"],
        ["target", "ce_weight", "divisor"],
        _CRITERION | _CHUNKING,
        lambda hidden, *_, **options: _loss_forms(hidden.shape[:-1], torch.float32, options),
    )
)
_log_probs = Op(
    Signature(
        "linear_log_probs",
        ["hidden", "weight", "bias"],
        ["target"],
        {"temperature": "float", "softcap": "float?", "ignore_index": "int", "group": "str?"} | _CHUNKING,
        lambda hidden, *_, **__: [Form(hidden.shape[:-1], torch.float32)] * 2,
        differentiable_results=2,
    )
)
_from_softmax = Op(
    Signature(
        "cross_entropy_backward_from_softmax",
        [],
        ["softmax", "target", "upstream"],
        {"ignore_index": "int", "dtype": "ScalarType"},
        lambda softmax, *_, dtype, **__: [Form(softmax.shape, dtype)],
        differentiable_results=0,
    )
)
_l1 = Op(
    Signature(
        "l1_loss",
        ["input", "target"],
        [],
        {"reduction": "str"},
        lambda input, _, reduction: [Form(input.shape if reduction == "none" else [], input.dtype)],
    )
)


def _divisor(divisor: float | Tensor | None, beside: Tensor) -> tuple[Tensor | None, float | None]:
    """As a tensor or as a number. The compiler would compile again for each new number."""
    if isinstance(divisor, Tensor):
        return divisor.to(beside.device, torch.float32), None
    if divisor is not None and torch.compiler.is_compiling():
        return torch.scalar_tensor(divisor, dtype=torch.float32, device=beside.device), None
    return None, divisor


def _packed(results: Sequence[Tensor], returns: Sequence[bool]) -> Any:
    if len(results) == 1:
        return results[0]
    extras = iter(results[1:])
    return Loss(results[0], *[next(extras) if is_wanted else None for is_wanted in returns])


def cross_entropy(
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: Reduction = "mean",
    label_smoothing: float = 0.0,
    lse_square_scale: float = 0.0,
    softcap: float | None = None,
    axis: int = -1,
    use_softmax: bool = True,
    loss_dtype: torch.dtype | None = None,
    divisor: float | Tensor | None = None,
    in_place: bool = False,
    overwrite_logits: bool = False,
    group: "ProcessGroup | None" = None,
    return_z_loss: bool = False,
    return_token_accuracy: bool = False,
    return_predicted_tokens: bool = False,
    return_softmax: bool = False,
) -> Any:
    """The loss of `logits [.., classes]` against classes `target [..]`, or soft labels of their shape.

    Returns a tensor or, with any `return_` option, a `Loss`. A mean over no kept token is 0.

    Args:
        weight: For each class.
        lse_square_scale: Adds the z-loss: this times the square of the logits' log-sum-exp.
        softcap: Replaces each logit by `softcap * tanh(logit / softcap)`.
        axis: The class axis. The default is the last, where PyTorch's is the second.
        use_softmax: Turn it off if the input is probabilities.
        loss_dtype: float32, as under autocast, or by default the logits' dtype.
        divisor: In place of what a mean divides by, such as the tokens of all micro-batches.
        in_place: Lets backward use up what forward saved. A second backward is then refused.
        overwrite_logits: Gives up the logits' memory, unless they are a leaf or a view of one.
        group: The ranks over which the classes are split, in rank order. Every rank gives all targets.
    """
    if loss_dtype is None and is_autocasting(logits):
        loss_dtype = torch.float32
    # As PyTorch refuses to write a leaf that needs a gradient.
    if overwrite_logits and isinstance(logits, Tensor) and not torch.compiler.is_compiling():
        overwrite_logits = not (logits if logits._base is None else logits._base).is_leaf
    on_device, on_host = _divisor(divisor, logits)
    returns = return_z_loss, return_token_accuracy, return_predicted_tokens, return_softmax
    results = _cross_entropy(
        logits,
        target,
        weight,
        on_device,
        ignore_index=ignore_index,
        reduction=reduction,
        label_smoothing=label_smoothing,
        lse_square_scale=lse_square_scale,
        softcap=softcap,
        divisor=on_host,
        group=name_of(group),
        axis=axis,
        use_softmax=use_softmax,
        loss_dtype=loss_dtype,
        in_place=in_place,
        overwrite_logits=overwrite_logits,
        **dict(zip((*_RETURNS, "return_softmax"), returns, strict=True)),
    )
    return _packed(results, returns)


def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    *,
    ce_weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: Reduction = "mean",
    label_smoothing: float = 0.0,
    lse_square_scale: float = 0.0,
    softcap: float | None = None,
    divisor: float | Tensor | None = None,
    group: "ProcessGroup | None" = None,
    main_grad: Tensor | None = None,
    scratch_bytes: int | None = None,
    most_tokens: int | None = None,
    most_kept: int | None = None,
    recompute: bool = False,
    allow_tf32: bool = False,
    return_z_loss: bool = False,
    return_token_accuracy: bool = False,
    return_predicted_tokens: bool = False,
) -> Any:
    """`cross_entropy(linear(hidden, weight, bias), target)` in float32, without holding all the logits.

    Args:
        ce_weight: For each class.
        group: The ranks over which the rows of `weight` and `bias` are split.
        main_grad: Backward adds the weight's gradient into this, and not into `weight.grad`.
        scratch_bytes: The most that it holds for logits: by default 128 MiB on the CPU, and else 1 GiB.
        most_tokens: In a chunk.
        most_kept: A promise that no more tokens than this count, so that an accelerator can skip the rest.
        recompute: Keeps nothing between forward and backward, which costs a fourth matrix product.
        allow_tf32: Lets a GPU cut float32 inputs to 11 significant bits.
    """
    on_device, on_host = _divisor(divisor, hidden)
    returns = return_z_loss, return_token_accuracy, return_predicted_tokens
    results = _linear(
        *lowered(hidden, weight, bias),
        target,
        ce_weight,
        on_device,
        ignore_index=ignore_index,
        reduction=reduction,
        label_smoothing=label_smoothing,
        lse_square_scale=lse_square_scale,
        softcap=softcap,
        divisor=on_host,
        group=name_of(group),
        main_grad=main_grad,
        **dict(zip(_RETURNS, returns, strict=True)),
        **dict(zip(_CHUNKING, (scratch_bytes, most_tokens, most_kept, recompute, allow_tf32), strict=True)),
    )
    return _packed(results, (*returns, False))


def linear_log_probs(
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    *,
    temperature: float = 1.0,
    softcap: float | None = None,
    ignore_index: int = -100,
    group: "ProcessGroup | None" = None,
    main_grad: Tensor | None = None,
    scratch_bytes: int | None = None,
    most_tokens: int | None = None,
    most_kept: int | None = None,
    recompute: bool = False,
    allow_tf32: bool = False,
) -> tuple[Tensor, Tensor]:
    """For each token, its target's log-probability and its entropy, in float32 and both differentiable.

    `temperature` divides the logits after the cap. The other options are those of `linear_cross_entropy`.
    """
    log_probs, entropies = _log_probs(
        *lowered(hidden, weight, bias),
        target,
        temperature=temperature,
        softcap=softcap,
        ignore_index=ignore_index,
        group=name_of(group),
        main_grad=main_grad,
        **dict(zip(_CHUNKING, (scratch_bytes, most_tokens, most_kept, recompute, allow_tf32), strict=True)),
    )
    return log_probs, entropies


def cross_entropy_backward_from_softmax(
    softmax: Tensor,
    target: Tensor,
    upstream: Tensor,
    *,
    ignore_index: int = -100,
    dtype: torch.dtype = torch.bfloat16,
) -> Tensor:
    """`(softmax - one_hot(target)) * upstream`, rounded once. `upstream` is one number, or one a token."""
    return _from_softmax(softmax, target, upstream, ignore_index=ignore_index, dtype=dtype)[0]


def l1_loss(input: Tensor, target: Tensor, *, reduction: Reduction = "mean") -> Tensor:
    """`|input - target|`, reduced, for tensors of one shape. A tie or a NaN passes no gradient."""
    return _l1(*promoted(input, target), reduction=reduction)[0]
