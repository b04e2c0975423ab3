"""A convolution and its transpose as exact products, on tiles of windows that fill a bounded working area.

An *image* is what a convolution reads, and *features* are what it gives. A window's elements are its *taps*.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

from roundonce._backends.axes import axes_of
from roundonce._core.arguments import Shape
from roundonce._core.dtypes import BOOL, FLOAT32, INT64, DType
from roundonce._core.plans import Convert, Reduce
from roundonce._core.views import View, dense_strides
from roundonce._ops.base.planner import Planner
from roundonce._ops.products import Contraction
from roundonce._ops.windows import Progression, ceiling, cut, padded, spanning, tiles

AREA = 2**21  # elements in a tile, unless the other factor has more
_LAUNCH = 2**20  # multiplications that take about as long as starting a product
_LONG = 8  # elements, along which a copy is quick


class Sliding(NamedTuple):
    """Along one axis, the window at `place` has a tap at `place * stride + tap * dilation - padding`."""

    stride: int
    padding: int
    dilation: int


class _Product(NamedTuple):
    """Each result sums over the channels and taps. Taps outside `x` read zeros."""

    out: View  # group, row, *places, *columns
    x: View  # group, row, channel, *positions
    weight: View  # group, channel, *taps, *columns
    bias: View | None  # as `out`
    sliding: Sequence[Sliding]


def _grouped(view: View, axis: int, groups: int) -> View:
    """Cut an axis into groups, and put theirs first."""
    width = view.shape[axis] // groups
    one = view.part(axis, 0, width)
    return one.restride((groups, *one.shape), (width * view.strides[axis], *one.strides))


def _channels_last(view: View) -> View:
    return view.permute([0, 1, *range(3, view.ndim), 2])


def _bias_like(bias: View | None, out: View, groups: int) -> View | None:
    return bias and _grouped(bias.restride(out.shape, [0, *bias.strides, *[0] * (out.ndim - 2)]), 1, groups)


def _fill(planner: Planner, out: View, bias: View | None = None) -> None:
    """Write the sums that have no products."""
    if bias is None:
        planner.backend.convert(Convert(out, planner.constant(0, out.shape)))
    else:
        planner.backend.reduce(Reduce(out, bias))


def _boxes(length: int, places: int, taps: int, along: Sliding) -> list[tuple[range, range]]:
    """Return ranges of places and taps, whose pairs are all those that fall within the image."""
    if taps > places:
        swapped = Sliding(along.dilation, along.padding, along.stride)
        return [(second, first) for first, second in _boxes(length, taps, places, swapped)]

    def within(tap: int) -> range:
        before = along.padding - tap * along.dilation
        return range(
            max(ceiling(before, along.stride), 0), min(ceiling(before + length, along.stride), places)
        )

    alike = [(found, list(run)) for found, run in itertools.groupby(range(taps), within)]
    return [(found, range(run[0], run[-1] + 1)) for found, run in alike if found]


def _unzipped(view: View, progressions: Sequence[Progression]) -> View:
    """Make two axes of each spatial one: the first before the channels, and the second after them."""
    view = spanning(view, 3, progressions)
    return view.permute([0, 1, *range(3, view.ndim, 2), 2, *range(4, view.ndim, 2)])


def _windows(x: View, sliding: Sequence[Sliding], places: Sequence[range], taps: Sequence[range]) -> View:
    """Give `x` the axes: group, row, *places, channel, *taps."""
    progressions = [
        (own.start * stride + its.start * dilation - padding, [(len(own), stride), (len(its), dilation)])
        for (stride, padding, dilation), own, its in zip(sliding, places, taps, strict=True)
    ]
    return _unzipped(x, progressions)


def _moved(sliding: Sequence[Sliding], offsets: Sequence[int]) -> list[Sliding]:
    return [along._replace(padding=along.padding - n) for along, n in zip(sliding, offsets, strict=True)]


def _fastest(view: View, first: int) -> int:
    axes = range(first, view.ndim)
    return max(axes, key=lambda axis: (min(view.shape[axis], _LONG), -abs(view.strides[axis])))


def _following(view: View, is_interleaved: bool, *sets: Sequence[int]) -> list[int]:
    """Order axes so that each set merges into one, and a copy to or from `view` follows its memory."""
    if is_interleaved:
        return [*itertools.chain(*sets), 0]
    fastest = _fastest(view, 1)
    return [0, *itertools.chain(*sorted(sets, key=lambda each: fastest in each))]


def _buffer(planner: Planner, size: int, dtype: DType) -> Callable[[Shape, Sequence[int]], View]:
    """Return a source of arrays that all share memory, since a captured plan keeps whatever it allocates."""
    memory: list[View] = []

    def laid_out(shape: Shape, order: Sequence[int]) -> View:
        memory[:] = memory or [planner.empty((size,), dtype)]
        return memory[0].restride(shape, dense_strides(shape, dtype.size, order))

    return laid_out


class _Multiplier:
    """Makes matrices of a product's arrays, as back ends are quickest at those."""

    def __init__(self, planner: Planner, products: Sequence[_Product]) -> None:
        self._planner, first = planner, products[0]
        weights, results = max(each.weight.size for each in products), max(each.out.size for each in products)
        rank = len(first.sliding)
        windows = max(
            math.prod(each.out.shape[: 2 + rank] + each.weight.shape[1 : 2 + rank]) for each in products
        )
        self._area = max(AREA, weights)
        self._windows = _buffer(planner, min(self._area, windows), first.x.dtype)
        self._results = _buffer(planner, min(self._area, results), first.out.dtype)
        self._weights = _buffer(planner, weights, first.weight.dtype)

    def _as_matrices(self, weight: View, is_interleaved: bool, *sets: list[int]) -> View:
        lines = [axes_of(weight.permute(each)) for each in sets]
        steps = [weight.strides[0]] if is_interleaved else [step for line in lines for _, step in line]
        if max(map(len, lines)) <= 1 and (weight.dtype.size in steps or not steps):
            return weight
        copy = self._weights(weight.shape, _following(weight, is_interleaved, *sets))
        self._planner.backend.convert(Convert(copy, weight))
        return copy

    def _gather(self, windows: View, x: View, sliding: Sequence[Sliding]) -> None:
        rank, shape = len(sliding), windows.shape
        boxes = list(map(_boxes, x.shape[3:], shape[2 : 2 + rank], shape[3 + rank :], sliding))
        pairs = math.prod([sum(len(places) * len(taps) for places, taps in each) for each in boxes])
        if pairs * math.prod(x.shape[:3]) < windows.size:
            _fill(self._planner, windows)
        for box in itertools.product(*boxes):
            places, taps = zip(*box, strict=True)
            target = cut(cut(windows, places, 2), taps, 3 + rank)
            self._planner.backend.convert(Convert(target, _windows(x, sliding, places, taps)))

    def multiply(
        self, out: View, x: View, weight: View, bias: View | None, sliding: Sequence[Sliding]
    ) -> None:
        kept = 2 + len(sliding)
        terms, columns = weight.shape[1:kept], list(range(kept, out.ndim))
        whole = _windows(x, sliding, [*map(range, out.shape[2:kept])], [*map(range, terms[1:])])
        # Groups stay innermost only where each has one column, and there are enough to fill vectors.
        width = math.prod(out.shape[kept:])
        is_interleaved = width == 1 and out.shape[0] >= 2 * _LONG and _fastest(whole, 0) == 0
        fastest = _fastest(whole, 0 if is_interleaved else 1)
        rows = sorted(range(1, kept), key=lambda axis: axis == fastest)
        summed = sorted(
            range(1, kept), key=lambda axis: (axis + kept - 1 == fastest, -abs(weight.strides[axis]))
        )
        order = _following(whole, is_interleaved, rows, [axis + kept - 1 for axis in summed])
        result_order = _following(out, is_interleaved, rows, columns)
        weight = self._as_matrices(weight, is_interleaved, columns, summed)

        by_term = range(out.ndim, out.ndim + len(terms))
        labels = (*range(kept), *by_term), (0, *by_term, *columns), tuple(range(out.ndim))
        most = self._area // max(math.prod(terms), width)
        for tile in tiles(out.shape[:kept], [axis for axis in order if axis < kept], most):
            target = cut(out, tile)
            windows = self._windows((*target.shape[:kept], *terms), order)
            offsets = [places.start * along.stride for places, along in zip(tile[2:], sliding, strict=True)]
            self._gather(windows, cut(x, tile[:2]), _moved(sliding, offsets))
            sums = self._results(target.shape, result_order)
            factors = windows, cut(weight, tile[:1]), bias and cut(bias, tile)
            Contraction(*factors, sums.dtype.name, *labels, sums.shape, "matmul").plan(self._planner, sums)
            self._planner.backend.convert(Convert(target, sums))


