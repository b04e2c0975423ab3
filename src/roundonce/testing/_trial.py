"""Running one case on the back end under test, and holding it to the reference."""

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any

import numpy as np

from roundonce._dispatch.settings import Settings, applying
from roundonce.errors import UnsupportedError
from roundonce.testing._arrays import FROM_NUMPY, to_numpy
from roundonce.testing._cases import RECORDS
from roundonce.testing._comparison import assert_exact
from roundonce.testing._data import Array, bits, random_bits
from roundonce.testing._generator import Case

_MARGIN = 128  # elements on each side of `out`, which a stray write lands in


def exact_result(case: Case, check_indices: bool = True) -> Any:
    """Compute on the reference back end, whatever settings are in force."""
    with applying(Settings("reference", "silent", check_indices)):
        return case.run()


def takes_out(case: Case) -> bool:
    return "out" in inspect.signature(case.function).parameters


def _describe(value: Any) -> str:
    if isinstance(value, tuple) and any(isinstance(each, np.ndarray) for each in value):
        return f"({', '.join(map(_describe, value))},)"
    return (
        f"<{value.dtype} {value.shape}, strides {value.strides}>"
        if isinstance(value, np.ndarray)
        else repr(value)
    )


def _contents(values: Any) -> tuple[Array, ...]:
    """Copy every array in some arguments."""
    if isinstance(values, tuple):
        return tuple(array for each in values for array in _contents(each))
    return (to_numpy(values).copy(),) if hasattr(values, "shape") else ()


class Trial:
    """Runs the cases of one test, and keeps count of those that the back end really computed."""

    def __init__(self, settings: Settings, framework: str, device: str) -> None:
        self._settings, self._framework, self._device = settings, framework, device
        self.computed = 0
        self.refusal = "none is declared"

    def _load(self, value: Any) -> Any:
        return FROM_NUMPY[self._framework](value, self._device)

    def _loaded(self, case: Case) -> Case:
        keywords = {name: self._load(each) for name, each in case.keywords.items()}
        return Case(case.function, self._load(case.args), keywords)

    @contextlib.contextmanager
    def _running(self, case: Case, about: str, check_indices: bool = True) -> Iterator[None]:
        try:
            with applying(self._settings._replace(check_indices=check_indices)):
                yield
        except Exception as error:
            arguments = [
                *map(_describe, case.args),
                *(f"{k}={_describe(v)}" for k, v in case.keywords.items()),
            ]
            error.add_note(f"in {case.function.__name__}({', '.join(arguments)}), {about}")
            raise

    def _with_margins(self, like: Array, step: int = 1, filled: bool = False) -> tuple[Array, Any, Any]:
        """Return noise, the same noise as the framework's array, and an `out` in the middle of that."""
        rng, length = np.random.default_rng(0), like.size * step + 2 * _MARGIN
        noise = rng.random(length) < 0.5 if like.dtype == bool else random_bits(rng, (length,), like.dtype)
        if filled:
            bits(noise)[_MARGIN:-_MARGIN:step] = bits(like).ravel()
        memory = self._load(noise.copy())
        return noise, memory, memory[_MARGIN:-_MARGIN:step].reshape(like.shape)

    def _fills_out(self, loaded: Case, expected: Array, step: int, x: Array | None = None) -> None:
        noise, memory, out = self._with_margins(expected if x is None else x, step, filled=x is not None)
        if x is not None:  # in place
            loaded = loaded._replace(args=(out, *loaded.args[1:]))
        try:
            loaded.run(out=out)
        except UnsupportedError:
            _assert_unchanged(memory, noise, "the back end wrote to out, and then declined the call")
            raise
        assert_exact(out, expected)
        bits(noise)[_MARGIN:-_MARGIN:step] = bits(expected).ravel()
        _assert_unchanged(memory, noise, "the back end wrote outside out")

    def check(self, case: Case, about: str, check_indices: bool = True) -> None:
        """Compare into `out`, then in place, then fresh. The back end may decline the case."""
        __tracebackhide__ = True
        expected, loaded = exact_result(case, check_indices), self._loaded(case)
        inputs = (*loaded.args, *loaded.keywords.values())
        before = _contents(inputs)
        try:
            with self._running(case, about, check_indices):
                if takes_out(case):
                    # Paddle's reshape copies a view with gaps.
                    step = 1 if self._framework == "paddle" else 1 + self.computed % 2
                    self._fills_out(loaded, expected, step)
                    if RECORDS[case.function.__name__].in_place:
                        self._fills_out(loaded, expected, step, case.args[0])
                assert_exact(loaded.run(), expected)
                _assert_unchanged(_contents(inputs), before, "the back end changed an input")
        except UnsupportedError as error:
            self.refusal = str(error)
        else:
            self.computed += any(each.size for each in _contents(expected))

    def check_error(self, case: Case, error: type[Exception], out_like: Array | None, about: str) -> None:
        """Require an error, raised before anything is written to an `out` that is like the array given."""
        __tracebackhide__ = True
        noise, memory, out = (None,) * 3 if out_like is None else self._with_margins(out_like)
        with self._running(case, about):
            try:
                self._loaded(case).run(**{} if out is None else {"out": out})
            except error:
                _assert_unchanged(memory, noise, f"out was written before the {error.__name__}")
            else:
                raise AssertionError(f"no {error.__name__} was raised")


def _assert_unchanged(now: Any, before: Any, message: str) -> None:
    __tracebackhide__ = True
    try:
        assert_exact(now, before)
    except AssertionError as error:
        raise AssertionError(f"{message}: {error}") from None
