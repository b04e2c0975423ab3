"""Random numbers. Each call takes one key from PyTorch's CPU generator, and counts elements in C order."""

import math
from functools import partial
from typing import Any

import torch
from torch import Generator, Tensor

from roundonce._arrays.torch_private import reshape_without_base
from roundonce._core.arguments import Shape
from roundonce._core.dtypes import BY_NAME
from roundonce._modes.lowering import require
from roundonce._ops.base.running import run
from roundonce._ops.draws import FIXED_TYPES, RARE, Draw, steps_type
from roundonce._ops.scans import Cumsum
from roundonce.torch._table.casts import converted
from roundonce.torch._table.entries import kernels
from roundonce.torch._table.operands import (
    FLOATS,
    INTEGERS,
    Operand,
    float_name,
    fused,
    narrow_name,
    number,
    placed,
)
from roundonce.torch._table.ordering import largest_first
from roundonce.torch._table.routing import composed

_LOWEST, _HIGHEST = -(2**63), 2**63 - 1
_WIDE_RANGE = 2**33  # in a narrower one, a remainder favours no number by more than 2**-30


def _is_capturing(device: torch.device) -> bool:
    ask = device.type != "cpu" and getattr(
        getattr(torch, device.type, None), "is_current_stream_capturing", None
    )
    return bool(ask and ask())


def _next_key(device: torch.device, generator: Generator | None) -> Tensor:
    """Two outputs of the Mersenne Twister, which are the same on every machine."""
    require(generator is None or generator.device.type == "cpu", "the generator must be a CPU's")
    require(not _is_capturing(device), "a captured graph would repeat its numbers, so draw them outside it")
    return torch.empty((), dtype=torch.int64, device="cpu").random_(_LOWEST, None, generator=generator)


def drawn(
    distribution: str,
    parameters: tuple[Operand, ...],
    shape: Shape,
    device: torch.device,
    generator: Generator | Tensor | None = None,
    dtype: torch.dtype = torch.float32,
    out: Tensor | None = None,
) -> Tensor:
    """`out` is filled if that takes no copy. A call that draws more than once gives a key for `generator`."""
    name = FIXED_TYPES.get(distribution) or float_name(dtype)
    key = generator if isinstance(generator, Tensor) else _next_key(device, generator)
    working, arrays = getattr(torch, steps_type(distribution, name).name), []
    for place, each in enumerate(parameters):
        array = placed(each, device) if isinstance(each, Tensor) else number(each, device, place, working)
        arrays.append(array.expand(shape).reshape(-1) if array.ndim else array)
    draw = Draw(tuple(arrays), placed(key, device), math.prod(shape), distribution, name)
    if out is not None and out.is_contiguous():
        run(draw, out.view(-1))
        return out
    # A view would pass its base on to autograd.
    return reshape_without_base(run(draw), shape)  # type: ignore[no-any-return]


def _parts(x: Tensor) -> Tensor:
    """Only its shape, type and device matter."""
    return torch.view_as_real(x.new_empty(()).expand(x.shape))


def _uniform(x: Tensor, low: float = 0, high: float = 1, *, generator: Any = None, out: Any = None) -> Tensor:
    if x.is_complex():
        return torch.view_as_complex(_uniform(_parts(x), low, high, generator=generator))
    require(x.dtype in FLOATS and low <= high <= low + torch.finfo(x.dtype).max, "the range is not valid")
    # Rounding must not reach the open end of the range.
    ends = torch.tensor([high, low], dtype=torch.promote_types(x.dtype, torch.float32), device="cpu").to(
        x.dtype
    )
    top = ends[0].nextafter(ends[1]).item()
    return drawn("uniform", (low, high - low, top), x.shape, x.device, generator, x.dtype, out)


def _normal(x: Tensor, mean: float = 0, std: float = 1, *, generator: Any = None, out: Any = None) -> Tensor:
    require(std >= 0, "std is negative")
    if x.is_complex():  # the parts share the variance
        return torch.view_as_complex(_normal(_parts(x), mean, std * math.sqrt(0.5), generator=generator))
    return drawn("normal", (mean, std), x.shape, x.device, generator, x.dtype, out)


def _normal_about(mean: Operand, std: Operand = 1, *, generator: Generator | None = None) -> Tensor:
    require((torch.as_tensor(std) >= 0).all(), "std is negative")
    tensors = [each for each in (mean, std) if isinstance(each, Tensor)]
    shape = torch.broadcast_shapes(*[each.shape for each in tensors])  # type: ignore[no-untyped-call]
    working = torch.promote_types(tensors[0].dtype, torch.float32)
    noise = drawn("normal", (0, 1), shape, tensors[0].device, generator, working)
    return fused("add", tensors[0].dtype, mean, noise, std)


