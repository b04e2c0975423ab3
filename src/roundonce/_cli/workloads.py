"""Each operator as a workload: our call beside those of NumPy, PyTorch, JAX and Paddle."""

import functools
import math
from types import ModuleType

import ml_dtypes  # noqa: F401  (teaches NumPy the name "bfloat16")
import numpy as np

import roundonce as ro
from roundonce._cli.workload import Spelling, Workload
from roundonce._core.shape_dtype import Array


def _everywhere(spelling: Spelling) -> dict[str, Spelling]:
    return dict.fromkeys(("numpy", "torch", "jax", "paddle"), spelling)


def _bags(torch: ModuleType, rows: Array, table: Array, offsets: Array = None) -> Array:
    """PyTorch's quickest way to add whole rows together."""
    return torch.nn.functional.embedding_bag(rows, table, offsets, mode="sum")


def cast(x: np.ndarray, dtype: str) -> Workload:
    peers = _everywhere(lambda _, x: x.astype(dtype)) | {
        "torch": lambda torch, x: x.to(getattr(torch, dtype))
    }
    reusing: dict[str, Spelling] = {
        "torch": lambda _, out, x: out.copy_(x),
        "numpy": lambda _, out, x: np.copyto(out, x, "unsafe"),
    }
    if x.itemsize == 1:
        table = np.arange(256, dtype=np.uint8).view(x.dtype).astype(dtype)
        peers["numpy table"] = lambda _, x: table[x.view(np.uint8)]
        peers["jax table"] = lambda jax, x: jax.numpy.asarray(table)[x.view(np.uint8)]
    ours = functools.partial(ro.cast, dtype=dtype)
    return Workload("cast", (x,), ours, peers, unrounded=lambda _, x: x, reusing=reusing, cuts=((0, 0),))


def _kept_axis(x: np.ndarray, axis: int | None) -> tuple[tuple[int, int], ...]:
    return () if axis is None else ((0, 0),) if axis else ((-1, -1),)


def sum(x: np.ndarray, axis: int | None) -> Workload:
    peers = _everywhere(lambda _, x: x.sum(axis))
    if axis == 0 and x.ndim == 2:
        bags = math.gcd(len(x), 32)
        peers["torch product"] = lambda _, x: x.T @ x.new_ones(len(x))
        peers["torch bags"] = lambda torch, x: _bags(
            torch, torch.arange(len(x), device=x.device).view(bags, -1), x
        ).sum(0)
    return Workload("sum", (x,), functools.partial(ro.sum, axis=axis), peers, True, cuts=_kept_axis(x, axis))


def mean(x: np.ndarray, axis: int) -> Workload:
    peers = _everywhere(lambda _, x: x.mean(axis)) | {"torch sum": lambda _, x: x.sum(axis) / x.shape[axis]}
    ours = functools.partial(ro.mean, axis=axis)
    return Workload(
        "mean", (x,), ours, peers, True, lambda _, x: x.sum(axis), x.shape[axis], cuts=_kept_axis(x, axis)
    )


def embedding(ids: np.ndarray, weight: np.ndarray) -> Workload:
    peers: dict[str, Spelling] = {
        "numpy": lambda _, ids, weight: weight.take(ids, 0),
        "torch": lambda torch, ids, weight: torch.embedding(weight, ids),
        "torch index": lambda _, ids, weight: weight[ids],
        "jax": lambda _, ids, weight: weight[ids],
        "paddle": lambda paddle, ids, weight: paddle.nn.functional.embedding(ids, weight),
    }
    reusing: dict[str, Spelling] = {
        "numpy": lambda _, out, ids, weight: weight.take(ids, 0, out, "clip"),  # "raise" would buffer `out`
        "torch": lambda torch, out, ids, weight: torch.index_select(weight, 0, ids, out=out),
    }
    unread = weight[len(np.unique(ids)) :].nbytes
    return Workload(
        "embedding",
        (ids, weight),
        ro.embedding,
        peers,
        unread_bytes=unread,
        reusing=reusing,
        cuts=((None, 1, 1),),
    )


