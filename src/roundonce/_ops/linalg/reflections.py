"""Householder's reflections: QR, and the reductions to three and to two diagonals."""

from typing import NamedTuple

from roundonce._core.dtypes import FLOAT64
from roundonce._core.formulas import Value, where
from roundonce._ops.linalg.elimination import substitute
from roundonce._ops.linalg.stacks import BLOCK, Stack, blocks, fill, mapped, product, sign


def _tail(x: Value, head: Value, norm: Value) -> Value:
    half = where(norm > 1, 0.5, norm.like(1))  # so that the sum cannot overflow
    return where(norm.equals(0), 0, (half * x) / (half * head + half * sign(head) * norm))


def _weight_and_image(head: Value, norm: Value, squares: Value) -> tuple[Value, Value]:
    """The weight follows from the vector as it was rounded, so the reflection is as orthogonal as can be."""
    return where(squares.equals(0), 0, 2 / (1 + squares)), where(squares.equals(0), head, -sign(head) * norm)


class Reflections(NamedTuple):
    """Each is `I - weight * outer(vector, vector)`. The k-th vector is k zeros, a 1, and then its tail."""

    vectors: Stack
    weights: Stack

    @staticmethod
    def room(like: Stack, count: int, length: int) -> "Reflections":
        return Reflections(like.identity(count, length), like.new(1, count))

    def find(self, k: int, x: Stack, image: Stack) -> tuple[Stack, Stack]:
        """Make the k-th the one that takes the row `x` to `image` and zeros. Return its vector and weight."""
        vector, weight, norm = self.vectors[k, k:], self.weights[0, k], x.norm()
        tail = vector[0, 1:].set(_tail, x[0, 1:], x[0, 0], norm)
        fill([weight, image], _weight_and_image, x[0, 0], norm, tail.sums(factor=tail))
        return vector, weight

    def apply_block(self, start: int, stop: int, x: Stack, is_backward: bool) -> None:
        """Reflect each row of `x` in place, from column `start` on, which is where `x` begins."""
        if x.rows:
            vectors, weights = self.vectors[start:stop, start:], self.weights[0, start:stop].t
            dots, overlaps = (mapped(product, vectors.times(each.t), weights) for each in (x, vectors))
            x[:, :] = x.minus(substitute(dots, overlaps, is_backward, True).t, vectors)

    def apply(self, x: Stack, is_identity: bool = False) -> Stack:
        """Multiply each row of `x` by Q, in place."""
        for start, stop in reversed([*blocks(self.weights.columns)]):
            self.apply_block(start, stop, x[start * is_identity :, start:], True)
        return x

    def basis(self, count: int) -> Stack:
        """Return Q's first columns, as rows."""
        return self.apply(self.vectors.identity(count, self.vectors.columns), is_identity=True)


def _reflected(x: Value, weight: Value, dot: Value, vector: Value) -> Value:
    return x - (weight * dot) * vector


def triangulate(a: Stack) -> tuple[Reflections, Stack]:
    """Return Q, and a matrix whose upper triangle is R."""
    lines, size = a.t.copy(), min(a.rows, a.columns)
    q, diagonal = Reflections.room(a, size, a.rows), a.new(1, size)
    for start, stop in blocks(size):
        for k in range(start, stop):
            (vector, weight), rest = q.find(k, lines[k, k:], diagonal[0, k]), lines[k + 1 : stop, k:]
            rest.set(_reflected, rest, weight, rest.times(vector.t), vector)
        q.apply_block(start, stop, lines[stop:, start:], False)
    lines.diagonal()[:, :] = diagonal
    return q, lines.t


class _Pending(NamedTuple):
    """The matrix `a + left.t @ right`, of which the first `count` rows of those two are in use."""

    a: Stack
    left: Stack
    right: Stack

    @staticmethod
    def of(a: Stack) -> "_Pending":
        return _Pending(a, a.new(BLOCK, a.rows), a.new(BLOCK, a.columns))

    def row(self, count: int, k: int, start: int) -> Stack:
        return self.left[:count, k].t.times(self.right[:count, start:], self.a[k, start:])

    def dots(self, count: int, vector: Stack, top: int) -> Stack:
        """Return the products of a vector with the ends of the rows from `top` on."""
        start = self.a.columns - vector.columns
        pending = vector.times(self.right[:count, start:].t).times(self.left[:count, top:])
        return vector.times(self.a[top:, start:].t, pending)

    def settle(self, count: int, start: int) -> None:
        rest = self.a[start:, start:]
        rest[:, :] = self.left[:count, start:].t.times(self.right[:count, start:], rest)


def _both_sides(dots: Value, weight: Value, total: Value, vector: Value) -> Value:
    return weight * (0.5 * weight * total * vector - dots)


def tridiagonalise(a: Stack) -> tuple[Reflections, Stack, Stack]:
    """Overwrite a symmetric matrix. Return Q less its first row and column, and the two diagonals."""
    size, matrix = a.rows, _Pending.of(a)
    q, diagonal, beside = Reflections.room(a, size - 1, size - 1), a.new(1, size), a.new(1, size - 1, FLOAT64)
    for start, stop in blocks(size, BLOCK // 2):
        for k in range(start, stop):
            row = matrix.row(count := 2 * (k - start), k, k)
            diagonal[0, k] = row[0, 0]
            if k + 1 < size:
                vector, weight = q.find(k, row[0, 1:], beside[0, k])
                dots, left = matrix.dots(count, vector, k + 1), matrix.left[count : count + 2, k + 1 :]
                left[0, :].set(_both_sides, dots, weight, dots.sums(factor=vector), vector)
                left[1, :] = vector
                matrix.right[count : count + 2, k + 1 :] = left[::-1, :]
        matrix.settle(2 * (stop - start), stop)
    return q, diagonal, beside


def _one_side(dots: Value, weight: Value) -> Value:
    return -weight * dots


def bidiagonalise(a: Stack) -> tuple[Reflections, Reflections, Stack]:
    """Overwrite a matrix that is not wide. Return each side's Q, and the two diagonals' entries in turn."""
    size, matrix = a.columns, _Pending.of(a)
    transposed = _Pending(a.t, matrix.right, matrix.left)
    sides = Reflections.room(a, size, a.rows), Reflections.room(a, size - 1, size - 1)
    entries = a.new(1, 2 * size - 1, FLOAT64)
    for start, stop in blocks(2 * size - 1):
        for count, step in enumerate(range(start, stop)):
            k, side = divmod(step, 2)
            each = matrix if side else transposed
            vector, weight = sides[side].find(k, each.row(count, k, k + side), entries[0, step])
            each.left[count, k + 1 :].set(_one_side, each.dots(count, vector, k + 1), weight)
            each.right[count, k + side :] = vector
        matrix.settle(stop - start, (stop + 1) // 2)
    return *sides, entries
