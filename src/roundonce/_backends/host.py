"""Working arrays in main memory, for the back ends that run there."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from roundonce._core.arguments import Shape
from roundonce._core.dtypes import DType
from roundonce._core.views import View, dense_strides, numpy_address


def host_array(shape: Shape, dtype: DType, allocate: Callable[[int, str], NDArray[Any]] = np.empty) -> View:
    """Allocate an array, whose owner is flat."""
    view = View(0, shape, dense_strides(shape, dtype.size), dtype, None)
    array = allocate(view.size, dtype.name)
    return View(numpy_address(array), shape, view.strides, dtype, array)
