"""Python runs this as it starts. It opens the blocks when PyTorch or Paddle is first imported.

Until then it imports nothing of weight: the script may yet set variables that libraries read as they load,
and a child that uses neither should not pay for it.
"""

import _thread
import atexit
import importlib.machinery
import importlib.util
import os
import sys
from types import ModuleType
from typing import Any

SETTINGS, SCRIPT_PID = "ROUNDONCE_RUN", "ROUNDONCE_RUN_PID"
FOLDER = os.path.dirname(__file__)
_PACKAGES = ("roundonce", "torch", "paddle")


class _Trigger:
    """An import hook. It waits for roundonce's modules too, which could not open a block half imported."""

    def __init__(self) -> None:
        self._settings = os.environ[SETTINGS]
        self._script_pid = int(os.environ.setdefault(SCRIPT_PID, str(os.getpid())))  # the first to start
        self._is_waiting = True
        self._imported: dict[int, list[str]] = {}  # by each thread that is within one of these imports
        self._process: Any = None

    def find_spec(self, name: str, path: Any, target: Any = None) -> importlib.machinery.ModuleSpec | None:
        if not self._is_waiting or not (name in _PACKAGES or name.startswith("roundonce.")):
            return None
        specs = (finder.find_spec(name, path, target) for finder in sys.meta_path if finder is not self)
        spec: Any = next(filter(None, specs), None)
        if spec is None or spec.loader is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_begin(module: ModuleType) -> None:
            thread = _thread.get_ident()
            is_outermost = thread not in self._imported
            imported = self._imported.setdefault(thread, [])
            try:
                execute(module)
                if name in _PACKAGES:
                    imported.append(name)
                while is_outermost and imported and self._is_waiting:
                    self._load().begin(imported.pop(0))
            finally:
                if is_outermost:
                    del self._imported[thread]

        spec.loader.exec_module = execute_and_begin
        return spec  # type: ignore[no-any-return]

    def _load(self) -> Any:
        from roundonce._cli.run.process import Process

        self._process = self._process or Process(self._settings, self._script_pid)
        return self._process

    def end(self) -> None:
        self._is_waiting = False
        if self._process or os.getpid() == self._script_pid:
            self._load().end()


def _run_the_hidden_one() -> None:
    """Run the installation's own `sitecustomize`, which this file came before."""
    sys.path[:] = [each for each in sys.path if each != FOLDER]
    if (spec := importlib.machinery.PathFinder.find_spec(__name__)) and spec.loader:
        module = sys.modules[__name__] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


if __name__ == "sitecustomize":
    if SETTINGS in os.environ:
        _trigger = _Trigger()
        sys.meta_path.insert(0, _trigger)
        atexit.register(_trigger.end)  # the first to be registered is the last to run
    _run_the_hidden_one()