def _run(planner: Planner, products: Sequence[_Product]) -> None:
    multiplier = _Multiplier(planner, products)
    for each in products:
        multiplier.multiply(*each)


def _with_padding(planner: Planner, image: View, sliding: Sequence[Sliding]) -> tuple[View, list[Sliding]]:
    image, margins = padded(planner, image, [along.padding for along in sliding])
    return image, _moved(sliding, margins)


def find_features(
    planner: Planner,
    out: View,
    image: View,
    weight: View,
    bias: View | None,
    sliding: Sequence[Sliding],
    groups: int,
) -> None:
    bias, out = _bias_like(bias, out, groups), _grouped(out, 1, groups)
    if not weight.size:
        return _fill(planner, out, bias)
    image, sliding = _with_padding(planner, image, sliding)
    weight = _grouped(weight, 0, groups).permute([0, *range(2, out.ndim), 1])
    bias = bias and _channels_last(bias)
    return _run(planner, [_Product(_channels_last(out), _grouped(image, 1, groups), weight, bias, sliding)])


def find_weight(
    planner: Planner, out: View, image: View, features: View, sliding: Sequence[Sliding], groups: int
) -> None:
    """It is a convolution too, in which examples and channels change places, as do places and taps."""
    if not features.size:
        return _fill(planner, out)
    image, sliding = _with_padding(planner, image, sliding)
    out = _grouped(out, 0, groups).permute([0, *range(2, out.ndim + 1), 1])
    image = _grouped(image, 1, groups).move_to_front([0, 2])
    swapped = [Sliding(dilation, padding, stride) for stride, padding, dilation in sliding]
    return _run(planner, [_Product(out, image, _channels_last(_grouped(features, 1, groups)), None, swapped)])


