"""The cases of the layers, and of their gradients. The audit holds stock layers to float64."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from roundonce import nn
from roundonce._ops.layers.activations import ActivationGrad
from roundonce._ops.layers.attention import AttentionGrad
from roundonce._ops.layers.channels import ChannelNorm, ChannelNormGrad, ChannelStatistics
from roundonce._ops.layers.dropping import DroppingAttention, DroppingAttentionGrad
from roundonce._ops.layers.labels import NllLoss, NllLossGrad, TotalWeight
from roundonce._ops.layers.lengths import renorm, vector_norm, weight_norm
from roundonce._ops.layers.losses import CrossEntropyGrad
from roundonce._ops.layers.norms import NormGrad
from roundonce._ops.layers.rowwise import Rowwise, rowwise
from roundonce._ops.layers.softmax import SoftmaxGrad
from roundonce.testing._cases.derived import gradient_record
from roundonce.testing._cases.functions import sixteenths
from roundonce.testing._cases.record import Form, Record, internal
from roundonce.testing._data import FLOATS, Array
from roundonce.testing._generator import Case, CaseGenerator

_SOFTMAXES = ["softmax", "log_softmax", "logsumexp"]


def _rows(make: CaseGenerator, is_masked: bool = False) -> Array:
    make.at_most(200)
    x = make.data(make.shape(make.pick([1, 2, 2, 3])))
    return (
        make.arrange(np.where(make.mask(x.shape), x, np.array(-np.inf).astype(x.dtype))) if is_masked else x
    )


def _along_axis(name: str, make: CaseGenerator) -> Case:
    x = _rows(make, make.pick([False, True]))
    keywords = {"keepdims": make.pick([False, True])} if name == "logsumexp" else {}
    return Case(getattr(nn, name), (x, make.pick([-1, *range(x.ndim)])), keywords)


def _norm(name: str, make: CaseGenerator) -> Case:
    x = _rows(make)
    weights = [make.pick([None, *[make.data(x.shape[-1:], make.narrow_type())] * 3]) for _ in range(2)]
    return Case(
        getattr(nn, name), (x, *weights[: 1 + (name == "layer_norm")]), {"eps": make.pick([1e-5, 0.3, 0])}
    )


def _activation(name: str, make: CaseGenerator) -> Case:
    return Case(
        getattr(nn, name),
        (_rows(make),),
        {"approximate": make.pick(["none", "tanh"])} if name == "gelu" else {},
    )


def _cross_entropy(name: str, make: CaseGenerator) -> Case:
    while (logits := _rows(make, make.pick([False, False, True]))).shape[-1] == 0:
        pass
    keywords = {
        "ignore_index": make.pick([-100, 0]),
        "label_smoothing": make.pick([0, 0, 0.1]),
        "reduction": make.pick(["mean", "sum", "none"]),
    }
    return Case(nn.cross_entropy, (logits, make.ids(logits.shape[:-1], logits.shape[-1])), keywords)


def _attention(name: str, make: CaseGenerator) -> Case:
    make.at_most(100)
    heads, rows, columns, width, value_width = make.shape(5)
    sharers = make.pick([1, 1, 2] if heads > 1 else [1])
    batch = make.pick([(), (heads,), (heads,), (2, heads)])
    own = (*batch[:-1], heads * sharers) if batch else ()
    query, shared = make.data((*own, rows, width)), make.pick([batch, batch, batch[1:]])
    key, value = (make.data((*shared, columns, each), make.narrow_type()) for each in (width, value_width))
    seen = make.mask(make.broadcastable((*own, rows, columns)))
    mask = make.pick([None, seen, np.where(seen, make.data(seen.shape, "float32"), np.float32(-np.inf))])
    keywords = {"mask": mask, "causal": make.pick([False, True]), "scale": make.pick([None, 0.3])}
    return Case(nn.attention, (query, key, value), keywords)


_dropping_attention = internal(DroppingAttention)


def _with_dropout(make: CaseGenerator) -> Case:
    _, (query, key, value), keywords, _ = _attention("attention", make)
    kept = make.mask((*query.shape[:-1], key.shape[-2]))
    # Each kind of mask is a kernel of its own, and attention's cases go through them all.
    fields = query, key, value, None, keywords["causal"], keywords["scale"], kept, make.pick([1.25, 1 / 0.9])
    return Case(_dropping_attention, fields, {})


_statistics, _channel_norm, _rowwise = map(internal, (ChannelStatistics, ChannelNorm, Rowwise))
_nll_loss, _total_weight = internal(NllLoss), internal(TotalWeight)


def _channels(make: CaseGenerator) -> tuple[Array, int]:
    make.at_most(100)
    (batch, channels, *others), groups = make.shape(make.pick([2, 3, 4])), make.pick([0, 0, 1, 2])
    return make.data((batch, channels * (groups or 1), *others)), groups


def _of_channels(make: CaseGenerator) -> Case:
    x, groups = _channels(make)
    weight, bias = (make.data(x.shape[1:2], make.narrow_type()) for _ in range(2))
    mean, rest, factor = (
        make.data((len(x), groups) if groups else x.shape[1:2], "float32") for _ in range(3)
    )
    # Each choice of what is absent is a kernel of its own.
    fields = make.pick(
        [(weight, bias, mean, rest, factor, groups, 0.3), (None, None, mean, None, factor, groups, None)]
    )
    return Case(_channel_norm, (x, *fields), {})


def _of_rows(make: CaseGenerator) -> Case:
    x = _rows(make)
    axes = make.pick([[0], [x.ndim - 1], range(x.ndim), range(0, x.ndim, 2)])
    size = make.data(tuple([1 if axis in axes else extent for axis, extent in enumerate(x.shape)]))
    softmax = rowwise("softmax", axes, {"x": x}).pulled("x", make.data(x.shape))
    operation = make.pick(
        [
            vector_norm(x, make.pick([1, 3]), axes, make.narrow_type()),
            renorm(x, math.inf, axes, 1),
            weight_norm(x, size, axes).pulled("size", make.data(x.shape)),
            softmax.replace(operands=(*softmax.operands, make.data(x.shape)), roles=(*softmax.roles, "~x")),
        ]
    )
    return Case(_rowwise, tuple(vars(operation).values()), {})


def _of_labels(has_reduction: bool, make: CaseGenerator) -> Case:
    while 0 in (x := _rows(make)).shape[:1] + x.shape[-1:]:
        pass
    axis = make.pick([0, x.ndim - 1]) if has_reduction else x.ndim - 1
    labels = make.ids(x.shape[:axis] + x.shape[axis + 1 :], x.shape[axis])
    fields = (
        x,
        labels,
        make.pick([None, make.data((x.shape[axis],))]),
        axis,
        make.pick([-100, 0]),
        x.dtype.name,
    )
    if has_reduction:
        return Case(_nll_loss, (*fields, make.pick(["none", "mean", "sum"])), {})
    return Case(_total_weight, fields, {})


def _private(
    function: Callable[..., Any],
    draw: Callable[[CaseGenerator], Case],
    arguments: Callable[[Array, Array], tuple[Any, ...]],
) -> Record:
    form = Form(function, arguments, data=sixteenths)
    return Record(function.__name__, draw, [form], only=FLOATS, has_meaning=False)


def _log_total(x: Array) -> Array:
    return np.asarray(np.logaddexp.reduce(x, 0))


def _over_root(x: Array, eps: float) -> Array:
    return np.asarray(x / np.sqrt((x * x).mean(0) + eps)).T


def _record(
    name: str,
    draw: Callable[[str, CaseGenerator], Case],
    arguments: Callable[[Array, Array], tuple[Any, ...]],
    meaning: Callable[[Array], Array],
    example: Callable[[Any, Any], tuple[Any, ...]],
    **stock: str,
) -> Record:
    function = getattr(nn, name)
    spellings = {
        each: call if call.startswith(each) else f"{each}.nn{'.functional' * (each != 'jax')}.{name}({call})"
        for each, call in stock.items()
    }
    form = Form(function, arguments, spellings, data=sixteenths, meaning=meaning)
    return Record(
        name,
        functools.partial(draw, name),
        [form],
        lambda x, ids: function(*example(x, ids)),
        has_meaning=False,
    )


def _first_axis(x: Any, ids: Any) -> tuple[Any, ...]:
    return x, 0


def _alone(x: Any, ids: Any) -> tuple[Any, ...]:
    return (x,)


_ALONG = dict.fromkeys(["torch", "jax", "paddle"], "x, 0")
_LAYERS = [
    _record("softmax", _along_axis, _first_axis, lambda x: np.exp(x - _log_total(x)), _alone, **_ALONG),
    _record("log_softmax", _along_axis, _first_axis, lambda x: x - _log_total(x), _alone, **_ALONG),
    _record(
        "logsumexp",
        _along_axis,
        _first_axis,
        _log_total,
        _alone,
        torch="torch.logsumexp(x, 0)",
        jax="x, 0",
        paddle="paddle.logsumexp(x, 0)",
    ),
    _record(
        "layer_norm",
        _norm,
        lambda x, _: (x.T,),
        lambda x: _over_root(x - x.mean(0), 1e-5),
        lambda x, _: (x, x[0], x[1]),
        torch="columns, [len(x)]",
        paddle="columns, len(x)",
    ),
    _record(
        "rms_norm",
        _norm,
        lambda x, _: (x.T,),
        lambda x: _over_root(x, 1e-6),
        lambda x, _: (x, x[0]),
        torch="columns, [len(x)], eps=1e-6",
    ),
    _record(
        "gelu",
        _activation,
        _alone,
        lambda x: x * np.vectorize(math.erfc)(-x / math.sqrt(2)) / 2,
        _alone,
        torch="x",
        jax="x, False",
        paddle="x",
    ),
    _record(
        "silu", _activation, _alone, lambda x: x / (1 + np.exp(-x)), _alone, torch="x", jax="x", paddle="x"
    ),
    _record(
        "cross_entropy",
        _cross_entropy,
        lambda x, ids: (x, ids),
        lambda x: np.asarray((_log_total(x.T) - x[:, 0]).mean()),
        lambda x, ids: (x, ids),
        torch="x, cells[:, 0]",
        paddle="x, cells[:, 0]",
    ),
    _record(
        "attention",
        _attention,
        lambda x, _: (x[:1].copy(), x, x),
        lambda x: np.exp((scores := x @ x[0] / math.sqrt(x.shape[1])) - _log_total(scores))[None] @ x,
        lambda x, _: (x, x, x),
        torch="torch.nn.functional.scaled_dot_product_attention(first, x, x)",
    ),
]
_DROPPING = Form(
    _dropping_attention,
    lambda x, _: (x[:1].copy(), x, x, None, False, None, np.arange(len(x)) % 3 > 0, 1.5),
    data=sixteenths,
)
_LAYERS.append(Record("dropping_attention", _with_dropout, [_DROPPING], has_meaning=False))
_LAYERS += [
    _private(
        _statistics, lambda make: Case(_statistics, (*_channels(make), 0.3), {}), lambda x, _: (x, 0, 1e-5)
    ),
    _private(_channel_norm, _of_channels, lambda x, _: (x, x[0], x[0], x[0], x[0], x[0], 0, 1e-5)),
    _private(_rowwise, _of_rows, lambda x, _: tuple(vars(vector_norm(x, 1, [0], x.dtype.name)).values())),
    _private(
        _nll_loss,
        functools.partial(_of_labels, True),
        lambda x, ids: (x, ids, None, 1, -100, x.dtype.name, "mean"),
    ),
    _private(
        _total_weight,
        functools.partial(_of_labels, False),
        lambda x, ids: (x, ids, x[0], 1, -100, x.dtype.name),
    ),
]
_BY_NAME = {record.name: record for record in _LAYERS}


def _gradient(rules: Any, *names: str) -> Record:
    return gradient_record(
        rules, lambda make: _BY_NAME[make.pick(names)].draw(make), _BY_NAME[names[0]].forms
    )


RECORDS = [
    *_LAYERS,
    _gradient(SoftmaxGrad, *_SOFTMAXES),
    _gradient(NormGrad, "layer_norm", "rms_norm"),
    _gradient(ActivationGrad, "gelu", "silu"),
    _gradient(CrossEntropyGrad, "cross_entropy"),
    _gradient(ChannelNormGrad, "channel_norm"),
    _gradient(NllLossGrad, "nll_loss"),
    _gradient(AttentionGrad, "attention"),
    _gradient(DroppingAttentionGrad, "dropping_attention"),
]
