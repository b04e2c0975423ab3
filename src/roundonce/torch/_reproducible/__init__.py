"""`reproducible`: each call is ours, or is known to give the same bits everywhere, or is refused."""

import contextlib
from collections.abc import Iterator

import torch

from roundonce._arrays import torch_private
from roundonce._core.shared import Shared
from roundonce.torch._dispatcher import REPRODUCIBLE, standing_in, standing_in_everywhere
from roundonce.torch._reproducible import catalogue, refusing
from roundonce.torch._reproducible.choices import one_choice_everywhere


@contextlib.contextmanager
def _in_force() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        stack.enter_context(standing_in_everywhere(REPRODUCIBLE, catalogue.for_kernel))
        stack.enter_context(standing_in(REPRODUCIBLE, catalogue.for_composites() | catalogue.for_factories()))
        stack.enter_context(standing_in(REPRODUCIBLE, catalogue.before_autograd(), at_autograd=True))
        stack.enter_context(one_choice_everywhere())
        # Compiled code and the fused transformer layers call no operator that we could see.
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
        torch.backends.mha.set_fastpath_enabled(False)
        yield


_stand_ins = Shared(_in_force)


@contextlib.contextmanager
def reproducible(*, strict: bool = True) -> Iterator[None]:
    """Make an eager program's bits depend on its inputs and its seed alone, on every thread.

    An operator that is not covered raises `UnsupportedError`. With `strict=False` it warns once, and runs.

    >>> import torch, roundonce.torch
    >>> with roundonce.torch.reproducible():
    ...     _ = torch.manual_seed(0)
    ...     layer, batch = torch.nn.Linear(300, 1), torch.randn(50, 300)
    ...     layer(batch)[0].item(), layer(batch[0]).item()
    (-0.46676450967788696, -0.46676450967788696)
    """
    if not isinstance(strict, bool):
        raise TypeError(f"strict must be True or False, not {type(strict).__name__}")
    torch_private.require(*torch_private.FOR_PATCH)
    block = refusing.Block(strict)
    # TorchScript would rewrite a function after its first call, into kernels that we refuse or do not see.
    unoptimised = torch.jit.optimized_execution(False)  # type: ignore[attr-defined]
    with refusing.blocks.held_by(block), _stand_ins.held_by(block), unoptimised:
        yield
