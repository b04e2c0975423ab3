"""conv and conv_transpose, and their gradients.

A convolution ties together an image, a weight and features, and is linear in each. Any two of them give the
third, so a gradient is the same convolution with two of its arrays' roles swapped.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from roundonce._core.arguments import Ints, Shape, as_count, as_shape
from roundonce._core.shape_dtype import Array, ShapeDtype, type_name
from roundonce._core.views import View
from roundonce._ops.base.batching import Batch, Batched
from roundonce._ops.base.checks import Widest, check_float_result, wider_type
from roundonce._ops.base.kinds import Count, Extents, Floats, Names, Text, Type, Weights
from roundonce._ops.base.operation import Framework, Gradients, Operation
from roundonce._ops.base.planner import Planner
from roundonce._ops.convolving import Sliding, find_features, find_image, find_weight
from roundonce._ops.reductions import Sum, SumGrad
from roundonce._ops.windows import channels_last_order

IMAGE, WEIGHT, FEATURES = ROLES = "image", "weight", "features"


class _Convolution(Operation):
    x: Floats
    weight: Floats
    bias: Weights
    dtype: Type
    stride: Extents
    padding: Extents
    dilation: Extents
    groups: Count

    factors = ("x", "weight")

    def roles(self) -> tuple[str, ...]:
        """Return those of `x`, of `weight` and of the result."""
        raise NotImplementedError

    def sliding(self) -> list[Sliding]:
        return list(map(Sliding, self.stride, self.padding, self.dilation))

    def resolve_dtype(self, widest: Widest) -> str:
        return wider_type({"x": self.x, "weight": self.weight})

    def check(self, dtype: str) -> None:
        check_float_result("a convolution", dtype)
        x, weight = tuple(self.x.shape), tuple(self.weight.shape)
        if not 3 <= len(x) <= 5:
            raise ValueError(f"x has shape {x}, but needs a batch, channels and one to three spatial axes")
        if len(weight) != len(x):
            raise ValueError(f"weight has shape {weight}, but needs as many axes as x, which has shape {x}")
        for name in self.kinds.keys() & {"stride", "padding", "output_padding", "dilation"}:
            if len(entries := vars(self)[name]) != len(x) - 2:
                raise ValueError(f"{name} is {entries}, but x has {len(x) - 2} spatial axes")
        for name, entries in [
            ("stride", self.stride),
            ("dilation", self.dilation),
            ("groups", [self.groups]),
        ]:
            if 0 in entries:
                raise ValueError(f"{name} must be positive, not {vars(self)[name]}")
        self._check_shapes(x, weight, self.result().shape)

    def _check_shapes(self, *shapes: Shape) -> None:
        image, weight, features = (shapes[self.roles().index(role)] for role in ROLES)
        found = f"x has shape {shapes[0]} and weight has shape {shapes[1]}"
        if weight[0] % self.groups or (*image[:2], weight[0]) != (
            features[0],
            weight[1] * self.groups,
            features[1],
        ):
            raise ValueError(f"{found}, so their channels do not fit groups={self.groups}")
        if self.bias is not None and tuple(self.bias.shape) != shapes[2][1:2]:
            raise ValueError(f"bias has shape {self.bias.shape}, but the result has {shapes[2][1]} channels")
        for length, taps, places, along in zip(
            image[2:], weight[2:], features[2:], self.sliding(), strict=True
        ):
            reach = (places - 1) * along.stride + (taps - 1) * along.dilation
            if min(taps, places) < 1 or length < 0 or reach >= length + 2 * along.padding:
                raise ValueError(
                    f"{found}, so with padding={self.padding} and dilation={self.dilation} no window fits"
                )

    def order(self, strides: Callable[[Array], Shape]) -> list[int] | None:
        x, weight = (channels_last_order(each.shape, strides(each)) for each in (self.x, self.weight))
        return x or weight

    def plan(self, planner: Planner, result: View) -> None:
        if not result.size:
            return
        *given, sought = self.roles()
        views = dict(zip(given, map(planner.apart_from_out, (self.x, self.weight)), strict=True))
        bias, how = self.bias and planner.apart_from_out(self.bias), (self.sliding(), self.groups)
        if sought == FEATURES:
            find_features(planner, result, views[IMAGE], views[WEIGHT], bias, *how)
        elif sought == IMAGE:
            find_image(planner, result, views[FEATURES], views[WEIGHT], bias, *how)
        else:
            find_weight(planner, result, views[IMAGE], views[FEATURES], *how)

    def _like(self, x: Array, weight: Array, bias: Array, roles: Sequence[str], like: Array) -> "Convolution":
        how = self.stride, self.padding, self.dilation, self.groups, tuple(roles), tuple(like.shape)
        return Convolution(x, weight, bias, type_name(like), *how, self.supported_as())

    def _all_but_channels(self) -> Shape:
        return (0, *range(2, len(self.x.shape)))

    def vjp(self, on: Framework, wanted: Collection[str], *grads: Array) -> Gradients:
        (first, second, own), gradients = self.roles(), {}
        if "x" in wanted:
            gradients["x"] = on.apply(self._like(grads[0], self.weight, None, (own, second, first), self.x))
        if "weight" in wanted:
            gradients["weight"] = on.apply(
                self._like(grads[0], self.x, None, (own, first, second), self.weight)
            )
        if "bias" in wanted:
            gradients["bias"] = on.apply(Sum(grads[0], self._all_but_channels(), False, type_name(self.bias)))
        return gradients

    def jvp(self, on: Framework, tangents: Mapping[str, Array]) -> Array:
        bias, total = tangents.get("bias"), None
        if len(tangents) == 1 and bias is not None:
            return on.apply(SumGrad(bias, self.result().shape, self._all_but_channels(), False, self.dtype))
        for name in self.factors:
            if name in tangents:
                term = on.apply(self.replace(bias=bias, **{name: tangents[name]}))
                bias, total = None, term if total is None else total + term
        return total

    def vmap(self, batch: Batch) -> Array:
        """The batch joins the examples if they share the weight, and else the groups."""
        roles, shape = self.roles(), self.result().shape
        arrays = dict(zip(roles, (self.x, self.weight), strict=False))
        if WEIGHT in arrays and not any(isinstance(each, Batched) for each in (arrays[WEIGHT], self.bias)):
            x, weight = (each if role == WEIGHT else batch.end_to_end(each) for role, each in arrays.items())
            like = ShapeDtype((batch.size * shape[0], *shape[1:]), self.dtype)
            return batch.on.apply(self._like(x, weight, self.bias, roles, like))
        if batch.size == 0:
            return batch.one_by_one(self)

        def longer(shape: Shape, axis: int) -> Shape:
            return (*shape[:axis], batch.size * shape[axis], *shape[axis + 1 :])

        def joined(array: Array, axis: int) -> Array:
            return batch.on.moveaxis(batch.each(array), 0, axis).reshape(longer(array.shape, axis))

        *axes, axis = (0 if role == WEIGHT else 1 for role in roles)
        x, weight = map(joined, arrays.values(), axes)
        bias, like = (
            None if self.bias is None else joined(self.bias, 0),
            ShapeDtype(longer(shape, axis), self.dtype),
        )
        result = batch.on.apply(
            self._like(x, weight, bias, roles, like).replace(groups=batch.size * self.groups)
        )
        return batch.on.moveaxis(result.reshape((*shape[:axis], batch.size, *shape[axis:])), axis, 0)


def _per_axis(x: Array, value: Ints, name: str) -> Shape:
    entries = as_shape(value, name)
    return entries * (x.ndim - 2) if len(entries) == 1 else entries


def _options(
    x: Array, stride: Ints, padding: Ints, dilation: Ints, groups: int
) -> tuple[Shape, Shape, Shape, int]:
    steps, gaps = _per_axis(x, stride, "stride"), _per_axis(x, dilation, "dilation")
    return steps, _per_axis(x, padding, "padding"), gaps, as_count(groups, "groups")


class Conv(_Convolution, primitives=["matmul", "convert", "reduce"]):
    def roles(self) -> tuple[str, ...]:
        return IMAGE, WEIGHT, FEATURES

    def result(self) -> ShapeDtype:
        axes = zip(self.x.shape[2:], self.weight.shape[2:], self.sliding(), strict=True)
        places = [
            (length + 2 * padding - dilation * (taps - 1) - 1) // stride + 1
            for length, taps, (stride, padding, dilation) in axes
        ]
        return ShapeDtype((self.x.shape[0], self.weight.shape[0], *places), self.dtype)


def conv(
    x: Array,
    weight: Array,
    bias: Any = None,
    *,
    stride: Ints = 1,
    padding: Ints = 0,
    dilation: Ints = 1,
    groups: int = 1,
    dtype: Any = None,
    out: Array | None = None,
) -> Conv:
    """Return PyTorch's `conv1d`, `conv2d` or `conv3d` of a batch, with its bias, exact and rounded once.

    >>> ro.conv(np.float16([[[2048, 1, 1, -2048]]]), np.float16([[[1, 1, 1]]])).tolist()
    [[[2050.0, -2046.0]]]
    """
    return Conv(x, weight, bias, dtype, *_options(x, stride, padding, dilation, groups))


class ConvTranspose(_Convolution, primitives=["matmul", "convert", "reduce"]):
    output_padding: Extents

    def roles(self) -> tuple[str, ...]:
        return FEATURES, WEIGHT, IMAGE

    def check(self, dtype: str) -> None:
        super().check(dtype)
        for more, along in zip(self.output_padding, self.sliding(), strict=True):
            if more >= max(along.stride, along.dilation):
                raise ValueError(
                    f"output_padding must be less than stride or dilation, but is {self.output_padding}"
                )

    def result(self) -> ShapeDtype:
        axes = zip(self.x.shape[2:], self.weight.shape[2:], self.sliding(), self.output_padding, strict=True)
        lengths = [
            (places - 1) * stride + dilation * (taps - 1) + 1 - 2 * padding + more
            for places, taps, (stride, padding, dilation), more in axes
        ]
        return ShapeDtype((self.x.shape[0], self.weight.shape[1] * self.groups, *lengths), self.dtype)


def conv_transpose(
    x: Array,
    weight: Array,
    bias: Any = None,
    *,
    stride: Ints = 1,
    padding: Ints = 0,
    output_padding: Ints = 0,
    dilation: Ints = 1,
    groups: int = 1,
    dtype: Any = None,
    out: Array | None = None,
) -> ConvTranspose:
    """Return PyTorch's `conv_transpose1d`, `2d` or `3d` of a batch, with its bias, exact and rounded once.

    >>> ro.conv_transpose(np.float16([[[1, 2]]]), np.float16([[[3, np.inf]]]), stride=2).tolist()
    [[[3.0, inf, 6.0, inf]]]
    """
    options = _options(x, stride, padding, dilation, groups)
    return ConvTranspose(x, weight, bias, dtype, *options, _per_axis(x, output_padding, "output_padding"))


class Convolution(_Convolution, counts_as="conv"):
    """Any of the three arrays, from the other two: a gradient, or a batch of convolutions."""

    parts: Names  # the roles
    shape: Extents
    operator: Text  # the public one that it comes from

    def supported_as(self) -> str:
        return self.operator

    def roles(self) -> tuple[str, ...]:
        return self.parts

    def check(self, dtype: str) -> None:
        if sorted(self.parts) != sorted(ROLES) or len(self.shape) != len(self.x.shape):
            raise ValueError(f"no convolution has the roles {self.parts} and a result of shape {self.shape}")
        if self.parts[-1] == WEIGHT and self.bias is not None:
            raise ValueError("a weight has no bias")
        super().check(dtype)

    def result(self) -> ShapeDtype:
        return ShapeDtype(self.shape, self.dtype)
