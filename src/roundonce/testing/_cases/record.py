"""What is declared about an operator's cases. The tests, the harness and the audit all follow from it."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from roundonce._autograd import public
from roundonce._core.arguments import Shape
from roundonce._core.dtypes import DType
from roundonce._dispatch.names import OPERATORS
from roundonce._ops.base.operation import OPERATIONS, Operation
from roundonce.testing._cases.columns import Column, terms, values_to_move
from roundonce.testing._data import TYPES, Array, make_data
from roundonce.testing._generator import Case, CaseGenerator


class Form(NamedTuple):
    """One use of an operator on hard data: an array `x` of columns, and an id for each of its rows.

    `stock` spells it for the audit, by framework, or under "" for any other. The last line is the result.
    """

    function: Callable[..., Any]
    arguments: Callable[[Array, Array], tuple[Any, ...]]
    stock: Mapping[str, str] = {}
    sums: Literal["sum", "mean"] | None = None  # if the result is that of each column
    ids: Literal["all 0", "distinct"] | None = None
    variant: str = ""  # for a cast, the result's type
    keywords: Mapping[str, Any] = {}
    data: Callable[[DType], Iterable[Column]] | None = None  # if not the usual
    meaning: Callable[[Array], Array] | None = None  # for the audit, in float64, if ours is only a formula

    def case(self, x: Array, ids: Array) -> Case:
        return Case(self.function, self.arguments(x, ids), dict(self.keywords))

    def columns(self, dtype: DType) -> Iterable[Column]:
        return (self.data or (terms if self.sums else values_to_move))(dtype)

    def ids_for(self, x: Array) -> Array:
        return np.arange(len(x)) if self.ids == "distinct" else np.zeros(len(x), np.int64)


class Normal:
    """Seeded, normal data of one type."""

    def __init__(self, dtype: str) -> None:
        self.rng, self._dtype = np.random.default_rng(0), dtype

    def __call__(self, shape: Shape) -> Array:
        return make_data(self.rng, "normal", shape, self._dtype)


class Record(NamedTuple):
    name: str
    draw: Callable[[CaseGenerator], Case]  # any valid call, beside its meaning in NumPy
    forms: Sequence[Form]
    # For compilers: a public operator's call on data of shape (n, 3) and n ids below 3, which leaves n open.
    example: Callable[[Any, Any], Any] | None = None
    paddle: Callable[[Normal], Iterator[Case]] | None = None  # the shapes that it tests its Kunlun kernels on
    in_place: bool = False  # whether `out` may be the first argument
    only: Sequence[str] = TYPES  # the types that it meets, of those that its operator takes
    has_meaning: bool = True  # whether its drawn cases do

    @property
    def operation(self) -> type[Operation]:
        return OPERATIONS[self.name]

    @property
    def counts_as(self) -> str:
        return self.operation.counts_as

    @property
    def types(self) -> list[str]:
        taken = {dtype.name for dtype in OPERATORS[self.counts_as].types}
        return [name for name in self.only if name in taken]


def internal(rules: type[Operation]) -> Callable[..., Any]:
    """Return a function of an internal operation's fields, which behaves as a public operator does."""
    parameters = [inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in rules.kinds]
    signature = inspect.Signature(parameters, return_annotation=rules)

    def define(*args: Any, **keywords: Any) -> Operation:
        return rules(*signature.bind(*args, **keywords).args)

    define.__name__, vars(define)["__signature__"] = rules.name, signature
    return public(define)


def gradient(forward: Mapping[str, str], leaf: str, grad: str) -> dict[str, str]:
    """Spell the derivative of a stock call for one input, given a cotangent. NumPy has none."""
    torch, jax, paddle = (forward.get(name) or forward[""] for name in ("torch", "jax", "paddle"))
    return {
        "torch": f"{leaf}.requires_grad_()\ntorch.autograd.grad({torch}, {leaf}, {grad})[0]",
        "jax": f"jax.vjp(lambda {leaf}: {jax}, {leaf})[1]({grad})[0]",
        "paddle": f"{leaf}.stop_gradient = False\npaddle.grad({paddle}, {leaf}, {grad})[0]",
    }


def zero_row(x: Array) -> Array:
    return np.zeros_like(x[:1])


ADD_AT = {"numpy": "np.add.at(row, ids, x)\nrow", "jax": "row.at[ids].add(x)"}
