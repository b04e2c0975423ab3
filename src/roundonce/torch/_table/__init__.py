"""The one table of PyTorch's operators, in a file for each family. `entries` says what it holds."""

import functools
from typing import Any

from torch import Tensor

from roundonce.torch._dispatcher import has_memory
from roundonce.torch._table import (
    arithmetic,
    cells,
    channel_norms,
    complexes,
    convolutions,
    copies,
    counts,
    ctc,
    elementary,
    fourier,
    images,
    layer_kernels,
    layers,
    linalg,
    lists,
    lookups,
    losses,
    norm_gradient,
    optimisers,
    ordering,
    pairs,
    pooling,
    prefixes,
    products,
    profiled,
    ranges,
    ranks,
    reductions,
    sampling,
    scatters,
    sparse,
    special,
    stepwise,
    stock,
    ties,
    widened,
)
from roundonce.torch._table.entries import Entry, Stock, Summing

_FAMILIES = (
    arithmetic,
    cells,
    channel_norms,
    complexes,
    convolutions,
    copies,
    counts,
    ctc,
    elementary,
    fourier,
    images,
    layer_kernels,
    layers,
    linalg,
    lookups,
    losses,
    norm_gradient,
    optimisers,
    ordering,
    pairs,
    pooling,
    prefixes,
    products,
    profiled,
    ranges,
    ranks,
    reductions,
    sampling,
    scatters,
    sparse,
    special,
    stepwise,
    stock,
    ties,
    widened,
)
_UNKNOWN = Entry()


def _joined(first: Entry, second: Entry) -> Entry:
    fields: list[Any] = [one or other for one, other in zip(first, second, strict=True)]
    return Entry(*fields)._replace(stock=first.stock | second.stock)


TABLE: dict[str, Entry] = {}
for _name, _entry in (row for family in _FAMILIES for row in family.TABLE):
    TABLE[_name] = _joined(TABLE.get(_name, _UNKNOWN), _entry)


def spellings(name: str) -> tuple[str, str, str]:
    """Return the names that an operator goes by in the table: its overload's, its own and its family's."""
    packet, _, overload = name.removeprefix("aten::").partition(".")
    return (
        f"{packet}.{overload or 'default'}",
        packet,
        packet if packet.endswith("__") else packet.rstrip("_"),
    )


@functools.cache
def entry_of(name: str) -> Entry:
    if not name.startswith("aten::"):
        return _UNKNOWN
    found = functools.reduce(_joined, [TABLE.get(each, _UNKNOWN) for each in spellings(name)])
    if (packet := spellings(name)[1]).startswith(lists.PREFIX):
        plain = entry_of(f"aten::{packet.removeprefix(lists.PREFIX)}")
        loop = None if name.endswith("out") else lists.looping(packet)
        return _joined(found, Entry(loop, operator=plain.operator))
    return found


def rounds_nothing(name: str) -> bool:
    is_copied_view = name.startswith("aten::") and spellings(name)[2].endswith("_copy")
    return is_copied_view or Stock.ROUNDS_NOTHING in entry_of(name).stock


def summing_of(name: str, args: tuple[Any, ...]) -> Summing | None:
    entry = entry_of(name)
    if not (entry.summing or entry.sparse):
        return None
    tensors = [each for each in args if isinstance(each, Tensor)]
    if all(map(has_memory, tensors)):
        return entry.summing if isinstance(args[0], Tensor) else None
    return None if any(each.is_meta or each.is_nested for each in tensors) else entry.sparse


def _names(keys: list[str]) -> list[str]:
    return [f"aten::{key.removesuffix('.default')}" for key in keys]


SUMS = _names([key for key, entry in TABLE.items() if entry.summing and entry.summing.is_sum])
PRODUCTS = _names([key for key, entry in TABLE.items() if entry.summing and entry.summing.is_product])
SPARSE = _names([key for key, entry in TABLE.items() if entry.sparse])
# Kernels that do nothing but hand their call on to one of the sums.
SPELLINGS = _names(
    [
        "sum",
        "sum.out",
        "mean",
        "mean.dtype_out",
        "index_put",
        "index_put_",
        "index_put.out",
        "_unsafe_index_put",
    ]
)
