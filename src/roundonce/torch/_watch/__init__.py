"""`watch`: measuring every kernel that does arithmetic on floats."""

import contextlib
from collections.abc import Iterator
from functools import partial
from typing import Any

from torch import Tensor

from roundonce._arrays import torch_private
from roundonce._core.shared import Shared
from roundonce._modes.patch import Coverage
from roundonce._modes.watch import skip
from roundonce.torch import _operators, _origins
from roundonce.torch._dispatcher import WATCH, Override, Proceed, overriding, overriding_everywhere
from roundonce.torch._table import SPELLINGS, SUMS, norm_gradient, rounds_nothing
from roundonce.torch._watch import accumulation, measuring
from roundonce.torch.report import Report

# We measure the calls that these make, since those are what `patch` takes.
_MADE_OF_OTHERS = (*SPELLINGS, "aten::_sparse_addmm", "aten::_sparse_sum.dim")


def _kernel(name: str, proceed: Proceed, /, *args: Any, **keywords: Any) -> Any:
    run = partial(proceed, *args, **keywords)
    if any(isinstance(each, Tensor) and each.is_meta for each in torch_private.tree_leaves((args, keywords))):
        return run()
    return measuring.measured(_watches.holders, name, run, args, keywords)


def _choose(name: str) -> Override | None:
    is_passed_over = (
        name in _MADE_OF_OTHERS or rounds_nothing(name) or name.startswith(("roundonce::", "profiler::"))
    )
    return None if is_passed_over else partial(_kernel, name)


def _note_compiled() -> None:
    reason = "The kernels that torch.compile generates cannot be seen"
    skip(_watches.holders, "compiled code", reason, _origins.current())


@contextlib.contextmanager
def _watching() -> Iterator[None]:
    composites = [name for name in SUMS if _operators.operator(name) and _operators.is_composite(name)]
    with (
        _origins.recording(),
        overriding_everywhere(WATCH, _choose),
        overriding(WATCH, {name: partial(_kernel, name) for name in composites}),
        overriding(WATCH, norm_gradient.AT_AUTOGRAD, at_autograd=True),
        torch_private.on_compiled_calls(_note_compiled),
    ):
        try:
            yield
        finally:
            accumulation.totals.clear()


_watches = Shared(_watching)


@contextlib.contextmanager
def watch(*, float32: bool = False, matmul: bool = False) -> Iterator[Report]:
    """Measure the error of every call, and change no result. The flags name the `patch` that is assumed.

    >>> import torch, roundonce.torch
    >>> table = torch.nn.Embedding(2, 1, dtype=torch.bfloat16)
    >>> with roundonce.torch.watch() as report:
    ...     table(torch.zeros(5000, dtype=torch.int64)).sum().backward()
    >>> worst = report.rows[0]
    >>> worst.operator, worst.module, worst.error, worst.one_rounding
    ('embedding backward', 'Embedding', 0.9488, 0.0016)
    """
    report = Report(Coverage.of(float32=float32, matmul=matmul))
    torch_private.require(*torch_private.FOR_WATCH)
    with _watches.held_by(report):
        yield report
