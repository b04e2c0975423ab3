"""Choices that PyTorch makes by device or by release. In the block there is one everywhere."""

import contextlib
import sys
import traceback
from collections.abc import Callable, Iterator

import torch

from roundonce._arrays.torch_private import DEFAULT_FORM, FOREACH_DEVICES
from roundonce.torch._pausing import replaced
from roundonce.torch._reproducible.autocasting import one_autocast
from roundonce.torch._reproducible.literals import literals_through_float32
from roundonce.torch._reproducible.truncating import truncating_our_way

# On an accelerator the default is `foreach`, which for some optimisers and for averages has other formulas.
_PLAIN_FORMS: dict[str, Callable[..., object]] = {
    DEFAULT_FORM: lambda *args, **keywords: (False, False),
    FOREACH_DEVICES: list,
}


@contextlib.contextmanager
def _plain_forms() -> Iterator[None]:
    """Each module has imported these under its own name."""
    modules = [module for name, module in sys.modules.copy().items() if name.startswith("torch.optim.")]
    with contextlib.ExitStack() as stack:
        for module in modules:
            for name in _PLAIN_FORMS.keys() & vars(module).keys():
                stack.enter_context(replaced(module, name, _PLAIN_FORMS[name]))
        yield


def _one_way_to_resize() -> contextlib.AbstractContextManager[None]:
    """Without AVX2, torchvision resizes bytes through floats. Others who ask may load code by the answer."""
    stock = torch.backends.cpu.get_cpu_capability

    def capability() -> str:
        modules = (str(frame.f_globals.get("__name__")) for frame, _ in traceback.walk_stack(sys._getframe()))
        caller = next((each for each in modules if not each.startswith("roundonce.")), "")
        return "AVX2" if caller.startswith("torchvision.transforms.") else stock()

    return replaced(torch.backends.cpu, "get_cpu_capability", capability)


@contextlib.contextmanager
def one_choice_everywhere() -> Iterator[None]:
    with (
        truncating_our_way(),
        _plain_forms(),
        one_autocast(),
        literals_through_float32(),
        _one_way_to_resize(),
    ):
        yield
