"""`patch` and `watch`, and the order in which a call meets a profile, the watches and the patch."""

import contextlib
from collections.abc import Iterator
from typing import Any

from roundonce._core.places import users_place
from roundonce._core.shared import Shared
from roundonce._dispatch import chip
from roundonce._dispatch.settings import applying, current_settings
from roundonce.paddle import _patch
from roundonce.paddle._calls import Call
from roundonce.paddle._checking import checked
from roundonce.paddle._interception import intercepting
from roundonce.paddle._table import entry_of
from roundonce.paddle._table.entries import Stock
from roundonce.paddle._watch import Report, watched


def _meet(call: Call) -> Any:
    holders = _blocks.holders
    reports = [each for each in holders if isinstance(each, Report)]
    is_patched, is_narrow = len(reports) < len(holders), _patch.is_narrow(call)
    if not (is_patched and is_narrow) and Stock.IS_SPELLED_OUT in entry_of(call).stock:
        return call.run()  # and we meet its parts

    def compute(call: Call) -> Any:
        if not is_narrow:
            return call.run()
        with applying(chip.unchecked(current_settings())):
            if reports:
                return watched(call, reports, is_patched)
            return _patch.patched(call) if is_patched else call.run()

    return checked(call, users_place(), compute) if holders and chip.is_checking() else compute(call)


_blocks = Shared(lambda: intercepting(_meet))


@contextlib.contextmanager
def patch() -> Iterator[None]:
    """Run an unchanged program's bfloat16 and float16 calls on the CPU, forward and backward.

    >>> import paddle, roundonce.paddle
    >>> x = paddle.ones([5000], "bfloat16")
    >>> with roundonce.paddle.patch():
    ...     float((x + x) @ x)
    9984.0
    """
    with _blocks.held_by(object()):
        yield


@contextlib.contextmanager
def watch() -> Iterator[Report]:
    """Measure the error of every 16-bit call, and change no result. One that has no kernel is run by `patch`.

    >>> import paddle, roundonce.paddle
    >>> table = paddle.nn.Embedding(2, 1, dtype="bfloat16")
    >>> with roundonce.paddle.watch() as report:
    ...     table(paddle.zeros([5000], "int64")).mean().scale(5000).backward()
    >>> report.rows[0].operator, round(report.rows[0].error, 2), report.missing[0].operator
    ('embedding_grad', 0.95, 'mean')
    """
    with _blocks.held_by(report := Report()):
        yield report
