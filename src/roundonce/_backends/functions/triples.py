"""Numbers as unevaluated sums of three float64 values, good to about 2**-150 of their operands' size.

No step needs a fused multiply-add. Operands must stay below 2**996.
"""

from collections.abc import Callable, Sequence
from typing import TypeAlias

from roundonce._backends.functions.constants import PI, pieces
from roundonce._backends.functions.writer import nearest_integer, writer_of
from roundonce._core.formulas import Operand, Value, two_product, two_sum

Triple: TypeAlias = Sequence[Value]  # or fewer than three


def total(first: Value, *others: Operand) -> Triple:
    """Each pass takes the rounded sum, and leaves its errors for the next."""
    terms, parts = [first, *map(first.like, others)], list[Value]()
    while terms and len(parts) < 3:
        running, errors = terms[0], []
        for term in terms[1:]:
            running, error = two_sum(running, term) if len(parts) < 2 else (running + term, term)
            errors.append(error)
        parts.append(running)
        terms = errors
    return parts


def tidied(a: Triple) -> Triple:
    """After cancellation, make the first part the largest again."""
    return total(*reversed(total(*reversed(a))))


def multiply(a: Triple, b: Sequence[Operand]) -> Triple:
    terms: list[Value] = []
    for i, x in enumerate(a):
        for j, y in enumerate(map(x.like, b[: 3 - i])):
            terms += two_product(x, y) if i + j < 2 else [x * y]
    return total(*terms)


def divide(a: Triple, b: Triple) -> Triple:
    digits = [a[0] / b[0]]
    while len(digits) < 3:
        a = tidied(total(*a, *multiply(b, [-digits[-1]])))
        digits.append(a[0] / b[0])
    return total(*digits)


def half_turns(x: Value, offset: float, piece_count: int) -> tuple[Triple, Value]:
    """Return t and a whole k, for x / π + offset = k + t modulo 2.

    A float32 times 29 bits of 1/π is exact, and so is its remainder by 2.
    """
    products = [x * piece for piece in pieces(1 / PI, piece_count, 29)]
    turns = total(*[each - 2 * (each * 0.5 + 0.5).apply("floor") for each in products], offset)
    whole = nearest_integer(turns[0])
    return [turns[0] - whole, *turns[1:]], whole


def series(z: Triple, terms: int, ratio: Callable[[Value], tuple[Operand, Value]]) -> Triple:
    """Sum a series that begins with 1, and whose k-th term is the one before times z and `ratio(k)`."""

    def step(k: Value, *rest: Value) -> Triple:
        numerator, denominator = ratio(k)
        term = multiply(rest, z)
        return total(k.like(1), *divide(multiply(term, [numerator]), [denominator]))

    return writer_of(z[0]).repeat(terms, step, [z[0].like(each) for each in (1, 0, 0)])