def _exponential(x: Tensor, rate: float = 1, *, generator: Any = None, out: Tensor | None = None) -> Tensor:
    require(rate > 0, "the rate is not positive")
    return drawn("exponential", (rate,), x.shape, x.device, generator, x.dtype, out)


def _bernoulli(x: Tensor, p: Operand | None = None, *, generator: Generator | None = None) -> Tensor:
    p = x if p is None else p
    if not isinstance(p, Tensor):
        require(0 <= p <= 1, "p is not a probability")
        if not 0 < p < RARE:
            return drawn("bernoulli", (p,), x.shape, x.device, generator).to(x.dtype)
        p = number(p, x.device, 0)
    key = _next_key(x.device, generator)
    require(p.dtype in FLOATS and ((p >= 0) & (p <= 1)).all(), "p is not a probability")
    require(torch.broadcast_shapes(p.shape, x.shape) == x.shape, "p does not fit")  # type: ignore[no-untyped-call]
    return drawn("fine_bernoulli", (p.float(),), x.shape, x.device, key).to(x.dtype)


def _spread_about(
    name: str, x: Tensor, middle: float | None = None, width: float | None = None, *, generator: Any = None
) -> Tensor:
    defaults = (1, 2) if name == "log_normal" else (0, 1)
    middle, width = defaults[0] if middle is None else middle, defaults[1] if width is None else width
    require(width > 0, "the scale is not positive")
    return drawn(name, (middle, width), x.shape, x.device, generator, x.dtype)


def _geometric(x: Tensor, p: float, *, generator: Generator | None = None) -> Tensor:
    require(0 < p < 1 and x.dtype is not torch.bool, "p is not strictly between 0 and 1")
    dtype = torch.float64 if x.dtype in INTEGERS else x.dtype
    return converted(drawn("geometric", (p,), x.shape, x.device, generator, dtype), x.dtype)


def _gamma(shapes: Tensor, generator: Generator | None = None) -> Tensor:
    float_name(shapes.dtype)
    least = torch.finfo(shapes.dtype).tiny
    return drawn("gamma", (shapes, least), shapes.shape, shapes.device, generator, shapes.dtype)


@composed
def _dirichlet(shapes: Tensor, generator: Generator | None = None) -> Tensor:
    """The gamma variables of small shapes might all underflow, so it takes their logarithms."""
    float_name(shapes.dtype)
    logarithms = drawn("log_gamma", (shapes,), shapes.shape, shapes.device, generator, torch.float64)
    limits = torch.finfo(shapes.dtype)
    return logarithms.softmax(-1).clamp(limits.tiny, 1 - limits.eps / 2).to(shapes.dtype)


def _poisson(rates: Tensor, generator: Generator | None = None) -> Tensor:
    require(rates.dtype in FLOATS and (rates >= 0).all(), "a rate is negative, or no float")
    return drawn("poisson", (rates,), rates.shape, rates.device, generator, rates.dtype)


def _binomial(counts: Tensor, p: Tensor, generator: Generator | None = None) -> Tensor:
    float_name(counts.dtype, p)
    require(torch.broadcast_shapes(counts.shape, p.shape) == counts.shape, "p does not fit")  # type: ignore[no-untyped-call]
    return drawn("binomial", (counts, p), counts.shape, counts.device, generator, counts.dtype)


def _evenly_below(count: int, like: Tensor, generator: Generator | None) -> Tensor:
    """Return unsigned numbers in int64. Bits past the last whole multiple of `count` are drawn again."""
    key, span = _next_key(like.device, generator), 2**63 if count <= 2**63 else 2**64
    last = span - span % count - 1

    def draw(shape: Shape) -> Tensor:
        bits = drawn("bits", (0,), shape, like.device, key)
        bits = bits & _HIGHEST if span == 2**63 else bits
        if count < _WIDE_RANGE or last == span - 1:
            return bits
        is_past = (bits ^ _LOWEST) > last + _LOWEST  # as unsigned
        if again := int(is_past.count_nonzero()):
            key.add_(1)
            bits = bits.masked_scatter(is_past, draw((again,)))
        return bits

    bits = draw(like.shape)
    return bits % count if count < 2**63 else bits


