"""The cases of the correctly rounded functions, and of their gradients."""

import functools
import math
from collections.abc import Iterator

import numpy as np

import roundonce as ro
from roundonce._core.dtypes import DType
from roundonce._core.formulas import FUNCTIONS
from roundonce._ops.functions import FunctionGrad
from roundonce._ops.powers import PowGrad, PowWithNumberGrad, PowWithScalar
from roundonce.testing._cases.columns import Column
from roundonce.testing._cases.derived import gradient_record
from roundonce.testing._cases.record import Form, Record, internal
from roundonce.testing._generator import Case, CaseGenerator

_pow_with_scalar = internal(PowWithScalar)
_UNARY = [name for name in FUNCTIONS if name != "pow"]
_MOST_ELEMENTS = 300
_NUMBERS = [2, 3, 0.5, -1, -0.5, 1 / 3, 0, 1, 10.0, -2.0, 1e300, math.inf, math.nan]


def sixteenths(dtype: DType) -> Iterator[Column]:
    step = 2.0 ** -min(dtype.precision - 1, 4)
    yield Column("numbers from 1 to 2", tuple(1 + step * each for each in range(round(1 / step))))


def _unary(name: str, make: CaseGenerator) -> Case:
    make.at_most(_MOST_ELEMENTS)
    return Case(getattr(ro, name), (make.data(make.shape()),), {"dtype": make.narrow_type()})


def _with_number(make: CaseGenerator) -> Case:
    make.at_most(_MOST_ELEMENTS)
    pair = make.data(make.shape()), make.pick(_NUMBERS)
    return Case(ro.pow, pair[:: make.pick([1, 1, -1])], {"dtype": make.narrow_type()})


def _with_scalar(make: CaseGenerator) -> Case:
    make.at_most(_MOST_ELEMENTS)
    x, number = make.data(make.shape()), np.array(make.pick(_NUMBERS))
    return Case(_pow_with_scalar, (x, number, make.pick([False, True]), False, make.narrow_type()), {})


def _power(make: CaseGenerator) -> Case:
    if make.pick([0, 0, 1]):
        return _with_number(make)
    make.at_most(_MOST_ELEMENTS)
    shape = make.shape()
    x, exponent = (make.data(make.broadcastable(shape), each) for each in (make.dtype, make.narrow_type()))
    return Case(ro.pow, (x, exponent), {"dtype": make.narrow_type()})


def _stock(name: str) -> dict[str, str]:
    stock = {
        "torch": f"x.{name}()",
        "paddle": f"x.{name}()",
        "jax": f"jax.lax.{name}(x)".replace("sigmoid", "logistic"),
    }
    return stock | ({"numpy": f"np.{name}(x)"} if hasattr(np, name) else {})


def _record(name: str) -> Record:
    function = getattr(ro, name)
    form = Form(function, lambda x, _: (x,), _stock(name), data=sixteenths)
    draw = functools.partial(_unary, name)
    return Record(name, draw, [form], lambda x, _: function(x.abs()), has_meaning=False)


_UNARY_RECORDS = list(map(_record, _UNARY))
_POWER = Form(ro.pow, lambda x, _: (x, x), {"": "x**x"}, data=sixteenths)
_CUBE = Form(ro.pow, lambda x, _: (x, 3), data=sixteenths)
_SCALAR_CUBE = Form(
    _pow_with_scalar, lambda x, _: (x, np.array(3), False, False, x.dtype.name), data=sixteenths
)

RECORDS = [
    *_UNARY_RECORDS,
    gradient_record(FunctionGrad, lambda make: _unary(make.pick(_UNARY), make), _UNARY_RECORDS[0].forms),
    Record("pow", _power, [_POWER], lambda x, _: ro.pow(x.abs(), x[:, :1]), has_meaning=False),
    gradient_record(PowGrad, _power, [_POWER]),
    Record("pow_with_number", _with_number, [_CUBE], has_meaning=False),
    Record("pow_with_scalar", _with_scalar, [_SCALAR_CUBE], has_meaning=False),
    gradient_record(PowWithNumberGrad, _with_number, [_CUBE]),
]
