"""An optimiser's step for one parameter, in float32 or float64 throughout. Only what it stores is rounded."""

import inspect
from collections.abc import Callable, Collection
from typing import Any, TypeAlias

from roundonce._core.dtypes import BY_NAME
from roundonce._core.formulas import Value, is_nan, sqrt, where
from roundonce._core.shape_dtype import ShapeDtype, shape_dtype
from roundonce._core.views import View, memory_order
from roundonce._ops.base.evaluating import Shared, evaluate, working_type
from roundonce._ops.base.kinds import Arrays, Floats, Names, Text, Weights
from roundonce._ops.base.operation import Operation
from roundonce._ops.base.planner import Planner
from roundonce._ops.pointwise.arithmetic import lerp

# The parameter, and three values that the optimiser keeps for it. Those that it has no use for are None.
State: TypeAlias = tuple[Value | Any, ...]


def _adam(
    options: Collection[str],
    state: State,
    grad: Value,
    decay: Value,
    pull: Value,
    memory: Value,
    intake: Value,
    correction: Value,
    eps: Value,
    stride: Value,
) -> State:
    weight, mean, square, peak = state
    if "decoupled" in options:
        weight = weight * decay
    elif "decay" in options:
        grad = grad + decay * weight
    mean, square = lerp(mean, grad, pull), square * memory + (intake * grad) * grad
    peak = None if peak is None else where((square > peak) | is_nan(square), square, peak)
    spread = sqrt(square if peak is None else peak) / correction + eps
    return weight + stride * (mean / spread), mean, square, peak


def _sgd(
    options: Collection[str],
    state: State,
    grad: Value,
    decay: Value,
    momentum: Value,
    intake: Value,
    stride: Value,
) -> State:
    weight, velocity, *_ = state
    if "decay" in options:
        grad = grad + decay * weight
    if velocity is not None:
        velocity = grad if "first" in options else velocity * momentum + intake * grad
        grad = grad + momentum * velocity if "nesterov" in options else velocity
    return weight + stride * grad, velocity, None, None


def _adagrad(
    options: Collection[str], state: State, grad: Value, decay: Value, eps: Value, stride: Value
) -> State:
    weight, total, *_ = state
    if "decay" in options:
        grad = grad + decay * weight
    total = total + grad * grad
    return weight + stride * (grad / (sqrt(total) + eps)), total, None, None


METHODS: dict[str, Callable[..., State]] = {"adagrad": _adagrad, "adam": _adam, "sgd": _sgd}
NUMBER_COUNTS = {name: len(inspect.signature(body).parameters) - 2 for name, body in METHODS.items()}
_STATES = {
    "adagrad": ([True, False, False],),
    "adam": ([True, True, False], [True] * 3),
    "sgd": ([False] * 3, [True, False, False]),
}


def _stepped(*values: Value, method: str, options: Collection[str]) -> State:
    grad, scale, *numbers = values[4:]
    return METHODS[method](options, values[:4], grad / scale, *numbers)


class OptimiserStep(Operation, counts_as="exp"):
    """It returns the first four arrays anew. The first of the numbers divides the gradient."""

    weight: Floats
    first: Weights
    second: Weights
    third: Weights
    grad: Floats
    numbers: Arrays
    method: Text
    options: Names

    result_count = 4
    is_linear = False

    def _state(self) -> tuple[View | None, ...]:
        return self.weight, self.first, self.second, self.third

    def check(self, dtype: str) -> None:
        name, kept = self.method, [each is not None for each in self._state()[1:]]
        if NUMBER_COUNTS.get(name) != len(self.numbers) or kept not in _STATES[name]:
            raise ValueError(f"there is no optimiser {name!r} with this state and these numbers")
        for field, array in self.named_arrays():
            if tuple(array.shape) != (shape := () if "[" in field else tuple(self.weight.shape)):
                raise ValueError(f"{field} has shape {tuple(array.shape)}, not {shape}")

    def results(self, rows: int = 0) -> tuple[ShapeDtype | None, ...]:
        return tuple([None if each is None else shape_dtype(each) for each in self._state()])

    def compute(self, planner: Planner, dtype: str) -> tuple[View | None, ...]:
        shape, order = self.weight.shape, memory_order(self.weight.strides)
        results = [
            None if each is None else planner.empty(shape, BY_NAME[each.dtype], order)
            for each in self.results()
        ]
        working = working_type(self.weight.dtype)
        values = *self._state(), self.grad, *[Shared(each, working) for each in self.numbers]
        evaluate(
            planner,
            _stepped,
            results,
            shape,
            *values,
            working=working,
            method=self.method,
            options=self.options,
        )
        return tuple(results)