class _Stretch(NamedTuple):
    """Along one axis, the positions of an image that the same taps reach. Each *phase* has the next taps."""

    positions: Progression  # by place, and then by phase
    taps: Progression  # by tap, and then by phase
    sliding: Sliding  # over the features
    margin: int  # of zeros that it reads beside them
    terms: int


def _stretches(length: int, places: int, taps: int, along: Sliding, pads: bool) -> list[_Stretch]:
    """Sort an image's positions by the taps that reach them. If it `pads`, taps reach from zeros too."""
    stride, padding, dilation = along
    if places == 1:  # any stride will do, and this one makes a single stretch
        stride = dilation * taps
    # A position is reached again, so many taps later, from so many places earlier.
    later, earlier = (each // math.gcd(stride, dilation) for each in (stride, dilation))
    alike = defaultdict(list)
    for phase in range(min(taps, later)):
        count, before = ceiling(taps - phase, later), padding - phase * dilation
        low, high = ceiling(before, stride), ceiling(before + length, stride)
        edges = [tap * earlier + end for tap in range(count) for end in (0, places)]
        cuts = {low, high, *((edges[0], edges[-1]) if pads else edges)}
        for start, stop in itertools.pairwise(sorted(each for each in cuts if low <= each <= high)):
            reaching = range(max((start - places) // earlier + 1, 0), min(start // earlier + 1, count))
            if pads and 0 <= start < edges[-1]:
                reaching = range(count)
            if reaching:
                alike[start, stop, reaching, count].append(phase)
    return [
        _Stretch(
            (
                start * stride + phases[0] * dilation - padding,
                [(stop - start, stride), (len(phases), dilation)],
            ),
            (reaching[-1] * later + phases[0], [(len(reaching), -later), (len(phases), 1)]),
            Sliding(1, reaching[-1] * earlier - start, earlier),
            max(reaching[-1] * earlier - start, stop - reaching[0] * earlier - places, 0),
            (stop - start) * len(phases) * len(reaching),
        )
        for (start, stop, reaching, _), phases in alike.items()
    ]


def _is_known_to_be_finite(planner: Planner, weight: View) -> bool:
    zero, total = planner.empty((), weight.dtype), planner.empty((1,), FLOAT32)
    _fill(planner, zero)
    labels = tuple(range(1, weight.ndim + 1)), (), (0,)
    Contraction(weight, zero, None, FLOAT32.name, *labels, (1,), "matmul").plan(planner, total)
    for dtype in (BOOL, INT64):  # NaN is true
        planner.backend.convert(Convert(flag := planner.empty((1,), dtype), total))
        total = flag
    return planner.is_known_to_be_zero(total)


def _choose_stretches(
    planner: Planner, image: View, features: View, weight: View, sliding: Sequence[Sliding]
) -> list[list[_Stretch]]:
    """Zeros around the features save many small products, but would make a NaN of an infinite weight."""
    axes = list(zip(image.shape[2:], features.shape[2:], weight.shape[2:], sliding, strict=True))
    bare, whole = ([_stretches(*axis, pads) for axis in axes] for pads in (False, True))
    bare_work, whole_work = (
        math.prod([features.shape[0], *weight.shape[:2], *[sum(one.terms for one in axis) for axis in each]])
        for each in (bare, whole)
    )
    saved = math.prod(map(len, bare)) - math.prod(map(len, whole))
    pays = saved > 0 and whole_work <= 2 * bare_work + saved * _LAUNCH
    return whole if pays and _is_known_to_be_finite(planner, weight) else bare


def find_image(
    planner: Planner,
    out: View,
    features: View,
    weight: View,
    bias: View | None,
    sliding: Sequence[Sliding],
    groups: int,
) -> None:
    """No zeros go between the features. Each part of the image is a product with the taps that reach it."""
    stretches = _choose_stretches(planner, out, features, weight, sliding) if weight.size else [[]]
    bias, out = _bias_like(bias, out, groups), _grouped(out, 1, groups)
    if not all(stretches):
        return _fill(planner, out, bias)
    features, margins = padded(planner, features, [max(each.margin for each in axis) for axis in stretches])
    features, weight = _grouped(features, 1, groups), _grouped(weight, 0, groups)
    products = []
    for box in itertools.product(*stretches):
        positions, taps, own, *_ = zip(*box, strict=True)
        part, its_bias = _unzipped(out, positions), bias and _unzipped(bias, positions)
        products.append(_Product(part, features, _unzipped(weight, taps), its_bias, _moved(own, margins)))
    if sum(each.out.size for each in products) < out.size:
        _fill(planner, out, bias)
    return _run(planner, products)
