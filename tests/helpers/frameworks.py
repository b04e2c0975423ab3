"""The three frameworks behind one interface, and a case's call as a function of its arrays."""

import inspect
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import torch
from support import FLOATS, to_numpy, to_torch

from roundonce.testing._arrays import to_paddle

with warnings.catch_warnings(action="ignore"):  # about a compiler cache that it does not need
    try:
        import paddle
    except ModuleNotFoundError:  # it has no release for the newest Pythons
        paddle = None


class PyTorch:
    array_class = torch.Tensor
    array = staticmethod(to_torch)
    to_numpy = staticmethod(lambda tensor: to_numpy(tensor.detach()))
    vmap = staticmethod(torch.vmap)

    @staticmethod
    def pull_back(function, arrays, grads):
        """Return the gradients of a function from a tuple of arrays to a tuple of arrays."""
        arrays = [each if each.requires_grad else each.detach().requires_grad_() for each in arrays]
        return torch.autograd.grad(function(*arrays), arrays, grads, create_graph=True)

    @staticmethod
    def push_forward(function, arrays, tangents):
        return torch.func.jvp(function, tuple(each.contiguous() for each in arrays), tuple(tangents))[1]


class TorchFunc(PyTorch):
    @staticmethod
    def pull_back(function, arrays, grads):
        return torch.func.vjp(function, *arrays)[1](tuple(grads))


class Paddle:
    array_class = paddle and paddle.Tensor
    array = staticmethod(to_paddle)
    to_numpy = staticmethod(to_numpy)

    @staticmethod
    def pull_back(function, arrays, grads):
        arrays = [each.detach() if each.stop_gradient else each for each in arrays]
        for each in arrays:
            each.stop_gradient = False
        return paddle.grad(list(function(*arrays)), arrays, list(grads), create_graph=True)


class Jax:
    array_class = jax.Array
    array = staticmethod(lambda array: jax.device_put(array.copy()))
    to_numpy = staticmethod(np.asarray)
    vmap = staticmethod(jax.vmap)

    @staticmethod
    def pull_back(function, arrays, grads):
        return jax.vjp(function, *arrays)[1](tuple(map(jnp.asarray, grads)))

    @staticmethod
    def push_forward(function, arrays, tangents):
        return jax.jvp(function, tuple(arrays), tuple(tangents))[1]


def is_float(array):
    return any(str(array.dtype).endswith(name) for name in FLOATS)


def _holds_arrays(name, value):
    return name in ("indices", "x") and isinstance(value, tuple)


class Call:
    """A case's call, whose arrays are listed in `arrays` and named in `names`."""

    def __init__(self, case):
        self.function = case.function
        self.arguments = inspect.signature(case.function).bind(*case.args, **case.keywords).arguments
        found = [
            (name, entry)
            for name, value in self.arguments.items()
            for entry in (value if _holds_arrays(name, value) else [value])
            if isinstance(entry, np.ndarray | np.generic)
        ]
        self.names, self.arrays = [name for name, _ in found], [np.asarray(array) for _, array in found]

    def __call__(self, *arrays, **changes):
        """Return the results that are not None."""
        given = iter(arrays)

        def swap(entry):
            return next(given) if isinstance(entry, np.ndarray | np.generic) else entry

        arguments = {
            name: tuple(map(swap, value)) if _holds_arrays(name, value) else swap(value)
            for name, value in self.arguments.items()
        }
        results = self.function(**{**arguments, **changes})
        return tuple(
            each for each in (results if isinstance(results, tuple) else [results]) if each is not None
        )

    def of(self, places, arrays):
        """Return the float results as a function of the arrays at some places."""

        def function(*chosen):
            changed = dict(zip(places, chosen, strict=True))
            return tuple(filter(is_float, self(*[changed.get(*each) for each in enumerate(arrays)])))

        return function

    def there_and_back(self, framework):
        """Return a function that gives the results, and then the gradients with those as their own."""
        places = [place for place, each in enumerate(self.arrays) if is_float(each)]

        def function(*arrays):
            results = self(*arrays)
            grads, tracked = list(filter(is_float, results)), [arrays[each] for each in places]
            return *results, *(
                framework.pull_back(self.of(places, arrays), tracked, grads) if places and grads else ()
            )

        return function
