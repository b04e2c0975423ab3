"""What becomes of a call that is not covered."""

import contextlib
import re
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from roundonce._arrays.torch_private import current_node, has, tree_leaves, tree_map_only
from roundonce._modes import reproducible
from roundonce.torch import _operators
from roundonce.torch._dispatcher import Proceed

_in_flight: set[FrameType] = set()
_MAKING_ONE_CALL = ("torch.nn.functional", "torch.nn.modules.", "torch.autograd.graph")
_WRITING_UNDECLARED = ("aten::batch_norm", "aten::instance_norm", "aten::native_batch_norm")  # statistics
_BETWEEN = ("roundonce.", "torch._dynamo.eval_frame", "torch._ops")  # a caller and an override
# What to do instead of an operator that we do not cover. The first pattern that its name has decides.
_REMEDIES = {
    "^quantized|^aten::(?!fake|_fake).*(quant|int[48]pack|fbgemm|_scaled_(grouped_)?mm)": (
        "keep the numbers in plain tensors, and multiply them as bfloat16 or float32"
    ),
    "^(?!aten::)": "it is a custom operator with its own kernel: use its form in PyTorch's operators instead",
    "fake_quant|_obs_fq_": "write it with round and clamp",
    "sparse|spmm|spsolve|nested|jagged|to_mkldnn": "use dense tensors, padded if need be",
    "sobol": "save the points once, and load them as data",
    "batch_norm_(stats|elemt|gather)": "use BatchNorm rather than SyncBatchNorm",
    "cudnn|miopen|mkldnn|_mps|_thnn|slow_conv|attention": "call it through torch.nn, not as a kernel",
}


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


@contextlib.contextmanager
def letting_calls_finish() -> Iterator[None]:
    """Refuse no part of a layer's call, or of a backward pass, that another thread is in the middle of."""
    for thread, innermost in sys._current_frames().items():
        if thread != threading.get_ident():
            frames = (frame for frame, _ in traceback.walk_stack(innermost))
            _in_flight.update(each for each in frames if _module(each).startswith(_MAKING_ONE_CALL))
    try:
        yield
    finally:
        _in_flight.clear()


def _is_in_flight() -> bool:
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    return next((each for each in frames if not _module(each).startswith(_BETWEEN)), None) in _in_flight


def tensors_in(args: tuple[Any, ...], keywords: dict[str, Any]) -> list[Tensor]:
    return [each for each in tree_leaves((args, keywords)) if isinstance(each, Tensor)]


def types_of(tensors: list[Tensor]) -> list[str]:
    return [str(each.dtype).removeprefix("torch.") for each in tensors]


def refuse(name: str, tensors: list[Tensor], reason: str = "") -> None:
    """Raise, or warn if the block allows it."""
    if not (_in_flight and _is_in_flight()):
        node = has(current_node) and current_node()
        reproducible.refuse(name, types_of(tensors), node.name() if node else "", reason)


def declined(name: str, reason: str, proceed: Proceed, args: Any, keywords: dict[str, Any]) -> Any:
    """Let PyTorch say first what is wrong with a bad call. It does so on copies, since we may yet refuse."""
    tensors = tensors_in(args, keywords)
    if any(each.is_meta for each in tensors):
        return proceed(*args, **keywords)
    if not (_operators.written(name) or name in _WRITING_UNDECLARED):
        result = proceed(*args, **keywords)
        refuse(name, tensors, reason)
        return result
    with torch.random.fork_rng([]):
        spare_args, spare_keywords = tree_map_only(Tensor, torch.clone, (args, keywords))
        proceed(*spare_args, **spare_keywords)
    refuse(name, tensors, reason)
    return proceed(*args, **keywords)


def refusing(name: str, reason: str = "") -> Callable[..., Any]:
    """Return the override of an operator that we do not cover."""

    def override(proceed: Proceed, /, *args: Any, **keywords: Any) -> Any:
        tensors = tensors_in(args, keywords)
        if not any(each.is_meta for each in tensors):  # which have no bits
            remedies = (remedy for pattern, remedy in _REMEDIES.items() if re.search(pattern, name))
            refuse(name, tensors, reason or next(remedies, ""))
        return proceed(*args, **keywords)

    return override
