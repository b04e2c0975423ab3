"""The cases of convolutions and of average pooling, and of their gradients."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

import roundonce as ro
from roundonce._core.arguments import Shape
from roundonce._ops.average_pooling import AvgPool, AvgPoolGrad
from roundonce._ops.convolutions import FEATURES, IMAGE, ROLES, WEIGHT, Convolution
from roundonce.testing._cases.columns import factors
from roundonce.testing._cases.record import Form, Record, internal
from roundonce.testing._data import FLOATS, Array
from roundonce.testing._generator import Case, CaseGenerator, wide

_convolution, _avg_pool, _avg_pool_grad = map(internal, (Convolution, AvgPool, AvgPoolGrad))
_LABELS = {IMAGE: "ngc", WEIGHT: "goc", FEATURES: "ngo"}


class _Axis(NamedTuple):
    length: int
    taps: int
    places: int
    stride: int
    padding: int
    dilation: int
    output_padding: int

    def meetings(self) -> Iterator[tuple[int, int, int]]:
        """Give each position, with a tap and a place that meet there."""
        for tap, place in itertools.product(range(self.taps), range(self.places)):
            if 0 <= (position := place * self.stride + tap * self.dilation - self.padding) < self.length:
                yield position, tap, place


def _axis(make: CaseGenerator, is_transposed: bool, dilations: Sequence[int] = (1, 1, 1, 2, 3, 6)) -> _Axis:
    taps, places = make.pick([1, 1, 2, 2, 3, 3, 4, 9]), make.pick([1, 1, 2, 2, 3, 5, 9, 33])
    stride, dilation = make.pick([1, 1, 2, 2, 3, 4]), make.pick(dilations)
    more = make.pick(range(max(stride, dilation) if is_transposed else stride))
    reach = (places - 1) * stride + (taps - 1) * dilation + more
    padding = min(make.pick([0, 0, 1, 2, 7]), reach // 2)
    return _Axis(reach + 1 - 2 * padding, taps, places, stride, padding, dilation, more)


def _meaning(axes: list[_Axis], groups: int, shapes: dict[str, Shape], given: dict[str, Array]) -> Array:
    """Add up the products of channels, for one meeting at a time."""
    (sought,) = shapes.keys() - given.keys()
    result = np.zeros(shapes[sought])

    def grouped(role: str, array: Array) -> Array:
        axis = _LABELS[role].index("g")
        return array.reshape(
            *array.shape[:axis], groups, array.shape[axis] // groups, *array.shape[axis + 1 :]
        )

    arrays = {role: grouped(role, wide(array)) for role, array in given.items()} | {
        sought: grouped(sought, result)
    }
    equation = f"{','.join(_LABELS[role] for role in given)}->{_LABELS[sought]}"
    for meeting in itertools.product(*map(_Axis.meetings, axes)):
        at = {
            role: arrays[role][..., *index]
            for role, index in zip(ROLES, zip(*meeting, strict=True), strict=True)
        }
        at[sought] += np.einsum(equation, *[at[role] for role in given])
    return result


def _convolve(function: Any, roles: tuple[str, ...], make: CaseGenerator) -> Case:
    roles, rank = roles or make.pick(list(itertools.permutations(ROLES))), make.pick([1, 1, 2, 2, 3])
    while True:
        axes = [_axis(make, function is not ro.conv) for _ in range(rank)]
        batch, inputs, outputs = (make.pick([0, *[1, 1, 1, 2, 2, 3, 9, 17] * 3]) for _ in range(3))
        groups = make.pick([1, 1, 1, 2, 3, 9])
        lengths, taps, places, stride, padding, dilation, more = zip(*axes, strict=True)
        shapes = {
            IMAGE: (batch, groups * inputs, *lengths),
            WEIGHT: (groups * outputs, inputs, *taps),
            FEATURES: (batch, groups * outputs, *places),
        }
        terms = math.prod(filter(None, (batch, groups, inputs, outputs, *taps, *places)))
        if max(terms, math.prod(filter(None, shapes[IMAGE]))) <= make.most_elements:
            break
    x, weight = (
        make.data(shapes[roles[0]]),
        make.data(shapes[roles[1]], make.pick([make.dtype, make.float_type()])),
    )
    shape = shapes[roles[2]]
    bias = None if roles[2] == WEIGHT else make.pick([None, make.data(shape[1:2], make.float_type())])
    dtype = (
        make.float_type() if x.dtype != weight.dtype and x.itemsize == weight.itemsize else make.mean_type()
    )
    keywords = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups, "dtype": dtype}
    if function is ro.conv_transpose:
        keywords["output_padding"] = more
    elif function is _convolution:
        keywords |= {"dtype": dtype or make.dtype, "parts": roles, "shape": shape, "operator": "conv"}

    def meaning() -> Array:
        sums = _meaning(axes, groups, shapes, {roles[0]: x, roles[1]: weight})
        return sums if bias is None else sums + wide(bias).reshape(-1, *[1] * rank)

    return Case(function, (x, weight, bias), keywords, meaning)


def _pool(function: Any, make: CaseGenerator) -> Case:
    *others, rank = *make.shape(make.pick([0, 1, 2, 2])), make.pick([1, 2, 2, 3])
    is_adaptive, counts_padding, divisor = (
        make.pick([0, 0, 1]),
        make.pick([False, True]),
        make.pick([0, 0, 0, -3]),
    )
    while True:
        axes = [_axis(make, False, [1]) for _ in range(rank)]
        fits = all(each.padding < each.taps for each in axes)
        if fits and math.prod(max(each.length, each.places) for each in axes) <= make.most_elements:
            break
    lengths, window, places, stride, padding, *_ = zip(*axes, strict=True)
    while math.prod(map(max, lengths, places)) * math.prod(filter(None, others)) > make.most_elements:
        others.pop()
    if is_adaptive:
        window, stride, padding, divisor = (), (), (), 0
    is_forward = function is _avg_pool
    x = make.data((*others, *(lengths if is_forward else places)))
    if make.kind == "small" and not is_forward:  # so that the shares add up without rounding
        divisor = 4
    size, dtype = places if is_forward else lengths, make.mean_type() or make.dtype

    def bounds(axis: _Axis, place: int) -> tuple[int, int]:
        if is_adaptive:
            return place * axis.length // axis.places, math.ceil((place + 1) * axis.length / axis.places)
        return (start := place * axis.stride - axis.padding), start + axis.taps

    def meaning() -> Array:
        result = np.zeros((*others, *size))
        for place in np.ndindex(*places):
            box: Any = (..., *[slice(max(start, 0), stop) for start, stop in map(bounds, axes, place)])
            inside = np.zeros(lengths)[box].size
            count = divisor or (math.prod(window) if window and counts_padding else inside)
            if is_forward:
                result[..., *place] = wide(x)[box].sum(tuple(range(-rank, 0))) / count
            else:
                result[box] += wide(x)[..., *place, *[None] * rank] / count
        return result

    return Case(function, (x, size, window, stride, padding, counts_padding, divisor, dtype), {}, meaning)


def _as_channels(x: Array, _: Array) -> tuple[Array, Array]:
    """Each row is a channel, so that a window of one tap sums the columns."""
    return x[None], np.ones((1, len(x), 1), x.dtype)


def _stock(name: str, weight: str, paddle: str) -> dict[str, str]:
    return {
        "torch": f"torch.nn.functional.{name}(x[None], {weight})",
        "paddle": f"paddle.nn.functional.{paddle}(x[None], {weight})",
    }


def _squares(x: Array, _: Array) -> tuple[Any, ...]:
    """Sum over the places, as a weight's gradient does."""
    width, lines = x.shape[1], x.T[None]
    return (
        lines,
        lines,
        None,
        x.dtype.name,
        (1,),
        (0,),
        (1,),
        width,
        (IMAGE, FEATURES, WEIGHT),
        (width, 1, 1),
        "conv",
    )


