"""Other libraries' spellings of a row, ready to call. A name's first words say what kind each is."""

import functools
import importlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import ModuleType
from typing import TypeAlias

import numpy as np

from roundonce._cli.workload import Spelling, Workload
from roundonce._core.shape_dtype import Array

Calls: TypeAlias = dict[str, Callable[[], object]]

CAREFUL = "careful "  # converts to float32, computes and converts back
REUSING = "reusing "  # writes over an earlier result
FLOAT64 = "float64 "  # multiplies operands that are float64 already


def _of(library: str, spellings: Mapping[str, Spelling]) -> dict[str, Spelling]:
    return {name: each for name, each in spellings.items() if name.split()[0] == library}


def _bound(spellings: Mapping[str, Spelling], *arguments: object, kind: str = "") -> Calls:
    return {kind + name: functools.partial(each, *arguments) for name, each in spellings.items()}


def _widened(tensors: Iterable[Array]) -> list[Array]:
    return [each.float() if each.is_floating_point() else each for each in tensors]


def _careful(spelling: Spelling) -> Spelling:
    return lambda torch, *inputs: spelling(torch, *_widened(inputs)).to(inputs[0].dtype)


def _careful_in_buffers(spelling: Spelling, out: Array, tensors: list[Array]) -> Spelling:
    wide_out, *buffers = _widened([out, *tensors])

    def call(torch: ModuleType, out: Array, *inputs: Array) -> Array:
        wide = [x if buffer is x else buffer.copy_(x) for buffer, x in zip(buffers, inputs, strict=True)]
        return out.copy_(spelling(torch, wide_out, *wide))

    return call


def torch_calls(row: Workload, tensors: list[Array], result: Array = None) -> Calls:
    """Those that reuse memory write over `result`, if it is given."""
    import torch

    spellings, reusing = _of("torch", row.peers), _of("torch", row.reusing) if result is not None else {}
    calls = (
        _bound(spellings, torch, *[each.double() for each in tensors], kind=FLOAT64) if row.products else {}
    )
    if row.sums and tensors[0].element_size() == 2:
        spellings |= {CAREFUL + name: _careful(each) for name, each in spellings.items()}
        if row.products:  # for the other rows it is far behind even so
            reusing |= {
                CAREFUL + name: _careful_in_buffers(each, result, tensors) for name, each in reusing.items()
            }
    return calls | _bound(spellings, torch, *tensors) | _bound(reusing, torch, result, *tensors, kind=REUSING)


def numpy_calls(row: Workload, like: np.ndarray) -> Calls:
    spellings = _of("numpy", row.peers)
    calls = _bound(spellings, np, *row.inputs)
    calls |= _bound(_of("numpy", row.reusing), np, np.empty_like(like), *row.inputs, kind=REUSING)
    if row.products:
        calls |= _bound(spellings, np, *[each.astype(np.float64) for each in row.inputs], kind=FLOAT64)
    return calls


def _jitted(
    spelling: Spelling, inputs: Sequence[np.ndarray], reuses: bool
) -> tuple[Callable[[], object], Callable[[], object] | None]:
    """Return a compiled call and, if asked, one that is given its last result to write over."""
    jax = importlib.import_module("jax")
    # JAX would copy a transposed array into C order, and so do part of the work beforehand.
    flips = [each.ndim > 1 and not each.flags.c_contiguous for each in inputs]
    precision = functools.partial(jax.enable_x64, inputs[0].dtype == np.float64)

    def flipped(arrays: Sequence[Array]) -> list[Array]:
        return [each.mT if flip else each for each, flip in zip(arrays, flips, strict=True)]

    def function(_: Array, *arrays: Array) -> Array:
        return spelling(jax, *flipped(arrays))

    with precision():
        arrays = [jax.numpy.asarray(each) for each in flipped(inputs)]
        compiled = jax.jit(function).lower(None, *arrays).compile()

    def fresh() -> Array:
        with precision():
            return compiled(None, *arrays).block_until_ready()

    if not reuses:
        return fresh, None
    last = [jax.numpy.zeros(compiled.out_info.shape, compiled.out_info.dtype)]
    donating = jax.jit(function, donate_argnums=0, keep_unused=True).lower(*last, *arrays).compile()
    return fresh, lambda: last.append(donating(last.pop(), *arrays).block_until_ready())


def _jax_calls(row: Workload) -> Calls:
    calls: Calls = {}
    for name, spelling in _of("jax", row.peers).items():
        calls[name], donating = _jitted(spelling, row.inputs, bool(row.reusing))
        if donating:
            calls[REUSING + name] = donating
        if row.products:
            calls[FLOAT64 + name], _ = _jitted(spelling, [x.astype(np.float64) for x in row.inputs], False)
    return calls


def _paddle_calls(row: Workload) -> Calls:
    from roundonce._arrays.paddle import from_numpy

    paddle = importlib.import_module("paddle")
    arrays = [from_numpy(array, "cpu") for array in row.inputs]
    return _bound(_of("paddle", row.peers), paddle, *arrays)


def _numkong_calls(row: Workload) -> Calls:
    """It is given operands laid out and packed beforehand, and leaves its result in a wider type."""
    numkong = importlib.import_module("numkong")
    if row.operator == "vecdot":
        return {"numkong": functools.partial(numkong.dot, *row.inputs)}
    if row.inputs[0].ndim > 2:
        return {}
    a, b = np.ascontiguousarray(row.inputs[0]), np.ascontiguousarray(row.inputs[1].T)
    call = functools.partial(numkong.dots_packed, a, numkong.dots_pack(b, dtype=b.dtype.name))
    return {"numkong": call, "numkong all threads": functools.partial(call, threads=0)}


def _tuned_torch_calls(row: Workload) -> Calls:
    import torch

    tensors = row.tensors()
    result = None
    if row.reusing:  # a product's own 16-bit call may take seconds
        result = (_careful(row.peers["torch"]) if row.products else row.peers["torch"])(torch, *tensors)
    return torch_calls(row, tensors, result)


# Those that run in processes of their own.
REMOTE_CALLS: dict[str, Callable[[Workload], Calls]] = {
    "torch": _tuned_torch_calls,
    "jax": _jax_calls,
    "paddle": _paddle_calls,
    "numkong": _numkong_calls,
}
