"""Substitution, the Cholesky and LU factorisations, and determinants."""

from roundonce._core.dtypes import FLOAT32, FLOAT64, INT64
from roundonce._core.formulas import Value, at_least, at_most, exponent_of, floor, log, power, sqrt, where
from roundonce._core.plans import Gather, Scatter
from roundonce._ops.linalg.stacks import Stack, binade, blocks, fill, first_largest, mapped, quotient


def _weighted(x: Value, row: Value, place: Value, below: Value, on: Value, above: Value, add: Value) -> Value:
    weight = where(row > place, below, where(row < place, above, on))
    kept = where(weight.equals(0), 0, weight * x)
    return where(row.equals(place), kept + add, kept)


def triangles(x: Stack, below: float, on: float, above: float, add: float = 0) -> Stack:
    """Weigh the two triangles and the diagonal, and add to the last. What has no weight may be NaN."""
    return mapped(_weighted, x, x.positions(x.rows).t, x.positions(x.columns), below, on, above, add)


def substitute(b: Stack, a: Stack, is_upper: bool, is_unit: bool) -> Stack:
    """Solve with one triangle of `a`. A row depends on no later one, nor on how many there are."""
    if is_upper:
        return substitute(b[::-1, :], a[::-1, ::-1], False, is_unit)[::-1, :]
    x = b.new(b.rows, b.columns)
    for start, stop in blocks(b.rows):
        rest = b[start:stop, :].minus(a[start:stop, :start], x[:start, :])
        negated = mapped(quotient, a[start:stop, start:stop], -1)
        for k, row in enumerate(range(start, stop)):
            x[row, :].set_product(negated[k, :k], x[start:row, :], rest[k, :])
            if not is_unit:
                x[row, :].set(quotient, x[row, :], a[row, row])
    return x


def _over_root(x: Value, pivot: Value, place: Value) -> Value:
    return where(place > 0, x / sqrt(pivot), where(pivot > 0, sqrt(pivot), pivot))


def cholesky(a: Stack) -> Stack:
    """Return the lower factor, from the lower triangle. A pivot that is not positive stays as it is."""
    upper, places = a.filled(a.rows, a.rows), a.positions(a.rows)
    for start, stop in blocks(a.rows):
        rest = a.t[start:stop, start:].minus(upper[:start, start:stop].t, upper[:start, start:])
        for k, row in enumerate(range(start, stop)):
            line = rest[k, k:].minus(upper[start:row, row].t, upper[start:row, row:])
            upper[row, row:].set(_over_root, line, line[0, 0], places[0, : line.columns])
    return upper.t


def _pivot(x: Value, norm: Value | None, start: Value) -> Value:
    place = first_largest(abs(x), 1) if norm is None else first_largest(abs(x) / binade(norm), 3)
    return place.to(FLOAT64) + start


def _multiplier(x: Value, pivot: Value) -> Value:
    return where(pivot.equals(0) & x.equals(0), x, x / pivot)


def _eliminated(x: Value, multiplier: Value, above: Value) -> Value:
    return x - multiplier * above


def _swap_in_pivot(a: Stack, k: int, pivot: Stack) -> None:
    line, backend = a[k:, k].t, a.planner.backend
    fill([pivot], _pivot, line, None if a.dtype is FLOAT32 else line.norm(), k, by_rows=True)
    keys, first, best = a.keys(pivot), a[k, :].copy(), a.new(1, a.columns)
    backend.gather(Gather(best.view, a.view, keys))
    backend.scatter(Scatter(a.view, a.view, first.view, keys, "last"))
    a[k, :] = best


def lu(a: Stack, is_pivoted: bool) -> tuple[Stack, Stack]:
    """Return both factors in one matrix, and the row that each step swapped its own with."""
    a, size = a.copy(), min(a.rows, a.columns)
    pivots = a.positions(size).copy(a.dtype)
    for start, stop in blocks(size):
        # Within a block equal rows take equal steps, and so leave a pivot of exactly 0.
        for k in range(start, stop):
            if is_pivoted and k + 1 < a.rows:
                _swap_in_pivot(a, k, pivots[0, k])
            below, rest = a[k + 1 :, k], a[k + 1 :, k + 1 : stop]
            rest.set(_eliminated, rest, below.set(_multiplier, below, a[k, k]), a[k, k + 1 : stop])
        if stop < a.columns:
            a[start:stop, stop:] = substitute(a[start:stop, stop:], a[start:stop, start:stop], False, True)
            a[stop:, stop:] = a[stop:, stop:].minus(a[stop:, start:stop], a[start:stop, stop:])
    return a, pivots


