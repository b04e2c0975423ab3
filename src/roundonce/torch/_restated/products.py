"""Matrix products."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from roundonce._core.dtypes import as_dtype
from roundonce._ops.products import Matmul
from roundonce._ops.running import run
from roundonce._ops.scaled import fit_float32, scaled, single
from roundonce.torch._restated.call import FLOATS, NARROW, Restated, Restater, each_of


def has_exact_factors(dtype: torch.dtype, alpha: complex, beta: complex) -> bool:
    return (alpha == 1 and beta in (0, 1)) or (dtype in NARROW and fit_float32(alpha, beta))


def _product(
    operator: str,
    ranks: tuple[int, int],
    add: Tensor | None,
    a: Tensor,
    b: Tensor,
    *,
    beta: Any = 1,
    alpha: Any = 1,
    **_: Tensor,
) -> Restated | None:
    if a.dtype not in FLOATS or b.dtype != a.dtype or (a.ndim, b.ndim) != ranks:
        return None
    if a.ndim == 3 and len(a) != len(b):
        return None
    if not has_exact_factors(a.dtype, alpha, beta) or (add is not None and add.dtype != a.dtype):
        return None

    def compute(wanted: torch.dtype) -> Any:
        left, right = (a.transpose(0, 1).flatten(1), b.flatten(0, 1)) if operator == "addbmm" else (a, b)
        if wanted == torch.float64 and a.dtype in NARROW:  # to measure from; the exact one is far slower
            if add is None:
                return left.double() @ right.double()
            kernel: Any = getattr(torch, operator)
            return kernel(add.double(), a.double(), b.double(), alpha=single(alpha), beta=single(beta))
        return run(scaled(Matmul(left, right, add, as_dtype(wanted, "dtype").name), alpha, beta))

    return Restated(operator, a, a.dtype, compute, "float64")


def _plain(operator: str, ranks: tuple[int, int]) -> dict[str, Restater]:
    return each_of(f"{operator} {operator}.out", partial(_product, operator, ranks, None))


def _adding(operator: str, ranks: tuple[int, int]) -> dict[str, Restater]:
    return each_of(f"{operator} {operator}_ {operator}.out", partial(_product, operator, ranks))


KERNELS = {
    **_plain("mm", (2, 2)),
    **_plain("bmm", (3, 3)),
    **_plain("mv", (2, 1)),
    **_plain("dot", (1, 1)),
    **_plain("vdot", (1, 1)),
    **_adding("addmm", (2, 2)),
    **_adding("baddbmm", (3, 3)),
    **_adding("addmv", (2, 1)),
}
SUMMED_OVER_BATCH = _adding("addbmm", (3, 3))  # PyTorch rounds after each matrix
