"""cast, which is also its own gradient."""

from typing import Any

from roundonce.dtypes import as_dtype
from roundonce.ops.call import Array, Call
from roundonce.ops.repeats import repeatable
from roundonce.plans import Convert
from roundonce.views import View


def _memory_order(view: View) -> list[int] | None:
    """Return the axes from slowest to fastest, unless broadcasting leaves that open."""
    if 0 in view.strides:
        return None
    return sorted(range(view.ndim), key=lambda axis: -abs(view.strides[axis]))


@repeatable
def cast(x: Array, dtype: Any, *, out: Array | None = None) -> Array:
    """Convert `x` to `dtype`, rounding once. A fresh result keeps the order of `x`'s axes in memory.

    >>> ro.cast(np.array([1 + 2**-8 + 2**-30]), "bfloat16").tolist()
    [1.0078125]
    """
    call = Call("cast", "x", x, out)
    target = as_dtype(dtype)
    result = call.result(call.data.shape, call.result_type(target.name, target), _memory_order(call.data))
    if not call.data.is_same(result):
        call.backend.convert(Convert(result, call.apart_from_out(call.data)))
    return call.finish(result)
