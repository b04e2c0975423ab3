"""Recurrent cells, in the steps that PyTorch takes on the CPU. On a GPU it would call a fused kernel."""

from functools import partial
from typing import Any

from torch import Tensor
from torch.nn.functional import linear

from roundonce._arrays.torch_private import call_kernel, dispatch_key
from roundonce._modes.lowering import UncoveredError
from roundonce.torch import _operators
from roundonce.torch._table.entries import whole
from roundonce.torch._table.routing import composed


def _check(gates: int, x: Tensor, states: list[Tensor], w_ih: Tensor, w_hh: Tensor) -> None:
    if not x.ndim == w_ih.ndim == w_hh.ndim == 2 or x.shape[1] != w_ih.shape[1]:
        raise UncoveredError("the weights do not fit the input")
    width = w_hh.shape[1]
    if any(each.shape != (len(x), width) for each in states) or not len(w_ih) == len(w_hh) == gates * width:
        raise UncoveredError("the weights do not fit the hidden state")


def _lstm(
    x: Tensor,
    states: list[Tensor],
    w_ih: Tensor,
    w_hh: Tensor,
    b_ih: Tensor | None = None,
    b_hh: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    _check(4, x, states, w_ih, w_hh)
    hidden, memory = states
    gates = linear(hidden, w_hh, b_hh) + linear(x, w_ih, b_ih)
    admit, keep, news, emit = gates.chunk(4, 1)
    admit, keep, news, emit = admit.sigmoid(), keep.sigmoid(), news.tanh(), emit.sigmoid()
    memory = keep * memory + admit * news
    return emit * memory.tanh(), memory


def _gru(
    x: Tensor,
    hidden: Tensor,
    w_ih: Tensor,
    w_hh: Tensor,
    b_ih: Tensor | None = None,
    b_hh: Tensor | None = None,
) -> Tensor:
    _check(3, x, [hidden], w_ih, w_hh)
    given, held = linear(x, w_ih, b_ih).chunk(3, 1), linear(hidden, w_hh, b_hh).chunk(3, 1)
    reset, keep = (held[0] + given[0]).sigmoid(), (held[1] + given[1]).sigmoid()
    news = (given[2] + held[2] * reset).tanh()
    return (hidden - news) * keep + news


def _on_the_cpu(name: str, x: Tensor, *args: Any) -> Any:
    """The CPU projects a whole sequence at once, and so rounds fewer sums of the weights' gradients."""
    if not x.is_cpu:
        raise UncoveredError("a whole sequence is covered on the CPU alone: loop over an RNNCell")
    return call_kernel(_operators.operator(f"aten::{name}"), dispatch_key(_operators.COMPOSITE), x, *args)


_SEQUENCES = ("rnn_tanh.input", "rnn_tanh.data", "rnn_relu.input", "rnn_relu.data")
TABLE = whole(
    {
        **{name: composed(partial(_on_the_cpu, name)) for name in _SEQUENCES},
        "lstm_cell": composed(_lstm),
        "gru_cell": composed(_gru),
    }
)
