"""The operation that runs a routine of linear algebra, on real matrices with one batch shape and one type.

A vector is a matrix of one row, and pivots are floats that count from 0.
"""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

from roundonce._core import capture
from roundonce._core.arguments import Shape
from roundonce._core.dtypes import BY_NAME
from roundonce._core.plans import Convert
from roundonce._core.shape_dtype import Array, ShapeDtype, type_name
from roundonce._core.views import View
from roundonce._ops.base.batching import Batch
from roundonce._ops.base.kinds import Arrays, Numbers, Text
from roundonce._ops.base.operation import Framework, Gradients, Operation
from roundonce._ops.base.planner import Planner
from roundonce._ops.linalg import elimination, gradients, reflections, spectra
from roundonce._ops.linalg.stacks import Stack, mapped, product

_MOST_REPLAYED = 2**21  # elements times steps. A replay keeps every step's working arrays.
_MOST_ROWS = 2**24  # whose numbers float32 holds


class Routine(NamedTuple):
    """Shapes are a letter for each extent: `k` is the lesser of `m` and `n`, and a digit is itself."""

    arrays: str  # one after a `?` may be left out
    options: int
    results: str | Callable[..., str | Sequence[Shape]]  # given the options, and the extents by name
    plan: Callable[..., Any]
    gradient: Callable[..., gradients.Found] | None = None


def _placed(x: Stack, rows: int, columns: int, top: int, left: int) -> Stack:
    result = x.filled(rows, columns)
    result[top : top + x.rows, left : left + x.columns] = x
    return result


def _cross(a: Stack, b: Stack) -> Stack:
    result, signs = a.new(1, 3), a.filled(1, 2, 1)
    signs[0, 1] = -1
    for k, others in enumerate([slice(1, 3), slice(2, None, -2), slice(2)]):
        result[0, k].set_product(mapped(product, a[0, others], signs), b[0, others][0, ::-1].t)
    return result


def _qr(a: Stack, count: int) -> tuple[Stack, Stack]:
    q, r = reflections.triangulate(a)
    return q.basis(count).t, elimination.triangles(r[: max(count, min(a.rows, a.columns)), :], 0, 1, 1)


def _geqrf(a: Stack) -> tuple[Stack, Stack]:
    q, r = reflections.triangulate(a)
    for k in range(q.weights.columns):
        r[k + 1 :, k] = q.vectors[k, k + 1 :].t
    return r, q.weights


def _of_factors(plan: Callable[..., Any], place: int = 0) -> Callable[..., Any]:
    """Leave out the matrix itself, which only the gradient is of."""

    def run(*arguments: Any) -> Any:
        capture.unread(arguments[place].view)
        return plan(*arguments[:place], *arguments[place + 1 :])

    return run


ROUTINES = {
    "triangles": Routine("mn", 4, "mn", elimination.triangles, gradients.triangles),
    "placed": Routine("mn", 4, lambda *place, **_: [place[:2]], _placed, gradients.placed),
    "permute": Routine("mn 1p", 1, "mn", elimination.permute, gradients.permute),
    "cross": Routine("13 13", 0, "13", _cross, gradients.cross),
    "substitute": Routine("mn mm", 2, "mn", elimination.substitute, gradients.substitute),
    "cholesky": Routine("mm", 0, "mm", elimination.cholesky, gradients.cholesky),
    "lu": Routine("mn", 1, "mn 1k", elimination.lu, gradients.lu),
    "solve": Routine("mn mm mm ?1m", 1, "mn", _of_factors(elimination.solve, 1), gradients.solve),
    "det": Routine("mm mm 1m", 0, "11", _of_factors(elimination.det), gradients.det),
    "slogdet": Routine("mm mm 1m", 0, "11 11", _of_factors(elimination.slogdet), gradients.slogdet),
    "nonsingular": Routine("mm", 0, "mm", elimination.nonsingular),
    "qr": Routine("mn", 1, lambda q, m, n, k: [(m, q), (max(q, k), n)], _qr, gradients.qr),
    "geqrf": Routine("mn", 0, "mn 1k", _geqrf),
    "eigh": Routine("mm", 1, lambda vectors, **_: "1m mm" if vectors else "1m", spectra.eigh, gradients.eigh),
    "svd": Routine(
        "mn",
        2,
        lambda vectors, full, **_: ("1k mm nn" if full else "1k mk kn") if vectors else "1k",
        spectra.svd,
        gradients.svd,
    ),
    "pinv": Routine("mn 12", 1, "nm", spectra.pseudoinverse, gradients.pinv),
    "lstsq": Routine("mr mn 12", 0, "nr 1k", spectra.least_squares, gradients.lstsq),
    "exp": Routine("mm", 1, "mm", spectra.exponential, gradients.exp),
}


def _flat(view: View) -> View:
    """Give a view whose batch axes step as one a single such axis."""
    steps = [step for extent, step in zip(view.shape[:-2], view.strides, strict=False) if extent > 1]
    shape = math.prod(view.shape[:-2]), *view.shape[-2:]
    return view.restride(shape, (steps[-1] if steps else 0, *view.strides[-2:]))