def _whole_columns(x: Array, _: Array) -> tuple[Any, ...]:
    return x.T, (1,), (len(x),), (1,), (0,), True, 0, x.dtype.name


RECORDS = [
    Record(
        "conv",
        functools.partial(_convolve, ro.conv, (IMAGE, WEIGHT, FEATURES)),
        [
            Form(
                ro.conv,
                _as_channels,
                _stock("conv1d", "one_row[:, :, None]", "conv1d")
                | {"jax": "jax.lax.conv(x[None], one_row[:, :, None], (1,), 'VALID')"},
                "sum",
            )
        ],
        lambda x, _: ro.conv(x[:, None], x[:2, None, :2], x[0, :2], stride=2, padding=1),
    ),
    Record(
        "conv_transpose",
        functools.partial(_convolve, ro.conv_transpose, (FEATURES, WEIGHT, IMAGE)),
        [
            Form(
                ro.conv_transpose,
                lambda x, _: (x[None], np.ones((len(x), 1, 1), x.dtype)),
                _stock("conv_transpose1d", "ones[:, :1, None]", "conv1d_transpose")
                | {"jax": "jax.lax.conv_transpose(x.T[None], one_row[:, :, None], (1,), 'VALID')"},
                "sum",
            )
        ],
        lambda x, _: ro.conv_transpose(x[:, None], x[None, :2], stride=2, padding=1),
    ),
    Record(
        "convolution",
        functools.partial(_convolve, _convolution, ()),
        [Form(_convolution, _squares, data=factors)],
    ),
    Record("avg_pool", functools.partial(_pool, _avg_pool), [Form(_avg_pool, _whole_columns)], only=FLOATS),
    Record(
        "avg_pool_grad",
        functools.partial(_pool, _avg_pool_grad),
        [Form(_avg_pool_grad, lambda x, _: (x.T, (len(x),), (3,), (1,), (1,), True, 0, x.dtype.name))],
        only=FLOATS,
    ),
]
