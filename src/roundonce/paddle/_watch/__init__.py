"""Watching one 16-bit call: its error, or that Paddle has no kernel for it, or why it cannot be measured."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import paddle
from paddle import Tensor

import roundonce as ro
from roundonce._arrays.paddle import is_traced
from roundonce._autograd.paddle_graph import on_gradient
from roundonce._core.report import Row, Unchecked
from roundonce._core.shape_dtype import type_name
from roundonce.errors import UnsupportedError
from roundonce.paddle import _patch
from roundonce.paddle._calls import HALVES, Call, is_basic, lacks_gradient
from roundonce.paddle._patch import optimisers
from roundonce.paddle._watch.measuring import Measurement
from roundonce.paddle._watch.report import Report, origin

__all__ = ["Report", "watched"]

# Neither these nor their gradients round.
_MOVES = """
assign assign_out assign_value copy copy_to share_data reshape view_shape view_dtype view_slice flatten
squeeze unsqueeze transpose slice strided_slice split split_with_num unbind unstack stack concat tril triu
flip roll full full_like empty_like zeros_like ones_like fill numel shape shape64
"""
_RANDOM = """
dropout rrelu gumbel_softmax bernoulli poisson multinomial exponential uniform_inplace gaussian_inplace random
"""
_ACCUMULATION = Unchecked(
    "sum over uses", "Paddle adds up a tensor's gradients where they cannot be seen", "", "", "", 0
)


class _Watch:
    def __init__(self, call: Call, reports: Sequence[Report]) -> None:
        self._reports, self.where = reports, origin()
        self._kernel, self._is_mended = call.kernel, _patch.has_override(call)
        self.like = next((each for each in call.tensors() if each.dtype in HALVES), call.tensors()[0])
        self._type = type_name(self.like)

    def miss(self, is_taken: bool, suffix: str = "") -> None:
        outcome = "patch() ran it" if is_taken else "patch() does not take it"
        for report in self._reports:
            report._miss(Unchecked(self._kernel + suffix, f"{self._type}; {outcome}", *self.where, "", 0))

    def skip(self, reason: str, suffix: str = "") -> None:
        for report in self._reports:
            report._skip(Unchecked(self._kernel + suffix, reason, *self.where, "", 0))

    def add(self, measure: Callable[[], list[Row]], suffix: str = "") -> None:
        try:
            rows = measure()
        except UnsupportedError:
            raise
        except Exception:  # a kernel may refuse float64 with any error
            return self.skip("It cannot be repeated in float64", suffix)
        for report in self._reports:
            for row in rows:
                report._add(row, self._is_mended)

    def add_gradient(self, measurement: Measurement, position: int, grad: Tensor) -> None:
        self.add(functools.partial(measurement.backward, position, grad), "_grad")
        for report in self._reports:
            report._skip(_ACCUMULATION)


def _tracked(results: list[Tensor]) -> list[tuple[int, Tensor]]:
    return [(place, each) for place, each in enumerate(results) if is_traced(each) and not each.is_leaf]


def _with_our_gradient(call: Call, watch: _Watch) -> Any:
    """Paddle's backward pass would fail. Its results are kept, unless it writes them in place."""
    returned = _patch.taken(call)
    if not (is_taken := returned is not NotImplemented):
        returned = call.run()
    elif call.name == call.kernel:
        with paddle.no_grad():
            for ours, theirs in zip(call.outputs(returned), call.outputs(call.run()), strict=True):
                if ours.dtype in HALVES:
                    ro.cast(theirs, ours.dtype, out=ours)
    for _, result in _tracked(call.outputs(returned))[:1]:
        on_gradient(result, lambda grad: watch.miss(is_taken, "_grad"))
    return returned


def _is_move(call: Call) -> bool:
    return call.kernel in _MOVES.split() or (call.name == "getitem" and is_basic(call.args[1]))


def _obstacle(call: Call) -> str:
    """Say why a call cannot be measured, if it cannot."""
    if call.kernel in _RANDOM.split():
        return "It is random"
    if call.name in optimisers.NAMES:
        return "It is an optimiser's step"
    return "" if all(each.is_dense() for each in call.tensors()) else "An operand is not a dense tensor"


def _lacks_kernel(error: Exception) -> bool:
    return "(NotFound) The kernel" in str(error)


def watched(call: Call, reports: Sequence[Report], is_patched: bool) -> Any:
    watch = _Watch(call, reports)
    compute: Callable[[Call], Any] = _patch.patched if is_patched else Call.run
    is_move, obstacle = _is_move(call), _obstacle(call)
    measurement = None if is_move or obstacle else Measurement(call, compute, watch.where)
    lends_gradient = not is_patched and call.is_tracked() and lacks_gradient(call.kernel, watch.like)
    try:
        returned = _with_our_gradient(call, watch) if lends_gradient else compute(call)
    except RuntimeError as error:
        if not _lacks_kernel(error):
            raise
        returned = NotImplemented if is_patched else _patch.taken(call)
        watch.miss(returned is not NotImplemented)
        if returned is NotImplemented:
            raise
        return returned
    results = call.outputs(returned)
    if obstacle and not is_move:
        watch.skip(obstacle)
    elif measurement:
        if any(each.dtype in HALVES for each in results):
            watch.add(functools.partial(measurement.forward, results))
        for position, result in () if lends_gradient else _tracked(results):
            on_gradient(result, functools.partial(watch.add_gradient, measurement, position))
    return returned
