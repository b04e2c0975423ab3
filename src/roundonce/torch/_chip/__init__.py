"""The chip report's layer, which has each of PyTorch's calls judged, and changes no result."""

import contextlib
from collections.abc import Iterator
from functools import partial

from roundonce._arrays import torch_private
from roundonce._core import lazy
from roundonce._dispatch import call_counts
from roundonce.torch import _operators, _origins
from roundonce.torch._chip import judging, names
from roundonce.torch._dispatcher import CHIP, StandIn, standing_in, standing_in_everywhere
from roundonce.torch._restated import SUMS

_COMPILED = "The kernels that torch.compile generates cannot be seen, so their calls are not counted."


def _choose(name: str) -> StandIn | None:
    if name.startswith("roundonce::"):
        return judging.our_kernel
    return None if name.startswith("profiler::") else partial(judging.kernel, name)


def _note_compiled() -> None:
    if call_counts.current:
        call_counts.current.note_unseen(_COMPILED)


@contextlib.contextmanager
def judging_calls() -> Iterator[None]:
    torch_private.require(*torch_private.FOR_WATCH)
    lazy.module("roundonce._autograd.torch")  # defines our kernels, so that none runs before it is met
    named = set(filter(names.is_ours, torch_private.operator_names()))
    # The other layers answer some composite operators with ours, which must not be counted as the user's.
    composites = {
        name for name in {*named, *SUMS} if _operators.operator(name) and _operators.is_composite(name)
    }
    with (
        _origins.keeping_stacks(),
        standing_in_everywhere(CHIP, _choose),
        standing_in(
            CHIP, {name: partial(judging.whole, name) for name in named - composites}, at_autograd=True
        ),
        standing_in(CHIP, {name: partial(judging.whole, name) for name in composites}),
        torch_private.on_compiled_calls(_note_compiled),
    ):
        yield
