"""Conversions between the element types, on vectors. Each rounds at most once.

A float narrower than float32 is held as its bits, and its row chooses how it is converted.
"""

import math
from typing import Any

from llvmlite import ir

from roundonce._backends.cpu import claims, target
from roundonce._backends.cpu.compiler.vectors import (
    F16,
    F32,
    F64,
    I8,
    I16,
    I32,
    I64,
    Vec,
    each_lane,
    llvm_call,
    vector_type,
    where,
)
from roundonce._backends.cpu.kernels.conversions import byte_floats
from roundonce._backends.cpu.kernels.conversions.bit_tricks import drop_bits, round_to_odd
from roundonce._core.dtypes import BFLOAT16, BOOL, FLOAT16, FLOAT32, FLOAT64, INT64, DType

_FRACTION = FLOAT32.precision - 1
# Two more than any 16-bit float has, and few enough for a float32 subnormal wherever that float is not zero.
_ODD_PRECISION = 16


def element_type(dtype: DType) -> Any:
    claims.require(dtype)
    return {FLOAT32: F32, FLOAT64: F64}.get(dtype) or ir.IntType(8 * dtype.size)


def _is_laid_out_as(dtype: DType, other: DType) -> bool:
    return all(
        getattr(dtype, field) == getattr(other, field) for field in ("size", "precision", "has_infinity")
    )


def _is_half_of_float32(dtype: DType) -> bool:
    return _is_laid_out_as(dtype, BFLOAT16)


def _is_hardwares_half(dtype: DType) -> bool:
    return target.CONVERTS_FLOAT16 and _is_laid_out_as(dtype, FLOAT16)


def _carrier(dtype: DType, other: DType) -> DType | None:
    """Choose the 16-bit float by way of which a one-byte float goes to another type."""
    choices = [other] if other in (BFLOAT16, FLOAT16) else []
    if target.CONVERTS_FLOAT16 and other.size > 2:
        choices.append(FLOAT16)
    return next((each for each in (*choices, BFLOAT16) if byte_floats.can_carry(each, dtype)), None)


def _canonical(values: Vec) -> Vec:
    return where(values.differs(values), math.nan, values)


def _decode(bits: Vec, source: DType) -> Vec:
    """Return any float with a narrower exponent as float32."""
    wide = bits.to("zext", I32)
    shift = FLOAT32.precision - source.precision
    shifted = (wide & source.sign_bit - 1) << shift
    finite = (shifted.to("bitcast", F32) * 2.0 ** (FLOAT32.bias - source.bias)).to("bitcast", I32)
    magnitude = where(shifted > source.largest_bits << shift, shifted | FLOAT32.overflow_bits, finite)
    return (magnitude | (wide >> 8 * source.size - 1) << 31).to("bitcast", F32)


def _encode(values: Vec, result: DType) -> Vec:
    """Round float32 to any float with a narrower exponent."""
    bits, shift = values.to("bitcast", I32), FLOAT32.precision - result.precision
    magnitude = bits & FLOAT32.sign_bit - 1
    normal = drop_bits(magnitude - (FLOAT32.bias - result.bias << _FRACTION), shift)
    # Beside this, the last bit of a float32 is worth as much as that of the result's subnormals.
    shifter = magnitude.like(FLOAT32.bias + result.min_exponent + shift << _FRACTION)
    subnormal = (magnitude.to("bitcast", F32) + shifter.to("bitcast", F32)).to("bitcast", I32) - shifter
    is_subnormal = magnitude < FLOAT32.bias + result.min_exponent << _FRACTION
    rounded = where(
        is_subnormal, subnormal, where(normal > result.largest_bits, result.overflow_bits, normal)
    )
    is_nan = values.differs(values) if result.has_infinity else rounded > result.largest_bits
    signed = rounded | (bits >> 31) << 8 * result.size - 1
    return where(is_nan, result.nan_bits, signed).to("trunc", element_type(result))


def _widen(values: Vec, source: DType) -> Vec:
    """Return a float type's values as float32 or float64."""
    if values.is_float:
        return values
    if carrier := _carrier(source, FLOAT32):
        return _widen(byte_floats.widen(values, source, carrier), carrier)
    if _is_half_of_float32(source):
        return (values.to("zext", I32) << 16).to("bitcast", F32)
    if not _is_hardwares_half(source):
        return _decode(values, source)
    singles = values.to("bitcast", F16).to("fpext", F32)
    # LLVM would merge this with a further widening, into an instruction that is slower than the two.
    return each_lane("arithmetic.fence", singles) if target.HAS_AVX512_FP16 else singles


