"""The fused optimisers. In float32 and float64 they give the bits of their plain forms."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from roundonce._modes.lowering import Lowering, require
from roundonce._ops.base.running import run
from roundonce._ops.optimisers import OptimiserStep
from roundonce.torch._dispatcher import REPRODUCIBLE, seen_by
from roundonce.torch._table.entries import kernels
from roundonce.torch._table.operands import FLOATS, number


class _Update(NamedTuple):
    state: Sequence[Tensor | None]
    method: str
    numbers: Sequence[float]
    options: dict[str, bool]


def _adam(
    is_decoupled: bool,
    *lists: list[Tensor],
    lr: float,
    beta1: float,
    beta2: float,
    weight_decay: float,
    eps: float,
    amsgrad: bool,
) -> Iterator[_Update]:
    weights, means, squares, peaks, steps = lists
    decay = 1 - lr * weight_decay if is_decoupled else weight_decay
    options = {"decoupled": is_decoupled, "decay": bool(weight_decay)}
    for *state, step in zip(
        weights, means, squares, peaks if amsgrad else [None] * len(steps), steps, strict=True
    ):
        count = step.item()
        corrected = (1 - beta2**count) ** 0.5, eps, -(lr / (1 - beta1**count))
        yield _Update(state, "adam", (decay, 1 - beta1, beta2, 1 - beta2, *corrected), options)


def _sgd(
    weights: list[Tensor],
    velocities: list[Tensor],
    *,
    weight_decay: float,
    momentum: float,
    lr: float,
    dampening: float,
    nesterov: bool,
    is_first_step: bool,
) -> Iterator[_Update]:
    options = {"decay": bool(weight_decay), "nesterov": nesterov, "first": is_first_step}
    for state in zip(weights, velocities if momentum else [None] * len(weights), strict=True):
        yield _Update((*state, None, None), "sgd", (weight_decay, momentum, 1 - dampening, -lr), options)


def _adagrad(
    *lists: list[Tensor], lr: float, lr_decay: float, weight_decay: float, eps: float
) -> Iterator[_Update]:
    for *state, step in zip(*lists, strict=True):
        numbers = weight_decay, eps, -(lr / (1 + (step.item() - 1) * lr_decay))
        yield _Update((*state, None, None), "adagrad", numbers, {"decay": bool(weight_decay)})


def _stepped(update: _Update, grad: Tensor, scale: float) -> Sequence[Any]:
    state, method, numbers, options = update
    chosen = tuple([name for name, is_on in options.items() if is_on])
    working = torch.promote_types(grad.dtype, torch.float32)
    arrays = tuple(
        [number(each, grad.device, place, working) for place, each in enumerate((scale, *numbers))]
    )
    weight, first, second, third = state
    return run(OptimiserStep(weight, first, second, third, grad, arrays, method, chosen))  # type: ignore[no-any-return]


def _stepping(updates: Callable[..., Iterator[_Update]]) -> Lowering:
    def step(
        weights: list[Tensor],
        grads: list[Tensor],
        *lists: list[Tensor],
        lr: float | Tensor,
        maximize: bool,
        grad_scale: Tensor | None = None,
        found_inf: Tensor | None = None,
        **how: Any,
    ) -> None:
        if found_inf is not None and found_inf.item():
            return
        scale = 1.0 if grad_scale is None else grad_scale.item()
        for update, grad in list(zip(updates(weights, *lists, lr=float(lr), **how), grads, strict=True)):
            for old, new in zip(
                update.state, _stepped(update, grad, -scale if maximize else scale), strict=True
            ):
                if old is not None:
                    old.copy_(new)
            if grad_scale is not None:
                grad.div_(grad_scale)

    def lowering(proceed: Callable[..., None], /, *args: Any, **keywords: Any) -> None:
        is_covered = all(each.dtype in FLOATS and not each.is_meta for each in args[0])
        require(is_covered, "it is covered in real floats of 16 bits or more")
        seen_by(REPRODUCIBLE, step, *args, **keywords)

    return lowering


_UPDATES: dict[str, Callable[..., Iterator[_Update]]] = {
    "_fused_adagrad_": _adagrad,
    "_fused_adam_": partial(_adam, False),
    "_fused_adamw_": partial(_adam, True),
    "_fused_sgd_": _sgd,
}
TABLE = kernels({name: _stepping(updates) for name, updates in _UPDATES.items()})
