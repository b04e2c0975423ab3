"""Eigenvalues and eigenvectors of symmetric tridiagonal matrices of about unit size, by divide and conquer.

The halves' eigenvalues are the poles of a *secular equation*, whose roots are the whole's. As Gu and
Eisenstat showed, vectors stay orthogonal if they are built from weights that fit the roots as found. Where
others deflate, we move equal poles apart and lift weights of 0, both by far less than a rounding error. So
every matrix of one size takes the same steps, and nothing has to converge.
"""

from collections.abc import Iterator

from roundonce._core.dtypes import FLOAT32, FLOAT64, DType
from roundonce._core.formulas import Value, at_least, sqrt, where
from roundonce._ops.linalg.stacks import Stack, blocks, fill, mapped, product, sign

_APART = 2.0**-80  # each pole is moved by this, times its rank
_LEAST_WEIGHT = 2.0**-320
_LEAST_OFFSET = 2.0**-450  # no root is nearer to a pole
_PADDING = 2.0**40  # above any eigenvalue
_TILE = 2**20  # elements of the working arrays


def _tiles(row: Stack) -> Iterator[slice]:
    height = max(1, _TILE // max(1, row.count * row.columns))
    return (slice(*each) for each in blocks(row.columns, height))


def _precedes(x: Value, place: Value, other: Value, other_place: Value) -> Value:
    return where((x < other) | (x.equals(other) & (place < other_place)), 1, x.like(0))


def ranks_of(row: Stack) -> Stack:
    """Return each number's place in ascending order. Equal ones keep theirs."""
    places, ranks = row.positions(row.columns), row.new(1, row.columns, FLOAT64)
    for tile in _tiles(row):
        ranks[0, tile] = (
            mapped(_precedes, row, places, row[0, tile].t, places[0, tile].t, dtype=FLOAT32).sums().t
        )
    return ranks


def _gap(pole: Value, rank: Value, origin: Value, origin_rank: Value) -> Value:
    return (pole - origin) + (rank - origin_rank) * _APART


def _if_next(pole: Value, rank: Value, own_rank: Value) -> Value:
    return where(rank.equals(own_rank + 1), pole, 0)


def _half_way(pole: Value, rank: Value, following: Value, count: Value) -> Value:
    return where(rank + 1 < count, 0.5 * _gap(following, rank + 1, pole, rank), _PADDING)


def _term(weight: Value, gap: Value, offset: Value, step: Value) -> Value:
    return weight / (gap - (offset + offset * step))


def _nearer_pole(total: Value, pole: Value, rank: Value, following: Value) -> tuple[Value, Value, Value]:
    is_beyond = total < -1
    return (
        where(is_beyond, following, pole),
        where(is_beyond, rank + 1, rank),
        sign(total + 1) * _LEAST_OFFSET,
    )


def _advanced(offset: Value, step: Value, total: Value, limit: Value) -> Value:
    trial = offset + offset * step
    return where((abs(trial) <= limit) & ((1 + total) * offset <= 0), trial, offset)


def _find_roots(
    poles: Stack, ranks: Stack, weights: Stack, tile: slice, roots: list[Stack], bits: int
) -> None:
    """Find the root above each of some poles, as the nearer pole, its rank, and an offset from it."""
    pole, rank, (origin, origin_rank, offset) = poles[0, tile].t, ranks[0, tile].t, roots
    terms = mapped(_if_next, poles, ranks, rank)
    limit = mapped(_half_way, pole, rank, following := terms.sums(), poles.columns)
    gaps = mapped(_gap, poles, ranks, pole, rank)
    fill(roots, _nearer_pole, terms.set(_term, weights, gaps, limit, 0).sums(), pole, rank, following)
    gaps.set(_gap, poles, ranks, origin, origin_rank)
    # Bisect the offset's exponent, and then its digits.
    for step in [2.0**2**k - 1 for k in range(8, -1, -1)] + [2.0**-k for k in range(1, bits + 1)]:
        offset.set(_advanced, offset, step, terms.set(_term, weights, gaps, offset, step).sums(), limit)


def _loewner(pole: Value, rank: Value, other: Value, other_rank: Value, *root: Value) -> Value:
    distance = root[2] - _gap(pole, rank, root[0], root[1])
    return where(rank.equals(other_rank), distance, distance / _gap(other, other_rank, pole, rank))


def _signed_root(weight: Value, z: Value) -> Value:
    return sign(z) * sqrt(weight)


def _component(z: Value, pole: Value, rank: Value, *root: Value) -> Value:
    return z / (_gap(pole, rank, root[0], root[1]) - root[2])


def _normalised(x: Value, squares: Value) -> Value:
    return where(abs(x) < 2.0**-70 * sqrt(squares), 0, x / sqrt(squares))


def _weight(z: Value, coupling: Value) -> Value:
    return at_least(abs(coupling) * (z * z), _LEAST_WEIGHT)


def _root(origin: Value, offset: Value) -> Value:
    return where(abs(offset) < 2.0**-200, origin, origin + offset)


def _merge(poles: Stack, z: Stack, coupling: Stack, halves: list[Stack]) -> tuple[Stack, Stack]:
    """Solve `diag(poles) + abs(coupling) * outer(z, z)`, in the basis of the halves' eigenvectors."""
    size, half, dtype = poles.columns, poles.columns // 2, halves[0].dtype
    ranks, weights = ranks_of(poles), mapped(_weight, z, coupling)
    roots = [poles.new(1, size) for _ in range(3)]
    for tile in _tiles(poles):
        some = [each[0, tile].t for each in roots]
        _find_roots(poles, ranks, weights, tile, some, min(dtype.precision + 8, FLOAT64.precision))
    for tile in _tiles(poles):
        ratios, count = mapped(_loewner, poles[0, tile].t, ranks[0, tile].t, poles, ranks, *roots), size
        while pairs := count // 2:
            ratios[:, :pairs].set(product, ratios[:, :pairs], ratios[:, count - pairs : count])
            count -= pairs
        z[0, tile].set(_signed_root, ratios[:, 0].t, z[0, tile])
    vectors = poles.new(size, size, dtype)
    for tile in _tiles(poles):
        mix = mapped(_component, z, poles, ranks, *[each[0, tile].t for each in roots])
        mix = mapped(_normalised, mix, mapped(product, mix, mix).sums(), dtype=dtype)
        vectors[tile, :half].set_product(mix[:, :half], halves[0])
        vectors[tile, half:].set_product(mix[:, half:], halves[1])
    return mapped(_root, roots[0], roots[2]), vectors


def _rotation(first: Value, second: Value, between: Value) -> tuple[Value, ...]:
    """Return a 2 x 2 matrix's eigenvalues, and then its eigenvectors' entries."""
    slope = (second - first) / (2 * between)
    tangent = where(between.equals(0), 0, sign(slope) / (abs(slope) + sqrt(1 + slope * slope)))
    cosine = 1 / sqrt(1 + tangent * tangent)
    return first - tangent * between, second + tangent * between, cosine, -tangent * cosine, tangent * cosine


def _torn(x: Value, coupling: Value) -> Value:
    return x - abs(coupling)


def _with_sign(x: Value, coupling: Value) -> Value:
    return x * sign(coupling)


def eigenpairs(diagonal: Stack, beside: Stack, dtype: DType) -> tuple[Stack, Stack]:
    """Return the values in no order, and a row for each vector."""
    count, size = diagonal.count, diagonal.columns
    # Padding is coupled to nothing and stays last. It keeps the halves even, and so 2 x 2 blocks whole.
    padded = 2 if size <= 2 else size + -size % 4
    main, side = diagonal.filled(1, padded, int(_PADDING), FLOAT64), diagonal.filled(1, padded, 0, FLOAT64)
    main[0, :size], side[0, : size - 1] = diagonal, beside
    if padded == 2:
        values, vectors = main.new(1, 2), main.new(2, 2, dtype)
        outs = [values[0, 0], values[0, 1], vectors[0, 0], vectors[0, 1], vectors[1, 0]]
        fill(outs, _rotation, main[0, 0], main[0, 1], side[0, 0])
        vectors[1, 1] = vectors[0, 0]
    else:
        half = padded // 2
        coupling, ends, z = side[0, half - 1], main[0, half - 1 : half + 1], main.new(1, padded)
        ends.set(_torn, ends, coupling)
        shape = 2 * count, 1, half
        values, vectors = eigenpairs(main.regrouped(*shape), side.regrouped(*shape)[0, :-1], dtype)
        halves = [vectors.of(vectors.view.part(0, each, count, 2)) for each in (0, 1)]
        z[0, :half] = halves[0][:, half - 1].t
        z[0, half:].set(_with_sign, halves[1][:, 0].t, coupling)
        values, vectors = _merge(values.copy().regrouped(count, 1, padded), z, coupling, halves)
    return values[0, :size], vectors[:size, :size]
