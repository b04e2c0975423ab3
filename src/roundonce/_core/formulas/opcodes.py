"""A formula's steps, and the types that each opcode takes and gives."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from roundonce._core.dtypes import BFLOAT16, BOOL, FLOAT16, FLOAT32, FLOAT64, INT64, INT_OF_SIZE, DType

FUNCTIONS = ("exp", "expm1", "log", "log1p", "sqrt", "rsqrt", "tanh", "sigmoid", "erf", "sin", "cos", "pow")
REDUCTIONS = ("sum", "mean", "max")

_FLOATS, _NUMBERS = (FLOAT32, FLOAT64), (FLOAT32, FLOAT64, INT64)
_ALL = (*_FLOATS, *INT_OF_SIZE.values())  # narrow integers only carry bits

# Opcodes, and the lists of types that they may have: the operands', and then the result's.
_FAMILIES: dict[tuple[str, ...], list[tuple[DType, ...]]] = {
    ("input", "constant"): [(each,) for each in _ALL],
    ("number",): [(each,) for each in _FLOATS],
    ("column",): [(INT64,)],
    ("add", "subtract", "multiply"): [(each, each, each) for each in _NUMBERS],
    ("divide",): [(each, each, each) for each in _FLOATS],
    ("negate", "abs", "floor", "tabulable", *FUNCTIONS[:-1]): [(each, each) for each in _FLOATS],
    ("less", "equal"): [(each, each, BOOL) for each in _ALL],
    ("and", "or", "xor"): [(each, each, each) for each in (BOOL, INT64)],
    ("not",): [(BOOL, BOOL)],
    ("shift",): [(INT64, INT64, INT64)],
    ("where",): [(BOOL, each, each, each) for each in _ALL],
    ("convert",): [(FLOAT32, FLOAT64), (FLOAT64, FLOAT32)],
    ("as_float",): [(INT64, FLOAT32)],
    ("round", *REDUCTIONS): [(FLOAT32, FLOAT32)],
    ("exponent_of",): [(FLOAT64, FLOAT64)],
    ("fmod",): [(FLOAT64, FLOAT64, FLOAT64)],
    ("pow",): [(FLOAT64, FLOAT64, each) for each in _FLOATS],
}
SIGNATURES = {name: types for names, types in _FAMILIES.items() for name in names}


class Step(NamedTuple):
    operation: str
    operands: tuple[int, ...]  # earlier steps
    dtype: DType
    is_per_row: bool
    detail: Any


def verify(step: Step, earlier: Sequence[Step]) -> None:
    """Refuse a step that the back ends could take differently."""
    name, operands = step.operation, [earlier[each] for each in step.operands]
    types = [each.dtype for each in operands]
    signatures = [(FLOAT64,) * (len(types) + 1)] if name == "loop" else SIGNATURES.get(name, ())
    if (*types, step.dtype) not in signatures:
        raise TypeError(f"a formula has no {name!r} from {types} to {step.dtype}")
    if name == "round" and step.detail not in (BFLOAT16, FLOAT16):
        raise TypeError(f"a formula rounds to bfloat16 or float16, not to {step.detail}")
    if name == "shift" and not (operands[1].operation == "constant" and 0 <= operands[1].detail < 64):
        raise ValueError("a formula shifts by a constant from 0 to 63")
    is_integer = name == "constant" and step.dtype is INT64
    if is_integer and not (type(step.detail) is int and -(2**63) <= step.detail < 2**63):
        raise ValueError(f"int64 does not hold the constant {step.detail}")
