"""The cases of norm, var and std, and of their gradient."""

import functools
from collections.abc import Iterator

import roundonce as ro
from roundonce._core.arguments import as_axes
from roundonce._core.dtypes import DType
from roundonce._ops.moments import MomentGrad, Spread
from roundonce.testing._cases.columns import Column, factors
from roundonce.testing._cases.derived import gradient_record
from roundonce.testing._cases.record import Form, Record, internal
from roundonce.testing._generator import Case, CaseGenerator

_corrected = internal(Spread)


def _columns(dtype: DType) -> Iterator[Column]:
    yield from factors(dtype)
    yield Column("5,000 ones", (1,), 5000)
    yield Column(
        "squares that overflow", (3 * 2.0 ** (dtype.max_exponent - 3), 2.0 ** (dtype.max_exponent - 1))
    )
    top = 2.0 ** (dtype.precision - 1)
    yield Column("a large offset", (top, top + 1, top + 3))


def _joint(make: CaseGenerator) -> Case:
    types = [make.dtype] + [make.pick([make.dtype, make.float_type()]) for _ in range(make.pick([0, 1, 3]))]
    dtype = make.mean_type() if len(set(types)) == 1 else make.float_type()
    return Case(ro.norm, (tuple(make.data(make.shape(), each) for each in types),), {"dtype": dtype})


def _moment(name: str, make: CaseGenerator) -> Case:
    if name == "norm" and make.pick([0, 0, 0, 1]):
        return _joint(make)
    x = make.data(make.shape())
    how = {"axis": make.axes(x.ndim), "keepdims": make.pick([False, True]), "dtype": make.mean_type()}
    return Case(getattr(ro, name), (x,), how if name == "norm" else {**how, "ddof": make.pick([0, 0, 1, 3])})


def _any_moment(make: CaseGenerator) -> Case:
    make.at_most(600)
    return _moment(make.pick(["norm", "var", "std"]), make)


def _any_correction(make: CaseGenerator) -> Case:
    make.at_most(200)
    x = make.data(make.shape())
    how = as_axes(make.axes(x.ndim), x.ndim), make.pick([False, True]), make.pick([-2, 1, 3, 500])
    return Case(_corrected, (x, *how, make.float_type(), make.pick(["var", "std"])), {})


def _record(name: str, stock: dict[str, str]) -> Record:
    function = getattr(ro, name)
    form = Form(function, lambda x, _: (x, 0), stock, data=_columns)
    return Record(
        name, functools.partial(_moment, name), [form], lambda x, _: function(x, 0), has_meaning=False
    )


def _spread(name: str) -> dict[str, str]:
    return {
        "": f"x.{name}(0)",
        "torch": f"x.{name}(0, correction=0)",
        "paddle": f"x.{name}(0, unbiased=False)",
    }


_NORMS = {"numpy": "np.linalg.norm(x, axis=0)", "jax": "jax.numpy.linalg.norm(x, axis=0)", "": "x.norm(2, 0)"}

RECORDS = [
    _record("norm", _NORMS),
    _record("var", _spread("var")),
    _record("std", _spread("std")),
    Record(
        "joint_norm",
        _joint,
        [Form(ro.norm, lambda x, _: ((x[:1], x[1:]),), data=_columns)],
        has_meaning=False,
    ),
    Record(
        "spread",
        _any_correction,
        [Form(_corrected, lambda x, _: (x, (0,), False, 1, x.dtype.name, "var"), data=_columns)],
        has_meaning=False,
    ),
    gradient_record(MomentGrad, _any_moment, [Form(ro.std, lambda x, _: (x, 0), data=factors)]),
]
