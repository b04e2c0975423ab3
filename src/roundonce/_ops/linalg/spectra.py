"""Symmetric eigenproblems, singular values, least squares and the exponential."""

import math

from roundonce._core.dtypes import BOOL, FLOAT32, FLOAT64
from roundonce._core.formulas import Value, as_float, at_least, column, is_nan, row_max, where
from roundonce._ops.linalg.reflections import bidiagonalise, triangulate, tridiagonalise
from roundonce._ops.linalg.stacks import Stack, binade, fill, first_largest, mapped, product, quotient, sign
from roundonce._ops.linalg.tridiagonal import eigenpairs, ranks_of


def _lower(x: Value, mirrored: Value, row: Value, place: Value) -> Value:
    return where(row < place, mirrored, x)


def symmetric(a: Stack) -> Stack:
    """Mirror the lower triangle."""
    places = a.positions(a.rows)
    return mapped(_lower, a, a.t, places.t, places)


def _unit(norm: Value, zero: Value) -> Value:
    return binade(norm) + zero


def _in_units(x: Value, unit: Value) -> Value:
    return where(is_nan(unit), 0, x / unit)


def _scaled(a: Stack) -> tuple[Stack, Stack]:
    """Return a matrix of about unit size, and the power of two that it counts in: NaN unless it is finite."""
    unit = mapped(_unit, a.norm(), mapped(product, a, 0).sums().t.sums())
    return mapped(_in_units, a, unit), unit


def _sign_of_largest(x: Value, unit: Value) -> Value:
    is_largest = as_float(column(x)).equals(first_largest(abs(x), 1))
    return row_max(where(is_largest, sign(x) + 0 * unit, -1).to(FLOAT32))


def _signs(vectors: Stack, unit: Stack) -> Stack:
    signs = vectors.new(vectors.rows, 1)
    fill([signs], _sign_of_largest, vectors, unit, by_rows=True)
    return signs


def eigh(a: Stack, has_vectors: bool) -> tuple[Stack, ...]:
    """Return ascending values, and the vectors as columns, whose largest entries are positive."""
    if a.rows == 0:
        return a.new(1, 0), a
    scaled, unit = _scaled(symmetric(a))
    q, diagonal, beside = tridiagonalise(scaled)
    values, vectors = eigenpairs(diagonal, beside, a.dtype)
    ranks = ranks_of(values)
    values = mapped(product, values.t.moved(ranks).t, unit)
    if not has_vectors:
        return (values,)
    vectors = vectors.moved(ranks)
    q.apply(vectors[:, 1:])
    return values, vectors.set(product, vectors, _signs(vectors, unit)).t


def _singular_value(negated: Value, unit: Value) -> Value:
    return where(negated < 0, -negated, 0) * unit


def _with_sign(x: Value, other: Value) -> Value:
    return x * sign(other)


def _orthonormal(vectors: Stack) -> Stack:
    q, r = triangulate(vectors.t)
    return mapped(_with_sign, q.basis(vectors.rows), r.diagonal().t)


def svd(a: Stack, has_vectors: bool, is_full: bool) -> tuple[Stack, ...]:
    """Return S in descending order, U and Vh. The shorter vectors, or else Vh's, have `eigh`'s signs."""
    size = a.columns
    if a.rows < size:
        values, *vectors = svd(a.t, has_vectors, is_full)
        return values, *[each.t for each in reversed(vectors)]
    if size == 0:
        return a.new(1, 0), a.identity(a.rows, a.rows * is_full), a.new(0, 0)
    scaled, unit = _scaled(a)
    left, right, entries = bidiagonalise(scaled)
    # Beside a diagonal of zeros, these have the eigenvalues +-S, and vectors with entries of V and U in turn.
    values, both = eigenpairs(a.filled(1, 2 * size), entries, a.dtype)
    ranks = ranks_of(values := mapped(product, values, -1))
    values = mapped(_singular_value, values.t.moved(ranks).t[0, :size], unit)
    if not has_vectors:
        return (values,)
    # Near 0 the vectors of +S and -S mix. Mending that in this order moves the product by a rounding error.
    both, u = both.moved(ranks), a.identity(a.rows if is_full else size, a.rows)
    vh, u[:size, :size] = _orthonormal(both[:size, ::2]), _orthonormal(both[:size, 1::2])
    right.apply(vh[:, 1:])
    signs, paired = _signs(vh, unit), left.apply(u)[:size, :]
    paired.set(product, paired, signs)
    return values, u.t, vh.set(product, vh, signs)


def _over_value(x: Value, value: Value, largest: Value, absolute: Value, relative: Value) -> Value:
    return where(value <= at_least(absolute, relative * largest), 0, x / value)


def least_squares(b: Stack | None, a: Stack, tolerances: Stack) -> tuple[Stack, Stack]:
    """Return the shortest solution, or with no `b` the pseudoinverse, and the singular values."""
    values, u, vh = svd(a, True, False)
    dots = u.t if b is None else u.t.times(b)
    dots = mapped(_over_value, dots, values.t, values[0, :1], tolerances[0, 0], tolerances[0, 1])
    return vh.t.times(dots), values


def pseudoinverse(a: Stack, tolerances: Stack, is_symmetric: bool) -> Stack:
    return least_squares(None, symmetric(a) if is_symmetric else a, tolerances)[0]


def _divisor(norm: Value) -> Value:
    return where(norm < math.inf, at_least(binade(norm), 1), math.nan)


def _exceeds_one(x: Value) -> Value:
    return where(x > 1, x, 0)


def _if_due(x: Value, squared: Value, divisor: Value) -> Value:
    return where(divisor > 1, squared, x)


def _horner(x: Value, k: Value, one: Value) -> Value:
    return one + x / k


def exponential(a: Stack, size: int) -> Stack:
    """Scale until the first `size` rows and columns have a norm of at most 2, sum the series, and square."""
    divisor = mapped(_divisor, a[:size, :size].norm(), dtype=FLOAT64)
    scaled, one = mapped(quotient, a, divisor), a.identity(a.rows, a.rows)
    result, spare = one.copy(), a.new(a.rows, a.rows)
    for k in range(16 if a.dtype is FLOAT32 else 25, 0, -1):
        result.set(_horner, spare.set_product(scaled, result), k, one)
    while a.planner.backend.nonzero(mapped(_exceeds_one, divisor).copy(BOOL).view).size:
        result.set(_if_due, result, spare.set_product(result, result), divisor)
        divisor.set(product, divisor, 0.5)
    return result
