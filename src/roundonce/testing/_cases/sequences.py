"""The cases of the Fourier transform, the CTC loss and the recurrent gates."""

from typing import Any

import numpy as np

from roundonce._ops.ctc import CtcLoss, CtcLossGrad
from roundonce._ops.fourier import Fourier
from roundonce._ops.gates import Gates
from roundonce.testing._cases.functions import sixteenths
from roundonce.testing._cases.record import Form, Record, internal
from roundonce.testing._data import FLOATS, Array
from roundonce.testing._generator import Case, CaseGenerator

_fourier, _ctc_loss, _ctc_loss_grad = internal(Fourier), internal(CtcLoss), internal(CtcLossGrad)
_gates = internal(Gates)


def _transform(make: CaseGenerator) -> Case:
    length = make.pick([1, 2, 3, 5, 8, 12, 34])
    given, count = (make.pick([length, length // 2 + 1]) for _ in range(2))
    x = make.data((make.pick([0, 1, 1, 2, 3]), given, make.pick([1, 2])))
    flags = make.pick([False, True]), make.pick([False, True])
    return Case(_fourier, (x, length, count, *flags, make.pick([1.0, 3.0]), make.dtype), {})


def _alignment(make: CaseGenerator) -> Case:
    times, rows, classes, states = make.pick([0, 1, 3, 4]), make.pick([0, 1, 3]), 3, make.pick([1, 3, 5])
    ids = make.ids((rows, states), classes), make.ids(rows, times + 1), make.ids(rows, states)
    return Case(_ctc_loss, (make.data((times, rows, classes)), *ids, make.pick([False, True])), {})


def _pull(make: CaseGenerator) -> Case:
    fields = _alignment(make).args
    return Case(_ctc_loss_grad, (*fields, make.data(fields[0].shape[1:2])), {})


def _cell(make: CaseGenerator) -> Case:
    rows, width, is_lstm = make.pick([0, 1, 3]), make.pick([1, 9]), make.pick([False, True])
    given, held = (make.data((rows, (3 + is_lstm) * width)) for _ in range(2))
    return Case(_gates, (given, held, make.data((rows, width)), is_lstm), {})


def _blanks(x: Array, _: Array) -> tuple[Any, ...]:
    """Each column's first rows are the scores of an empty target."""
    zeros = np.zeros(x.shape[1], np.int64)
    return x[:3, :, None], zeros[:, None], zeros + 3, zeros, False


_PAIRS = Form(
    _fourier, lambda x, _: (x[:2].T[..., None], 4, 3, True, False, 1.0, x.dtype.name), data=sixteenths
)
_SILENCE = Form(_ctc_loss, _blanks, data=sixteenths)
_SILENCE_GRAD = Form(_ctc_loss_grad, lambda x, ids: (*_blanks(x, ids), x[0].copy()), data=sixteenths)
_GRU = Form(_gates, lambda x, _: (np.tile(x[:2], 3), np.tile(x[:2], 3), x[:2], False), data=sixteenths)

RECORDS = [
    Record("gates", _cell, [_GRU], only=("bfloat16", "float16", "float32"), has_meaning=False),
    Record("fourier", _transform, [_PAIRS], only=FLOATS, has_meaning=False),
    Record("ctc_loss", _alignment, [_SILENCE], only=FLOATS, has_meaning=False),
    Record("ctc_loss_grad", _pull, [_SILENCE_GRAD], only=FLOATS, has_meaning=False),
]
