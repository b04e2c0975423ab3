"""Functions whose gradient has several steps, which we take in one pass.

In all but the plain case, and for the other rules, autograd takes the same steps, to the same bits.
"""

import contextlib
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from roundonce._core.dtypes import FLOAT32, DType
from roundonce._core.formulas import Body, Value
from roundonce._dispatch.settings import applying, current_settings
from roundonce._modes.lowering import DECLINED
from roundonce._ops.base.running import run
from roundonce._ops.stepwise import WHOLE_POWER, Stepwise, StepwiseGrad, arrays_read, numbers_for, rules_for
from roundonce.torch._dispatcher import Proceed, has_memory, is_observed, unseen
from roundonce.torch._table import elementary
from roundonce.torch._table.entries import Entry
from roundonce.torch._table.operands import NARROW, Operand, as_arrays
from roundonce.torch._whole import has_storage, may_take

_CALLS: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": torch.div,  # a number over a tensor would take its reciprocal first
    "negate": operator.neg,
    "less": operator.lt,
    "equal": operator.eq,
    "and": operator.and_,
    "or": operator.or_,
    **dict.fromkeys(["convert", "tabulable"], lambda x: x),
}


class _OneByOne:
    """The machine that makes a call for each step, for a backward pass that something is to see."""

    def apply(self, operation: str, operands: Sequence[Value], dtype: DType, detail: Any = None) -> Value:
        values = [each.handle for each in operands]
        if operation in ("constant", WHOLE_POWER):
            return Value(self, torch.pow(values[0], detail) if values else detail, dtype)
        return Value(self, (_CALLS.get(operation) or getattr(torch, operation))(*values), dtype)

    def __call__(self, rule: Body, values: dict[str, Operand]) -> Any:
        return rule(**{name: Value(self, each, FLOAT32) for name, each in values.items()}).handle


def _result(formula: str, number: float, dtype: torch.dtype, operands: Sequence[Operand]) -> Any:
    return run(Stepwise(tuple(as_arrays(operands)), formula, number, NARROW[dtype]))


class _Recorded(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, formula: str, number: float, dtype: torch.dtype, *operands: Any) -> Any:
        result = _result(formula, number, dtype, operands)
        known, rules = dict(zip(("x", "other"), operands, strict=False), result=result), []
        for rule, is_wanted in zip(rules_for(formula, number), context.needs_input_grad[3:], strict=True):
            rules.append(rule if is_wanted else None)
        read = known if formula == "pow" else {name for rule in rules if rule for name in arrays_read(rule)}
        # What autograd would save, in its order, since a checkpoint may be recomputed without us.
        saved = [key for key in ("other", "x", "result") if key in read and isinstance(known[key], Tensor)]
        context.save_for_backward(*[known[key] for key in saved])
        context.set_materialize_grads(False)
        scalars = {key: each for key, each in known.items() if not isinstance(each, Tensor)}
        context.call = formula, number, rules, saved, scalars, current_settings()
        return result

    @staticmethod
    def backward(context: Any, grad: Tensor | None) -> Any:
        formula, number, rules, saved, scalars, settings = context.call
        found: list[Tensor | None] = [None] * len(rules)
        if grad is None:
            return None, None, None, *found
        tensors = context.saved_tensors
        known = dict(zip(saved, tensors, strict=True), **scalars, g=grad)
        is_plain = _are_plain(grad, *tensors)
        is_seen = torch.is_grad_enabled() or torch.is_autocast_enabled(grad.device.type) or is_observed()
        for place, rule in reversed(
            [*enumerate(rules)]
        ):  # autograd's order decides a second derivative's sums
            if rule and (is_seen or not is_plain):
                values = {name: known[name] for name in arrays_read(rule)}
                found[place] = _OneByOne()(rule, values | numbers_for(formula, number))
            elif rule:  # autograd sums it, if the operand was broadcast
                arrays = tuple(unseen(as_arrays, [known[name] for name in arrays_read(rule)]))
                with applying(settings):
                    found[place] = unseen(
                        run, StepwiseGrad(arrays, formula, number, place, (), (*grad.shape,))
                    )
        return None, None, None, *found


def _are_plain(*tensors: Tensor) -> bool:
    """A gradient of zeros may have no memory."""
    return may_take(*tensors) and all(has_storage(each) and each.data_ptr() for each in tensors)


def _plain_type(args: Sequence[Any]) -> torch.dtype | None:
    tensors = [each for each in args if type(each) not in (int, float)]
    if not tensors or not all(isinstance(each, Tensor) for each in tensors):
        return None
    first, last = tensors[0], tensors[-1]
    is_alike = first is last or (first.dtype is last.dtype and first.device == last.device)
    return first.dtype if is_alike and first.dtype in NARROW and _are_plain(*tensors) else None


def _is_wide(args: Sequence[Any]) -> bool:
    tensors = [each for each in args if isinstance(each, Tensor)]
    is_dense = tensors and all(map(has_memory, tensors))
    return bool(is_dense) and torch.result_type(args[0], args[-1]) is torch.float64


@elementary.ours
def _in_float64(formula: str, *args: Any) -> Tensor | None:
    """Reciprocals and squares keep the gradients that they have always had."""
    if formula == "reciprocal" or (formula == "power" and args[1] in (0, 1, 2)):
        return None
    if formula == "power" and args[1] == 0.5:
        formula, args = "sqrt", args[:1]
    return elementary.formula("pow" if args[1:] else formula, torch.float64, args)


def _lowering(formula: str, proceed: Proceed, /, *args: Any) -> Any:
    if (dtype := _plain_type(args)) is None and _is_wide(args):
        with contextlib.suppress(*DECLINED):
            if (result := _in_float64(formula, *args)) is not None:
                return result
    if dtype is None or is_observed() or (formula == "power" and args[1] in (0, 1)):
        return proceed(*args)
    number, operands = 0.0, (1.0, *args) if formula == "reciprocal" else args
    if formula in ("power", "exponential"):
        x, given = args if formula == "power" else args[::-1]
        number, operands = float(given), (x,)
    try:
        if torch.is_grad_enabled() and any(getattr(each, "requires_grad", False) for each in operands):
            return _Recorded.apply(formula, number, dtype, *operands)  # type: ignore[no-untyped-call]
        return _result(formula, number, dtype, operands)
    except DECLINED:
        return proceed(*args)  # PyTorch says what is wrong


# `div` is left out: torch.func wraps the 3 of `x / 3` in a tensor that PyTorch cannot hand to Python.
_FORMULAS = {
    **{f"{name}.default": name for name in "expm1 log1p sqrt rsqrt erf sin cos reciprocal".split()},  # noqa: SIM905
    "pow.Tensor_Tensor": "pow",
    "pow.Tensor_Scalar": "power",
    "pow.Scalar": "exponential",
}
TABLE = [(name, Entry(whole=partial(_lowering, formula))) for name, formula in _FORMULAS.items()]
