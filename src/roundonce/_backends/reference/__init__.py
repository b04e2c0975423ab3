"""The reference back end: one element at a time, slow and plainly right."""

import bisect
import itertools
import math
from collections import defaultdict
from typing import Any

import numpy as np

from roundonce._backends.host import host_array
from roundonce._backends.reference import arithmetic, formulas
from roundonce._core.arguments import Shape
from roundonce._core.dtypes import DATA_TYPES, FLOAT64, INT64, DType
from roundonce._core.plans import (
    NO_ROW,
    Bags,
    Convert,
    Evaluate,
    Expand,
    Gather,
    Keys,
    Locate,
    Matmul,
    Moments,
    Reduce,
    Scan,
    Scatter,
    bad_offsets,
)
from roundonce._core.views import View


def _read(view: View) -> list[int]:
    """Return every element's bits, in C order."""
    elements: list[int] = view.bits().ravel().tolist()
    return elements


def _write(view: View, elements: list[int]) -> None:
    target = view.bits()
    target[...] = np.array(elements, target.dtype).reshape(target.shape)


def _read_as(view: View, dtype: DType, saturate: bool = False) -> list[int]:
    if view.dtype is dtype and not (saturate and dtype.is_float):
        return _read(view)  # a move keeps every bit
    return [arithmetic.convert(bits, view.dtype, dtype, saturate) for bits in _read(view)]


def _numbers(view: View) -> list[arithmetic.Number]:
    return [arithmetic.decode(bits, view.dtype) for bits in _read(view)]


def _integers(view: View) -> list[int]:
    return [int(number) for number in _numbers(view)]


def _integer_array(values: list[int], shape: Shape) -> View:
    view = host_array(shape, INT64)
    view.owner[:] = values
    return view


def _keys(rows: list[int], shape: Shape) -> Keys:
    return Keys(_integer_array(rows, shape), max(rows, default=NO_ROW) + 1)


def types(primitive: str) -> frozenset[DType]:
    return frozenset(DATA_TYPES)


def runs_on(device: str, allocator: str) -> bool:
    return device == "cpu"


def convert(plan: Convert) -> None:
    _write(plan.out, _read_as(plan.source, plan.out.dtype, plan.saturate))


def gather(plan: Gather) -> None:
    table = _read_as(plan.table, plan.out.dtype)
    width = math.prod(plan.out.shape[plan.keys.rows.ndim :])
    rows = _integers(plan.keys.rows)
    _write(plan.out, [0 if row == NO_ROW else table[row * width + i] for row in rows for i in range(width)])


def _terms_of_sums(source: View, factor: View | None, rank: int) -> list[list[arithmetic.Number]]:
    terms = _numbers(source)
    if factor is not None:
        terms = list(map(arithmetic.multiply, terms, _numbers(factor)))
    return _rows(terms, math.prod(source.shape[:rank]))


def expand(plan: Expand) -> View:
    sums = [arithmetic.parts(terms) for terms in _terms_of_sums(plan.source, plan.factor, plan.rank)]
    parts = host_array((max([1, *map(len, sums)]), *plan.source.shape[: plan.rank]), FLOAT64)
    _write(parts, [bits for part in itertools.zip_longest(*sums, fillvalue=0) for bits in part])
    return parts


def reduce(plan: Reduce) -> None:
    groups = _terms_of_sums(plan.source, plan.factor, plan.out.ndim)
    divisors = [plan.divisor] * len(groups) if plan.divisors is None else _integers(plan.divisors)
    _write(plan.out, [arithmetic.total(*each, plan.out.dtype) for each in zip(groups, divisors, strict=True)])


