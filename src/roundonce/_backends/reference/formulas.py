"""Running a formula as it is written, on the bits of one row."""

import math
import operator
from collections.abc import Callable, Sequence
from fractions import Fraction

from roundonce._backends.reference import arithmetic, doubles, functions
from roundonce._core.dtypes import FLOAT32, FLOAT64, DType
from roundonce._core.formulas import FUNCTIONS, REDUCTIONS, Formula, Step

_ARITHMETIC = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
}
_ON_BITS: dict[str, Callable[..., int]] = {
    **_ARITHMETIC,
    **{"and": operator.and_, "or": operator.or_, "xor": operator.xor},
    "not": operator.not_,
    "shift": operator.rshift,
}
_COMPARISONS = {"less": operator.lt, "equal": operator.eq}


def _sign(bits: int, dtype: DType) -> float:
    return -1.0 if bits & dtype.sign_bit else 1.0


def _as_float(bits: int, dtype: DType) -> float:
    return math.copysign(arithmetic.decode(bits, dtype), _sign(bits, dtype))


def _from_number(number: float, dtype: DType) -> int:
    if number == 0 and dtype.is_float:
        return dtype.sign_bit if math.copysign(1, number) < 0 else 0
    return arithmetic.encode(Fraction(number) if math.isfinite(number) else number, dtype)


def _calculated(operation: str, bits: Sequence[int], dtype: DType) -> int:
    a, b = numbers = [arithmetic.decode(each, dtype) for each in bits]
    is_sum = operation in ("add", "subtract")
    is_finite = not any(isinstance(each, float) for each in numbers) and (b != 0 or is_sum)
    if is_finite and (exact := _ARITHMETIC[operation](Fraction(a), b)):
        return arithmetic.encode(exact, dtype)
    # What remains is a zero, an infinity or a NaN, which depends only on the operands' signs and classes.
    x, y = (
        number if isinstance(number, float) else _sign(each, dtype) * (number != 0)
        for number, each in zip(numbers, bits, strict=True)
    )
    if operation == "divide" and y == 0:
        return _from_number(x * math.copysign(math.inf, y), dtype)
    return _from_number(_ARITHMETIC[operation](x, y), dtype)


def _applied(step: Step, bits: Sequence[int], source: DType) -> int:
    operation, dtype = step.operation, step.dtype
    if operation in _ON_BITS and not dtype.is_float:
        return arithmetic.encode(_ON_BITS[operation](*bits), dtype)
    if operation in _ARITHMETIC:
        return _calculated(operation, bits, dtype)
    if operation in _COMPARISONS:
        return 1 if _COMPARISONS[operation](*[arithmetic.decode(each, source) for each in bits]) else 0
    if operation == "round":
        return arithmetic.convert(arithmetic.convert(bits[0], dtype, step.detail), step.detail, dtype)
    if operation == "loop":
        state = [[each] for each in bits]
        while (turned := run(step.detail, state, (), 1))[0][0]:
            state = turned[1:]
        return state[0][0]
    if operation == "floor":
        number = _as_float(bits[0], dtype)
        return _from_number(math.floor(number), dtype) if number and math.isfinite(number) else bits[0]
    if dtype is FLOAT64 and operation in (*FUNCTIONS, "fmod", "exponent_of"):
        return _from_number(doubles.calculated(operation, [_as_float(each, dtype) for each in bits]), dtype)
    if operation in FUNCTIONS:
        rounded = functions.rounded(operation, [_as_float(each, source) for each in bits], step.detail)
        return arithmetic.convert(rounded, step.detail, FLOAT32)
    if operation == "where":
        return bits[1] if bits[0] else bits[2]
    if operation in ("negate", "abs"):
        return bits[0] ^ dtype.sign_bit if operation == "negate" else bits[0] % dtype.sign_bit
    assert operation in ("convert", "as_float", "tabulable")
    return arithmetic.convert(bits[0], source, dtype)


def _reduced(operation: str, row: list[int]) -> int:
    terms = [arithmetic.decode(each, FLOAT32) for each in row]
    if operation != "max":
        return arithmetic.total(terms, len(terms) if operation == "mean" else 1, FLOAT32)
    has_nan = any(term != term for term in terms)
    return arithmetic.encode(math.nan if has_nan else max(terms, default=-math.inf), FLOAT32)


def run(
    formula: Formula, inputs: Sequence[list[int]], numbers: Sequence[float], width: int
) -> list[list[int]]:
    """A value for the whole row is a list of one."""
    values: list[list[int]] = []
    for step in formula.steps:
        count = 1 if step.is_per_row else width
        operands = [values[each] * (width if formula.steps[each].is_per_row else 1) for each in step.operands]
        if step.operation == "input":
            values.append(inputs[step.detail])
        elif step.operation in ("constant", "number"):
            values.append(
                [
                    _from_number(
                        numbers[step.detail] if step.operation == "number" else step.detail, step.dtype
                    )
                ]
            )
        elif step.operation == "column":
            values.append(list(range(width)))
        elif step.operation in REDUCTIONS:
            values.append([_reduced(step.operation, operands[0])])
        else:
            operands = [values[each] for each in step.operands] if step.is_per_row else operands
            source = formula.steps[step.operands[0]].dtype
            values.append([_applied(step, each, source) for each in zip(*operands, strict=True)])
        assert len(values[-1]) == count
    return [values[each] for each in formula.outputs]