def _numpy_put(x: np.ndarray, index: Array, values: np.ndarray, accumulate: bool) -> np.ndarray:
    if accumulate:
        np.add.at(x, index, values)
    else:
        x[index] = values
    return x


def _summed_by_id(
    operator: str, ours: Spelling, data: np.ndarray, ids: np.ndarray, rows: int, usual: str
) -> Workload:
    shape = rows, data.shape[1]

    def by_bags(torch: ModuleType, data: Array, ids: Array) -> Array:
        counts = ids.bincount(minlength=rows)
        return _bags(torch, ids.argsort(), data, counts.cumsum(0) - counts)

    reusing: dict[str, Spelling] = {
        "torch index_add_": lambda _, out, data, ids: out.zero_().index_add_(0, ids, data),
        "torch scatter_add_": lambda _, out, data, ids: out.zero_().scatter_add_(
            0, ids[:, None].expand_as(data), data
        ),
    }

    def fresh(spelling: Spelling) -> Spelling:
        return lambda torch, data, ids: spelling(torch, data.new_empty(shape), data, ids)

    peers: dict[str, Spelling] = {name: fresh(each) for name, each in reusing.items()} | {
        "numpy": lambda _, data, ids: _numpy_put(
            np.zeros((rows, data.shape[1]), data.dtype), ids, data, True
        ),
        "torch embedding": lambda torch, data, ids: torch.ops.aten.embedding_dense_backward(
            data, ids, rows, -1, False
        ),
        "torch sorted bags": by_bags,
        "jax": lambda jax, data, ids: jax.ops.segment_sum(data, ids, rows),
        "paddle": lambda paddle, data, ids: paddle.zeros(shape, data.dtype).index_add_(ids, 0, data),
    }
    peers["torch"] = peers.pop(usual)
    return Workload(operator, (data, ids), ours, peers, True, reusing=reusing, cuts=((1, None, 1),))


def embedding_grad(grad: np.ndarray, ids: np.ndarray, rows: int) -> Workload:
    ours = functools.partial(ro.embedding_grad, num_embeddings=rows)
    return _summed_by_id("embedding_grad", ours, grad, ids, rows, usual="torch embedding")


def segment_sum(data: np.ndarray, ids: np.ndarray, segments: int) -> Workload:
    ours = functools.partial(ro.segment_sum, num_segments=segments)
    return _summed_by_id("segment_sum", ours, data, ids, segments, usual="torch index_add_")


def index_put(x: np.ndarray, indices: list[np.ndarray], value: np.ndarray, accumulate: bool) -> Workload:
    def by_flat_index(_: ModuleType, out: Array, x: Array, value: Array, *at: Array) -> Array:
        flat = at[0] if len(at) == 1 else at[0] * x.shape[1] + at[1]
        rows = out.copy_(x).flatten(0, len(at) - 1)
        return (rows.index_add_ if accumulate else rows.index_copy_)(0, flat, value).view_as(x)

    peers: dict[str, Spelling] = {
        "numpy": lambda _, x, value, *at: _numpy_put(x.copy(), at, value, accumulate),
        "torch": lambda _, x, value, *at: x.index_put(at, value, accumulate),
        "torch flat": lambda torch, x, *rest: by_flat_index(torch, torch.empty_like(x), x, *rest),
        "jax": lambda _, x, value, *at: x.at[at].add(value) if accumulate else x.at[at].set(value),
        "paddle": lambda paddle, x, value, *at: paddle.index_put(x, at, value, accumulate),
    }

    def ours(x: Array, value: Array, *at: Array, **out: Array) -> Array:
        return ro.index_put(x, at, value, accumulate=accumulate, **out)

    cuts = ((-1, -1, *[None] * len(indices), -1),) if value.ndim > 1 else ()
    reusing = {"torch flat": by_flat_index}
    return Workload("index_put", (x, value, *indices), ours, peers, accumulate, reusing=reusing, cuts=cuts)