def _stack(planner: Planner, view: View) -> Stack:
    if sum(extent > 1 for extent in view.shape[:-2]) > 1:
        planner.backend.convert(Convert(copy := planner.empty(view.shape, view.dtype), view))
        view = copy
    return Stack(planner, _flat(view))


class Linalg(Operation, counts_as="norm"):
    """Its results lie in memory by columns."""

    matrices: Arrays
    routine: Text
    options: Numbers

    result_count = 3
    is_linear = False

    def _options(self) -> list[Any]:
        return [int(each) if each % 1 == 0 else each for each in self.options]

    def _extents(self) -> dict[str, int]:
        patterns, extents = ROUTINES[self.routine].arrays.split(), {"1": 1, "2": 2, "3": 3}
        fits = len(patterns) - patterns[-1].startswith("?") <= len(self.matrices) <= len(patterns)
        for pattern, each in zip(patterns, self.matrices, strict=False):
            fits &= len(each.shape) >= 2 and each.shape[:-2] == self.matrices[0].shape[:-2]
            for letter, extent in zip(pattern[-2:], each.shape[-2:], strict=False):
                fits &= extents.setdefault(letter, extent) == extent
        if not fits:
            shapes = [tuple(each.shape) for each in self.matrices]
            raise ValueError(f"{self.routine} takes batches of the shapes {patterns}, not {shapes}")
        return {**extents, "k": min(extents.get("m", 0), extents.get("n", 0))}

    def check(self, dtype: str) -> None:
        if self.routine not in ROUTINES or len(self.options) != ROUTINES[self.routine].options:
            raise ValueError(f"there is no routine {self.routine!r} with {len(self.options)} options")
        is_wide = dtype in ("float32", "float64") or self.routine == "cross"
        if not is_wide or any(type_name(each) != dtype for each in self.matrices):
            raise TypeError(f"the matrices of {self.routine} must be all float32, or all float64")
        if self.routine == "qr" and not 0 <= self.options[0] <= self._extents()["m"]:
            raise ValueError(f"Q does not have {self.options[0]} columns")
        if self._extents().get("m", 0) > _MOST_ROWS and self.routine in ("lu", "permute"):
            raise ValueError(f"{self.routine} takes at most {_MOST_ROWS} rows")

    def results(self, rows: int = 0) -> tuple[ShapeDtype | None, ...]:
        extents, first = self._extents(), self.matrices[0]
        named = {letter: extent for letter, extent in extents.items() if letter.isalpha()}
        rule = ROUTINES[self.routine].results
        shapes = rule if isinstance(rule, str) else rule(*self._options(), **named)
        if isinstance(shapes, str):
            shapes = [tuple([extents[letter] for letter in each]) for each in shapes.split()]
        found = [ShapeDtype((*first.shape[:-2], *each), type_name(first)) for each in shapes]
        return (*found, None, None)[:3]

    def order(self, strides: Callable[[Array], Shape]) -> list[int]:
        rank = len(self.matrices[0].shape)
        return [*range(rank - 2), rank - 1, rank - 2]

    def compute(self, planner: Planner, dtype: str) -> tuple[View | None, ...]:
        routine, order = ROUTINES[self.routine], self.order(lambda view: view.strides)
        results = tuple(
            [planner.empty(each.shape, BY_NAME[dtype], order) if each else None for each in self.results()]
        )
        views = [*self.matrices, *filter(None, results)]
        if max(each.size * min(each.shape[-2:]) for each in views) > _MOST_REPLAYED:
            capture.abandon()
        if any(each.size for each in filter(None, results)):
            absent = [None] * (len(routine.arrays.split()) - len(self.matrices))
            found = routine.plan(
                *[_stack(planner, each) for each in self.matrices], *absent, *self._options()
            )
            for result, each in zip(
                filter(None, results), found if type(found) is tuple else [found], strict=False
            ):
                planner.backend.convert(Convert(_flat(result), each.view))
        return results

    def vjp(self, on: Framework, wanted: Collection[str], *grads: Array) -> Gradients:
        if (rule := ROUTINES[self.routine].gradient) is None:
            raise NotImplementedError(f"{self.routine} has no gradient; use linalg.qr")
        names, algebra = [name for name, _ in self.named_arrays()], gradients.Algebra(on.apply, Linalg)
        found = rule(algebra, grads, *self.matrices, *self._options())
        # What a rule does not reach, such as pivots, has no gradient.
        return {name: next(found, None) for name in names[: max(map(names.index, wanted)) + 1]}

    def jvp(self, on: Framework, tangents: Mapping[str, Array]) -> Any:
        raise NotImplementedError(
            "linear algebra has no forward-mode derivative; use a gradient, as jacrev does"
        )

    def vmap(self, batch: Batch) -> Any:
        return batch.together(self)
