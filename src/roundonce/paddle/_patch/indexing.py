"""Reading and writing by index. Whatever is read twice has an exact sum for its gradient."""

import math
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

import roundonce as ro
from roundonce._arrays.paddle import is_traced
from roundonce._core.arguments import as_axis
from roundonce._ops.base.batching import at_rank
from roundonce.paddle._arguments import as_ints, check_writable, holds_floats
from roundonce.paddle._calls import Call, index_entries, is_basic
from roundonce.paddle._patch.overrides import half_type, reshaped, with_arguments, with_call, write
from roundonce.paddle.lookups import embedding
from roundonce.paddle.moves import index_put, index_put_, tile

_BY_POSITION = """
gather_nd take_along_axis index_sample masked_select repeat_interleave repeat_interleave_with_tensor_index
flip roll
"""


def _places(count: int) -> Any:
    return paddle.arange(count, dtype="int64")


def _positions(x: Tensor) -> Any:
    return reshaped(_places(x.size), x.shape)


def _rows(x: Tensor, ids: Tensor) -> Any:
    count, *rest = x.shape
    return reshaped(ro.embedding(ids, reshaped(x, [count, math.prod(rest)])), [*ids.shape, *rest])


def _by_position(call: Call, /, x: Tensor, *others: Any, **keywords: Any) -> Any:
    """Have Paddle move each element's position instead, so that the meaning and the checks are its own."""
    half_type(x)
    positions = call.function(_positions(x), *others, **keywords)
    return _rows(reshaped(x, [x.size]), positions)


def _select(call: Call, x: Tensor, index: Tensor, axis: Any) -> Any:
    axis = as_axis(axis.item() if isinstance(axis, Tensor) else axis, x.ndim)
    ids = call.function(_places(x.shape[axis]), index, 0)
    if not axis:
        return _rows(x, ids)
    rows = _rows(x.moveaxis(axis, 0), ids)
    return rows.moveaxis(0, axis).contiguous() if ids.ndim else rows


def _getitem(call: Call, x: Tensor, index: Any) -> Any:
    if is_basic(index):
        raise TypeError("the result is a view")
    if x.ndim and isinstance(index, Tensor) and index.is_integer():
        return _rows(x, _places(len(x))[index])
    return _by_position(call, x, index)


def _means_the_same(entries: tuple[Any, ...]) -> bool:
    """Paddle applies integers first. To us, as to NumPy, one apart from an array moves that axis."""
    if any(each is None or isinstance(each, bool) for each in entries):
        return False
    picks = [place for place, each in enumerate(entries) if not (isinstance(each, slice) or each is ...)]
    is_mixed = len({is_basic(entries[place]) for place in picks}) > 1
    return not is_mixed or picks[-1] - picks[0] < len(picks)


def _setitem(x: Tensor, index: Any, value: Any) -> None:
    half_type(x)
    entries, is_tensor = index_entries(index), isinstance(value, Tensor)
    if is_basic(entries) and not (is_tensor and is_traced(value)):
        raise TypeError("Paddle's own kernel rounds nothing twice")
    if isinstance(value, np.ndarray):
        value = paddle.to_tensor(value)
    while is_tensor and value.ndim and value.shape[0] == 1:  # Paddle lets it have more axes than it needs
        value = value.squeeze(0)
    if _means_the_same(entries):
        index_put_(x, entries, value)
    else:
        check_writable(x)
        positions = _positions(x)[index]
        write(reshaped(ro.index_put(reshaped(x, [x.size]), (positions,), value), x.shape), x)


def _embedding(
    x: Tensor, weight: Tensor, padding: int, sparse: bool = False, by_frequency: bool = False
) -> Any:
    return embedding(
        x, weight, None if padding < 0 else padding, sparse=sparse, scale_grad_by_freq=by_frequency
    )


def _index_add(x: Tensor, index: Tensor, value: Tensor, axis: int) -> Any:
    half_type(x, value)
    return ro.index_add(x, _places(x.shape[as_axis(axis, x.ndim)])[index], value, axis=axis)


def _expand(x: Tensor, shape: Any) -> Any:
    if not holds_floats(x) or len(shape := as_ints(shape)) < x.ndim:
        raise TypeError("it is Paddle's to take, or to refuse")
    pairs = list(zip(at_rank(tuple(x.shape), len(shape)), shape, strict=True))
    if any(wanted not in (-1, extent) and (extent != 1 or wanted < 0) for extent, wanted in pairs):
        raise ValueError(f"x has shape {tuple(x.shape)}, which does not expand to {shape}")
    return ro.tile(x, [wanted if extent == 1 and wanted >= 0 else 1 for extent, wanted in pairs])


OVERRIDES = {
    **dict.fromkeys(_BY_POSITION.split(), with_call(_by_position)),
    **dict.fromkeys(["gather", "index_select"], with_call(_select)),
    "getitem": with_call(_getitem),
    **with_arguments(
        {
            "setitem_": _setitem,
            "embedding": _embedding,
            "embedding_with_scaled_gradient": lambda x, weight, padding: _embedding(
                x, weight, padding, False, True
            ),
            "index_put": index_put,
            "index_put_": index_put_,
            "index_add": _index_add,
            "tile": tile,
            "expand": _expand,
            "expand_as": lambda x, y: _expand(x, list(y.shape)),
        }
    ),
}
