"""Working arrays in main memory, for the back ends that run there."""

import numpy as np

from roundonce._core.arguments import Shape
from roundonce._core.dtypes import DType
from roundonce._core.views import View, dense_strides, numpy_address


def host_array(shape: Shape, dtype: DType, *, is_zeroed: bool = False) -> View:
    """Allocate an array, whose owner is flat."""
    view = View(0, shape, dense_strides(shape, dtype.size), dtype, None)
    array = (np.zeros if is_zeroed else np.empty)(view.size, dtype.name)
    return View(numpy_address(array), shape, view.strides, dtype, array)
