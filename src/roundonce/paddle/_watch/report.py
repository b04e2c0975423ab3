"""What `watch` has found in a Paddle program, and where each call came from."""

import collections
import sys
import traceback
from typing import Any

import paddle

from roundonce._core.places import users_place
from roundonce._core.report import Unchecked
from roundonce._modes import report
from roundonce._modes.patch import Coverage
from roundonce._modes.report import unchecked_lines


def _running_layer() -> str:
    frames = (
        frame for frame, _ in traceback.walk_stack(sys._getframe()) if frame.f_code.co_name == "__call__"
    )
    layers = [each for frame in frames if isinstance(each := frame.f_locals.get("self"), paddle.nn.Layer)]
    if not layers:
        return ""
    parts = layers[-1].named_sublayers(type(layers[-1]).__name__, include_self=True)
    return next((name for name, part in parts if part is layers[0]), type(layers[0]).__name__)


def origin() -> tuple[str, str]:
    """Return the path of the layer that is running, and the user's line."""
    return _running_layer(), str(users_place())


class Report(report.Report):
    """The calls that a `watch` block has seen. Print it, or read its four lists."""

    def __init__(self) -> None:
        super().__init__(Coverage(float32=False, matmul=False))
        self._missing: collections.Counter[Unchecked] = collections.Counter()

    @property
    def missing(self) -> list[Unchecked]:
        """The calls for which Paddle has no kernel on a CPU."""
        with self._lock:
            return [entry._replace(calls=calls) for entry, calls in self._missing.items()]

    def _miss(self, entry: Unchecked) -> None:
        with self._lock:
            self._missing[entry] += 1

    def _as_json(self) -> dict[str, Any]:
        return {**super()._as_json(), "missing": [entry._asdict() for entry in self.missing]}

    def _sections(self) -> dict[str, list[str]]:
        return {"Paddle has no kernel for:": [*unchecked_lines(self.missing)], **super()._sections()}

    def __repr__(self) -> str:
        return (
            super().__repr__() if any(self._sections().values()) else "No 16-bit arithmetic ran on the CPU."
        )
