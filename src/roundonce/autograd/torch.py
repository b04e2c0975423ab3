"""Operations under PyTorch's autograd and torch.func's transforms."""

import functools
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._pytree import tree_map

from roundonce import registry
from roundonce.arguments import Shape
from roundonce.autograd.batches import Batch
from roundonce.autograd.operation import Gradients, Operation
from roundonce.autograd.reading import Reading
from roundonce.autograd.rules.dense import stretched
from roundonce.autograd.torch_ops import (
    OPS,
    OPS_WITH_OUT,
    from_arguments,
    from_outputs,
    to_arguments,
    to_outputs,
)
from roundonce.frontends import torch as frontend
from roundonce.frontends.blank import Blank


@dataclass(frozen=True)
class _PyTorch:
    device: torch.device

    def apply(self, operation: Operation) -> Any:
        if frontend.is_transformed():
            call = _Call(operation.blank(), registry.current_settings())
            outputs = _Transformed.apply(call, *operation.arrays())  # type: ignore[no-untyped-call]
        else:
            outputs = OPS[type(operation)](*to_arguments(operation))
        return from_outputs(operation, outputs)

    def zeros(self, like: Blank) -> torch.Tensor:
        return torch.zeros((), dtype=getattr(torch, like.dtype), device=self.device).expand(like.shape)

    def moveaxis(self, array: torch.Tensor, source: int, destination: int) -> torch.Tensor:
        return array.movedim(source, destination)

    def broadcast_to(self, array: torch.Tensor, shape: Shape) -> Any:
        return stretched(self, array, shape) if array.is_floating_point() else array.expand(shape)

    def stack(self, arrays: Sequence[torch.Tensor]) -> torch.Tensor:
        return torch.stack(list(arrays))

    def arange(self, count: int) -> torch.Tensor:
        return torch.arange(count, device=self.device)


@dataclass(frozen=True)
class _Call:
    operation: Operation  # blank
    settings: registry.Settings


def _save(ctx: Any, operation: Operation, settings: registry.Settings, wanted: Collection[str]) -> None:
    ctx.call, ctx.wanted = _Call(operation.blank(), settings), wanted
    ctx.save_for_backward(*operation.needed_for(wanted))


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _gradients(ctx: Any, grads: Sequence[torch.Tensor]) -> Gradients:
    operation = ctx.call.operation.restored(ctx.saved_tensors)
    given = from_outputs(operation, grads) if operation.result_count > 1 else grads
    with registry.applying(ctx.call.settings):
        gradients = operation.gradients(_PyTorch(grads[0].device), ctx.wanted, *given)
    return {name: _as_tensor(gradients[name], vars(operation)[name].shape) for name in ctx.wanted}


def _as_tensor(gradient: Any, shape: Shape) -> Any:
    if not isinstance(gradient, tuple):
        return gradient
    rows, values = gradient
    return torch.sparse_coo_tensor(rows[None], values, shape, is_coalesced=True, check_invariants=False)


def _vmap(
    call: _Call, size: int, arrays: Sequence[torch.Tensor], axes: Sequence[int | None]
) -> tuple[Any, Any]:
    operation = call.operation.with_arrays(arrays)
    with registry.applying(call.settings):
        results = Batch(_PyTorch(arrays[0].device), size).apply(operation, axes)
    if operation.result_count == 1:
        return results[0], 0
    return to_outputs(operation, results), tuple([None if each is None else 0 for each in results])


class _Transformed(torch.autograd.Function):
    """torch.func and forward mode take no rules from a custom op, and so get them from here."""

    @staticmethod
    def forward(call: _Call, *arrays: torch.Tensor) -> Any:
        operation = call.operation.with_arrays(arrays)
        with registry.applying(call.settings):
            return OPS[type(operation)](*to_arguments(operation))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        call, *arrays = inputs
        operation = call.operation.with_arrays(arrays)
        wanted = [name for name, array in operation.named_arrays() if array.requires_grad]
        _save(ctx, operation, call.settings, wanted)
        ctx.save_for_forward(*arrays)

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> Any:
        gradients = _gradients(ctx, grads)
        return None, *[gradients.get(name) for name, _ in ctx.call.operation.named_arrays()]

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: torch.Tensor | None) -> Any:
        operation = ctx.call.operation.with_arrays(ctx.saved_tensors)
        pairs = zip(operation.named_arrays(), tangents, strict=True)
        given = {
            name: tangent
            for (name, array), tangent in pairs
            if tangent is not None and array.is_floating_point()
        }
        if not operation.has_float_result():
            return None if operation.result_count == 1 else (None,) * operation.result_count
        with registry.applying(ctx.call.settings):
            results = operation.tangent(_PyTorch(ctx.saved_tensors[0].device), given)
        return tree_map(
            lambda each: each if each.is_floating_point() else None, to_outputs(operation, results)
        )

    @staticmethod
    def vmap(info: Any, in_dims: tuple[Any, ...], call: _Call, *arrays: torch.Tensor) -> tuple[Any, Any]:
        return _vmap(call, info.batch_size, arrays, in_dims[1:])


def _setup_context(rules: type[Operation], ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    operation, settings = from_arguments(rules, inputs)
    _save(
        ctx,
        operation,
        settings,
        [name for name in operation.data_names() if vars(operation)[name].requires_grad],
    )


def _backward(ctx: Any, *grads: torch.Tensor) -> tuple[Any, ...]:
    gradients = _gradients(ctx, grads)
    pairs = zip([*ctx.call.operation.kinds, "settings"], ctx.needs_input_grad, strict=True)
    return tuple(
        [[None] * len(needs) if isinstance(needs, list) else gradients.get(name) for name, needs in pairs]
    )


def _vmap_op(rules: type[Operation], info: Any, in_dims: tuple[Any, ...], *arguments: Any) -> tuple[Any, Any]:
    operation, settings = from_arguments(rules, arguments)
    pairs = zip(*map(torch.utils._pytree.tree_leaves, (arguments, in_dims)), strict=True)
    axes = [axis for value, axis in pairs if isinstance(value, torch.Tensor)]
    return _vmap(_Call(operation, settings), info.batch_size, operation.arrays(), axes)


for _rules, _op in OPS.items():
    _op.register_autograd(_backward, setup_context=functools.partial(_setup_context, _rules))
    _op.register_vmap(functools.partial(_vmap_op, _rules))


def call(operator: str, args: Any, keywords: dict[str, Any]) -> Any:
    reading = Reading(frontend, operator, args, keywords)
    operation = reading.operation(lambda array: frontend.from_numpy(array, reading.device))
    if reading.out is None:
        return _PyTorch(reading.data.device).apply(operation)
    for name, array in [*operation.named_arrays(), ("out", reading.out)]:
        if array.requires_grad and torch.is_grad_enabled():
            raise TypeError(
                f"{name} tracks gradients, so out cannot be used; leave it out, or use torch.no_grad()"
            )
    if frontend.is_transformed():
        raise TypeError(
            "out cannot be used under torch.func's transforms, or in forward-mode differentiation"
        )
    OPS_WITH_OUT[type(operation)](reading.out, *to_arguments(operation))
    return reading.out