def _swapped(place: Value, one: Value, other: Value) -> Value:
    return where(place.equals(one), other, where(place.equals(other), one, place))


def permute(x: Stack, pivots: Stack, is_undone: bool) -> Stack:
    places = x.positions(x.rows).copy(FLOAT64)
    for k in range(pivots.columns)[:: -1 if is_undone else 1]:
        places.set(_swapped, places, k, pivots[0, k])
    return x.moved(places.copy(INT64))


def solve(b: Stack, factors: Stack, pivots: Stack | None, is_transposed: bool) -> Stack:
    """With no pivots, `factors` is Cholesky's lower one."""
    if pivots is None:
        return substitute(substitute(b, factors, False, False), factors.t, True, False)
    if is_transposed:
        return permute(
            substitute(substitute(b, factors.t, False, False), factors.t, True, True), pivots, True
        )
    return substitute(substitute(permute(b, pivots, False), factors, False, True), factors, True, False)


def _signed(x: Value, pivot: Value, place: Value) -> Value:
    return where(pivot.equals(place), x, -x)


def _scaled_product(x: Value, y: Value, x_exponent: Value, y_exponent: Value) -> tuple[Value, Value]:
    x_unit, y_unit = binade(abs(x)), binade(abs(y))
    exponent = x_exponent + y_exponent + exponent_of(x_unit) + exponent_of(y_unit) - 2
    return (x / x_unit) * (y / y_unit), exponent


def _determinant(factors: Stack, pivots: Stack) -> tuple[Stack, Stack]:
    """Return it as a number and a power of two, so that no partial product overflows."""
    size, count = factors.rows, 1 << max(factors.rows - 1, 0).bit_length()
    x, exponents = factors.filled(1, count, 1, FLOAT64), factors.filled(1, count, 0, FLOAT64)
    x[0, :size].set(_signed, factors.diagonal(), pivots, pivots.positions(size))
    while count := count // 2:
        halves = [each[0, start : start + count] for each in (x, exponents) for start in (0, count)]
        x, exponents = x.new(1, count), x.new(1, count)
        fill([x, exponents], _scaled_product, *halves)
    return x, exponents


def _unscaled(x: Value, exponent: Value) -> Value:
    exponent = at_least(at_most(exponent, 2000), -2000)
    half = floor(exponent / 2)
    return x * power(x.like(2), half) * power(x.like(2), exponent - half)


def det(factors: Stack, pivots: Stack) -> Stack:
    return mapped(_unscaled, *_determinant(factors, pivots))


def _sign_or_zero(x: Value) -> Value:
    return where(x > 0, 1, where(x < 0, -1, x.like(0)))


def _log_size(x: Value) -> Value:
    return log(abs(x))


def slogdet(factors: Stack, pivots: Stack) -> tuple[Stack, Stack]:
    logs = mapped(_log_size, factors.diagonal(), dtype=FLOAT64)
    return mapped(_sign_or_zero, _determinant(factors, pivots)[0]), logs.sums(factors.dtype)


def _nudged(x: Value, norm: Value, step: Value, least: Value) -> Value:
    return where(x.equals(0), at_least(binade(norm) * step, least), x)


def nonsingular(factors: Stack) -> Stack:
    """Move each pivot of 0 by less than a rounding error of the matrix."""
    result, least = factors.copy(), 2.0 ** (-100 if factors.dtype is FLOAT32 else -900)
    norm = triangles(factors, 0, 1, 1).norm()
    result.diagonal().set(_nudged, factors.diagonal(), norm, 2.0 ** -(factors.dtype.precision + 4), least)
    return result