def tile(x: np.ndarray, reps: tuple[int, ...]) -> Workload:
    extents = (1,) * (len(reps) - x.ndim) + x.shape
    copies = [n for pair in zip(reps, extents, strict=True) for n in pair]
    one_copy = [n for extent in extents for n in (1, extent)]
    peers = _everywhere(lambda library, x: library.tile(x, reps)) | {
        "jax": lambda jax, x: jax.numpy.tile(x, reps),
        "torch expand": lambda _, x: x.view(one_copy).expand(copies).clone(),
    }
    reusing: dict[str, Spelling] = {
        "numpy": lambda _, out, x: np.copyto(out.reshape(copies), x.reshape(one_copy)),
        "torch": lambda _, out, x: out.view(copies).copy_(x.view(one_copy)),
    }
    return Workload("tile", (x,), functools.partial(ro.tile, reps=reps), peers, reusing=reusing)


def tile_grad(grad: np.ndarray, reps: tuple[int, ...]) -> Workload:
    shape = tuple(extent // count for extent, count in zip(grad.shape, reps, strict=True))
    copies = [n for pair in zip(reps, shape, strict=True) for n in pair]

    @functools.cache
    def forward(torch: ModuleType, dtype: object, device: object) -> tuple[Array, Array]:
        x = torch.zeros(shape, dtype=dtype, device=device, requires_grad=True)
        return x.tile(reps), x

    def backward(torch: ModuleType, grad: Array) -> Array:
        return torch.autograd.grad(*forward(torch, grad.dtype, grad.device), grad, retain_graph=True)[0]

    def axis_by_axis(_: ModuleType, grad: Array) -> Array:
        return functools.reduce(lambda x, axis: x.sum(axis), range(len(reps)), grad.reshape(copies))

    @functools.cache
    def rows_of_each_bag(torch: ModuleType, device: object) -> Array:
        rows = torch.arange(grad.size // shape[-1], device=device).view(copies[:-1])
        order = [*range(1, rows.ndim, 2), *range(0, rows.ndim, 2)]
        return rows.permute(order).reshape(-1, math.prod(reps))

    def by_bags(torch: ModuleType, grad: Array) -> Array:
        return _bags(torch, rows_of_each_bag(torch, grad.device), grad.view(-1, shape[-1])).view(shape)

    peers = _everywhere(axis_by_axis) | {"torch": backward, "torch sums": axis_by_axis, "torch bags": by_bags}
    return Workload(
        "tile_grad", (grad,), functools.partial(ro.tile_grad, shape=shape, reps=reps), peers, True
    )


def _through_blas(product: Spelling) -> Spelling:
    """NumPy has no 16-bit product worth timing, so it widens to float32."""

    def spelling(_: ModuleType, a: np.ndarray, b: np.ndarray) -> Array:
        wide = np.promote_types(a.dtype, np.float32)
        return product(a.astype(wide, copy=False), b.astype(wide, copy=False)).astype(a.dtype, copy=False)

    return spelling


def matmul(a: np.ndarray, b: np.ndarray) -> Workload:
    """The operands are matrices, or batches of them along one axis."""
    peers: dict[str, Spelling] = dict.fromkeys(("torch", "jax"), lambda _, a, b: a @ b)
    return Workload(
        "matmul",
        (a, b),
        ro.matmul,
        peers | {"numpy": _through_blas(np.matmul)},
        sums=True,
        reusing={"torch": lambda torch, out, a, b: torch.matmul(a, b, out=out)},
        cuts=((-2, None, -2), (None, -1, -1), *[(0, 0, 0)] * (a.ndim - 2)),
        products=a.size * b.shape[-1],
    )


def vecdot(a: np.ndarray, b: np.ndarray) -> Workload:
    peers: dict[str, Spelling] = {
        "numpy": _through_blas(np.vecdot),
        "torch": lambda torch, a, b: torch.linalg.vecdot(a, b),
        "torch bmm": lambda _, a, b: (a[:, None] @ b[:, None].mT).view(-1),
        "jax": lambda jax, a, b: jax.numpy.vecdot(a, b),
        "jax sum": lambda _, a, b: (a * b).sum(-1),
    }
    return Workload("vecdot", (a, b), ro.vecdot, peers, sums=True, cuts=((0, 0, 0),), products=a.size)