def _as_float64(values: Vec) -> Vec:
    return values if values.element == F64 else values.to("fpext", F64)


def _clamp(values: Vec, low: float, high: float) -> Vec:
    """NaN stays."""
    raised = where(values < low, low, values)
    return where(raised > high, high, raised)


def _round_float(values: Vec, result: DType, saturate: bool) -> Vec:
    if result is FLOAT64:
        values = _as_float64(values)
    elif values.element == F64:
        if result is not FLOAT32:
            odd = round_to_odd(values.to("bitcast", I64), FLOAT64.precision - _ODD_PRECISION)
            values = odd.to("bitcast", F64)
        values = values.to("fptrunc", F32)
    if byte_floats.can_narrow(BFLOAT16, result, values.count):
        return byte_floats.narrow_float32(values, result, saturate)
    if saturate:
        values = _clamp(values, -result.largest, result.largest)
    if result in (FLOAT32, FLOAT64):
        return _canonical(values)
    if _is_half_of_float32(result):
        return drop_bits(_canonical(values).to("bitcast", I32), 16).to("trunc", I16)
    if _is_hardwares_half(result):
        return _canonical(values).to("fptrunc", F16).to("bitcast", I16)
    return _encode(values, result)


def _float_to_float(values: Vec, source: DType, result: DType, saturate: bool) -> Vec:
    if carrier := _carrier(source, result):
        values = byte_floats.widen(values, source, carrier)
        if result in (carrier, FLOAT32) and not (saturate and source.has_infinity):
            return values if result is carrier else _widen(values, carrier)  # NaN is canonical already
        source = carrier
    if source in (BFLOAT16, FLOAT16) and byte_floats.can_narrow(source, result, values.count):
        return byte_floats.narrow(values, source, result, saturate)
    return _round_float(_widen(values, source), result, saturate)


def _resize(values: Vec, source: DType, bits: int) -> Vec:
    if source is BOOL:
        values = values.differs(0).to("zext", I8)
    instruction = "trunc" if bits < 8 * source.size else "sext" if source.kind == "int" else "zext"
    return values.to(instruction, ir.IntType(bits))


def _integer_to_float(values: Vec, source: DType, result: DType, saturate: bool) -> Vec:
    if source is not INT64:
        exact = F32 if source.size <= 2 and result is not FLOAT64 else F64
        return _round_float(_resize(values, source, 32).to("sitofp", exact), result, saturate)
    if result is not FLOAT64:
        values = where((values > 2**53) | (values < -(2**53)), round_to_odd(values, 11), values)
    return _round_float(values.to("sitofp", F64), result, saturate)


def _float_to_integer(values: Vec, result: DType) -> Vec:
    if result is INT64:
        lanes = "" if values.count == 1 else f"v{values.count}"
        name = f"llvm.fptosi.sat.{lanes}i64.{lanes}f64"
        return Vec(llvm_call(name, vector_type(I64, values.count), _as_float64(values).value))
    if result.size == 4:
        values = _as_float64(values)
    low = 0.0 if result.kind == "uint" else -(2.0 ** (8 * result.size - 1))
    high = low + 2.0 ** (8 * result.size) - 1
    clamped = where(values < low, low, where(values > high, high, where(values.differs(values), 0.0, values)))
    return clamped.to("fptosi", I32).to("trunc", element_type(result))


def convert(values: Vec, source: DType, result: DType, saturate: bool = False) -> Vec:
    if result.is_float:
        return (_float_to_float if source.is_float else _integer_to_float)(values, source, result, saturate)
    if source.is_float:
        values = _widen(values, source)
    if result is BOOL:
        return values.differs(0).to("zext", I8)
    return _float_to_integer(values, result) if source.is_float else _resize(values, source, 8 * result.size)


def to_term(values: Vec, source: DType, accumulator: DType) -> Vec:
    """Convert for a sum, in which any NaN will do, and OR counts the true terms."""
    if source.is_float:
        return _widen(values, source) if accumulator is FLOAT32 else _as_float64(_widen(values, source))
    converted = convert(values, source, accumulator)
    return converted.to("zext", I64) if accumulator is BOOL else converted