def _integers(x: Tensor, *bounds: int | None, generator: Generator | None = None) -> Tensor:
    """The bounds are none, the open upper one, or both. A missing upper one is the type's."""
    if x.dtype in FLOATS:
        most = 2 ** BY_NAME[FLOATS[x.dtype]].precision
        least = -most
    else:
        require(x.dtype in INTEGERS - {torch.uint64}, "it is covered in real types that int64 holds")
        least, most = (
            (0, 1) if x.dtype is torch.bool else (torch.iinfo(x.dtype).min, torch.iinfo(x.dtype).max)
        )
    low, high = (0, None, *bounds)[-2:] if len(bounds) != 1 else (0, bounds[0])
    low, high = low or 0, most + 1 if high is None else high
    require(least <= low < high <= most + 1, "the type does not hold the range")
    return (_evenly_below(high - low, x, generator) + low).to(x.dtype)  # the sum may wrap


def _permutation(count: int, *, generator: Generator | None = None, like: Tensor) -> Tensor:
    require(count >= 0, "n is negative")
    order = drawn("bits", (0,), (count,), like.device, generator).argsort(stable=True)
    require(
        like.dtype is torch.int64 or order.to(like.dtype).long().equal(order), "n is too large for the type"
    )
    return order.to(like.dtype)


def _ranks(p: Tensor, waits: Tensor) -> Tensor:
    """Return integers in the order that `p / waits` would have, if its exponent had no limits."""
    fractions, exponents = torch.frexp(p)
    ranks = (fractions / waits).double().view(torch.int64) - 1023 * 2**52 + exponents.long() * 2**52
    return ranks.masked_fill(p == 0, _LOWEST)


def _multinomial(
    p: Tensor, count: int, replacement: bool = False, *, generator: Any = None, like: Any = None
) -> Tensor:
    require(like is None or like.dtype is torch.int64, "out does not hold int64")
    require(p.dtype in FLOATS and p.ndim in (1, 2) and p.shape[-1], "the weights are not rows of floats")
    require(count > 0 and (replacement or count <= p.shape[-1]), "there cannot be that many samples")
    require(((p >= 0) & (p < math.inf)).all() and p.any(-1).all(), "the weights are no distribution")
    if replacement and count > 1:
        totals = run(Cumsum(p, p.ndim - 1, "float64", False))
        if (overflows := totals[..., -1:].isinf()).any():
            totals = run(Cumsum(torch.where(overflows, p * 2.0**-64, p), p.ndim - 1, "float64", False))
        units = _uniform(totals.new_empty((*p.shape[:-1], count)), generator=generator)
        return torch.searchsorted(totals / totals[..., -1:].clone(), units, right=True)
    # The first of independent exponential waits to end, each at its weight's rate.
    waits = drawn("exponential", (1,), p.shape, p.device, generator)
    p = p if p.dtype is torch.float64 else p.float()
    speeds = p / waits
    picks = largest_first(speeds, count)
    picked = speeds.gather(-1, picks)
    if ((picked > torch.finfo(p.dtype).tiny) & (picked < math.inf)).all():
        return picks
    return _ranks(p, waits).argsort(dim=-1, descending=True, stable=True)[..., :count].contiguous()


def dropout_mask(p: float, shape: Shape, device: torch.device) -> tuple[Tensor, float]:
    """Return what is kept, and its factor."""
    require(0 <= p <= 1, "p is not a probability")
    return drawn("bernoulli", (1 - p,), shape, device), 1 / (1 - p) if p < 1 else 0.0


def _dropout(x: Tensor, p: float, train: bool | None) -> tuple[Tensor, Tensor] | None:
    if train is False:
        return None  # a copy
    narrow_name(x.dtype)
    kept, boost = dropout_mask(p, x.shape, x.device)
    return fused("dropout", x.dtype, x, kept, boost), kept


TABLE = kernels(
    {
        "uniform": _uniform,
        "normal_": _normal,
        "normal": _normal_about,
        "exponential": _exponential,
        "bernoulli_": lambda x, p=0.5, generator=None: _bernoulli(x, p, generator=generator),
        "bernoulli.float_out": lambda x, p=0.5, generator=None: _bernoulli(x, p, generator=generator),
        "bernoulli": _bernoulli,
        **{name: partial(_spread_about, name) for name in ("cauchy", "log_normal")},
        "geometric": _geometric,
        "_standard_gamma": _gamma,
        "_standard_gamma_grad": lambda shapes, x: fused("gamma_slope", x.dtype, shapes, x),
        "_sample_dirichlet": _dirichlet,
        "_dirichlet_grad": lambda x, shapes, totals: fused("dirichlet_slope", x.dtype, x, shapes, totals),
        "poisson": _poisson,
        "binomial": _binomial,
        "random": _integers,
        "randperm": _permutation,
        "multinomial": _multinomial,
        "native_dropout": _dropout,
        "native_dropout_backward": lambda grad, kept, boost: fused("dropout", grad.dtype, grad, kept, boost),
    }
)