def scatter(plan: Scatter) -> None:
    dtype = plan.out.dtype
    width = math.prod(plan.source.shape[plan.keys.rows.ndim if plan.source_rows is None else 1 :])
    senders = defaultdict(list)  # for each element of the result, the elements of the source sent to it
    for key, row in enumerate(_integers(plan.keys.rows)):
        for i in range(width if row != NO_ROW else 0):
            senders[row * width + i].append(key * width + i)

    result = [0] * plan.out.size if plan.base is None else _read_as(plan.base, dtype)
    if plan.combine == "last":
        source = _read_as(plan.source, dtype)
        for element, sent in senders.items():
            result[element] = source[sent[-1]]
    else:
        old = [] if plan.base is None else _read(plan.base)
        terms = _numbers(plan.source)
        if plan.source_rows is not None:
            rows = _integers(plan.source_rows.rows)
            terms = [0 if row == NO_ROW else terms[row * width + i] for row in rows for i in range(width)]
        if plan.weights is not None:
            weights = _numbers(plan.weights)
            terms = [arithmetic.multiply(term, weights[i // width]) for i, term in enumerate(terms)]
        for element, sent in senders.items():
            divisor = len(sent) if plan.combine == "mean" else 1
            start = 0 if plan.base is None else arithmetic.decode(old[element], plan.base.dtype)
            result[element] = arithmetic.total([start, *(terms[i] for i in sent)], divisor, dtype)
    _write(plan.out, result)


def matmul(plan: Matmul) -> None:
    *_, rows, columns = plan.out.shape
    depth = math.prod(plan.a.shape[plan.out.ndim - 1 :])
    a, b = _numbers(plan.a), _numbers(plan.b)
    added = [0] * plan.out.size if plan.add is None else _numbers(plan.add)
    results = []
    for element, addend in enumerate(added):
        i, j = element // columns, element // (rows * columns) * columns + element % columns
        products = map(arithmetic.multiply, a[i * depth : (i + 1) * depth], b[j * depth : (j + 1) * depth])
        results.append(arithmetic.total([addend, *products], 1, plan.out.dtype))
    _write(plan.out, results)


def _rows(elements: list[Any], count: int) -> list[list[Any]]:
    width = len(elements) // max(count, 1)
    return [elements[i * width : (i + 1) * width] for i in range(count)]


def evaluate(plan: Evaluate) -> None:
    formula, shape = plan.formula, max([view.shape for view in plan.inputs + plan.outs], key=len)
    count, width = (math.prod(shape[:-1]), shape[-1]) if formula.has_rows else (1, math.prod(shape))
    types = [formula.steps[place].dtype for place in formula.inputs + formula.outputs]
    inputs = [
        _rows(_read_as(view, dtype) * (1 if view.ndim else count), count)
        for view, dtype in zip(plan.inputs, types, strict=False)
    ]
    rows = [formulas.run(formula, row, plan.numbers, width) for row in zip(*inputs, strict=True)]
    for place, (out, dtype) in enumerate(zip(plan.outs, types[len(inputs) :], strict=True)):
        _write(out, [arithmetic.convert(bits, dtype, out.dtype) for row in rows for bits in row[place]])


def moments(plan: Moments) -> None:
    groups = zip(*[_rows(_numbers(source), plan.out.size) for source in plan.sources], strict=True)
    terms = [list(itertools.chain(*group)) for group in groups]
    _write(plan.out, [arithmetic.moment(each, plan.statistic, plan.ddof, plan.out.dtype) for each in terms])


def scan(plan: Scan) -> None:
    dtype, lines = plan.out.dtype, _rows(_numbers(plan.source), math.prod(plan.out.shape[:-1]))
    combine = (lambda a, b: a or b) if dtype.kind == "bool" else arithmetic.add
    _write(
        plan.out, [arithmetic.encode(n, dtype) for line in lines for n in itertools.accumulate(line, combine)]
    )


def bags(plan: Bags) -> Keys:
    rows, shape = _integers(plan.keys.rows), plan.keys.rows.shape
    starts = [*range(0, len(rows), shape[-1] or 1)] if plan.offsets is None else _integers(plan.offsets)
    if plan.check and starts and (starts[0] or starts != sorted(starts) or starts[-1] > len(rows)):
        raise bad_offsets(starts, len(rows))
    starts = [*itertools.accumulate(starts[1:], max)]
    return _keys([NO_ROW if row == NO_ROW else bisect.bisect(starts, i) for i, row in enumerate(rows)], shape)


def locate(plan: Locate) -> Keys:
    rows = [0] * math.prod(plan.shape)
    for index in plan.indices:
        for key, value in enumerate(_integers(index.values)):
            is_valid = (-index.extent if index.wraps else 0) <= value < index.extent
            if plan.check and not is_valid:
                raise index.out_of_range(value)
            is_valid = is_valid and rows[key] != NO_ROW
            rows[key] = rows[key] * index.extent + value % index.extent if is_valid else NO_ROW
    rows = [NO_ROW if row == plan.skip else row for row in rows]
    if plan.last_only:
        last = {row: key for key, row in enumerate(rows)}
        rows = [row if last[row] == key else NO_ROW for key, row in enumerate(rows)]
    return _keys(rows, plan.shape)


def nonzero(mask: View) -> View:
    positions = [position for position, bits in enumerate(_read(mask)) if bits]
    return _integer_array(positions, (len(positions),))


def unique(keys: Keys) -> tuple[View, Keys]:
    rows = _integers(keys.rows)
    distinct = sorted(set(rows) - {NO_ROW})
    ranks = {row: rank for rank, row in enumerate(distinct)}
    renumbered = _keys([ranks.get(row, NO_ROW) for row in rows], keys.rows.shape)
    return _integer_array(distinct, (len(distinct),)), renumbered
