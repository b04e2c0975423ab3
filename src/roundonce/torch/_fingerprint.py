"""A digest of tensors. Its format is printed in docs/interface.md, and can never change."""

import hashlib
import inspect
import json
from collections.abc import Iterable, Iterator, Mapping, ValuesView
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor, nn

from roundonce._core.dtypes import BY_NAME

Path: TypeAlias = tuple[Any, ...]

_CHUNK = 2**18  # elements at a time, so that no tensor is copied whole
_PARTS = {"complex64": "float32", "complex128": "float64"}


def _spelled(path: Path) -> str:
    return "objects" + "".join(f"[{key!r}]" for key in path)


def _tensors(thing: object, path: Path, is_state: bool) -> Iterator[tuple[Path, Tensor]]:
    """Only in a state dict are other things passed over: there they are settings, which vary by version."""
    if isinstance(thing, nn.Module | torch.optim.Optimizer):
        thing, is_state = thing.state_dict(), True
    items: Iterable[tuple[object, object]] = ()
    if isinstance(thing, Tensor):
        yield path, thing
    elif isinstance(thing, Mapping):
        items, is_state = thing.items(), is_state or set(thing) == {"state", "param_groups"}
    elif isinstance(thing, Iterator):
        is_new = inspect.isgenerator(thing) and inspect.getgeneratorstate(thing) == inspect.GEN_CREATED
        if not (items := list(enumerate(thing))) and not (is_new or is_state):
            raise ValueError(f"{_spelled(path)} is an iterator with nothing left; pass a new one, or a list")
    elif isinstance(thing, list | tuple | ValuesView):
        items = enumerate(thing)
    elif not is_state:
        raise TypeError(
            f"{_spelled(path)} must be a tensor, a module, an optimiser, or a list, tuple or dict of them, "
            f"not {type(thing).__name__}"
        )
    for key, value in items:
        yield from _tensors(value, (*path, key), is_state)


def _type_name(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def _header(path: Path, tensor: Tensor) -> bytes:
    name, dtype = _spelled(path), _type_name(tensor)
    if odd := [key for key in path if not isinstance(key, str | int) or isinstance(key, bool)]:
        raise TypeError(f"{name} has a key of type {type(odd[0]).__name__}, but keys must be str or int")
    if tensor.layout != torch.strided or tensor.is_nested:
        raise TypeError(f"{name} must be a dense tensor, not a sparse or nested one")
    if tensor.is_meta or nn.parameter.is_lazy(tensor):
        raise TypeError(f"{name} has no values yet")
    if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        raise TypeError(
            f"{name} is a {type(tensor).__name__}, which does not hold its own values; "
            "pass a plain tensor, such as a DTensor's full_tensor()"
        )
    if _PARTS.get(dtype, dtype) not in BY_NAME:
        raise TypeError(f"{name} has type {dtype}, which fingerprint does not take")
    return json.dumps([path, dtype, list(tensor.shape)], separators=(",", ":")).encode() + b"\n"


def _chunks(tensor: Tensor) -> Iterator[bytes]:
    """Work on bits in NumPy, which no patch, floating-point mode or device can affect."""
    values = tensor.detach().cpu().resolve_conj().resolve_neg()
    if not values.data_ptr():  # autograd's zeros, such as the gradient of `sgn`, have no memory
        values = values.clone()
    if values.is_complex():
        values = torch.view_as_real(values)
    dtype = BY_NAME[_type_name(values)]
    # Unlike `numpy()`, DLPack leaves the tensor's storage resizable.
    bits = np.from_dlpack(values.view(getattr(torch, f"int{8 * dtype.size}")))
    chunk: Any
    for chunk in np.nditer(bits, ["external_loop", "buffered", "zerosize_ok"], order="C", buffersize=_CHUNK):
        if dtype.is_float:
            first_nan = dtype.overflow_bits + dtype.has_infinity
            chunk = np.where(chunk & (dtype.sign_bit - 1) >= first_nan, dtype.nan_bits, chunk)
        elif dtype.kind == "bool":
            chunk = chunk != 0
        yield chunk.astype(f"<i{dtype.size}", copy=False).tobytes()


def fingerprint(*objects: object) -> str:
    """Return a SHA-256 of tensors, modules, optimisers and containers of them, on any device, in any layout.

    >>> import torch, roundonce.torch
    >>> x = torch.arange(6.0).view(2, 3)
    >>> roundonce.torch.fingerprint(x) == roundonce.torch.fingerprint(x.T.contiguous().T)
    True
    >>> roundonce.torch.fingerprint(x) == roundonce.torch.fingerprint(x.view(3, 2))
    False
    """
    tensors = {_header(path, tensor): tensor for path, tensor in _tensors(objects, (), False)}
    if not tensors:
        raise ValueError("objects hold no tensor, so their fingerprint would tell nothing")
    digest = hashlib.sha256()
    for header in sorted(tensors):
        digest.update(header)
        for chunk in _chunks(tensors[header]):
            digest.update(chunk)
    return digest.hexdigest()
