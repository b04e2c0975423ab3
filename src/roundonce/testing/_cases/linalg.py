"""The cases of linear algebra. They are tiny, since every row of a matrix takes several plans."""

from roundonce._ops.linalg import Linalg
from roundonce.testing._cases.functions import sixteenths
from roundonce.testing._cases.record import Form, Record, internal
from roundonce.testing._generator import Case, CaseGenerator

_linalg = internal(Linalg)


def _routine(make: CaseGenerator) -> Case:
    batch, rows, columns = make.pick([(), (2,), (2, 2), (0,)]), make.pick([1, 2, 3]), make.pick([0, 1, 2, 3])
    flags = tuple([float(make.pick([0, 1])) for _ in range(2)])
    routine, shapes, options = make.pick(
        [
            ("substitute", [(rows, columns), (rows, rows)], flags),
            ("cholesky", [(rows, rows)], ()),
            ("lu", [(rows, columns)], flags[:1]),
            ("qr", [(rows, columns)], (float(rows),)),
            ("eigh", [(2, 2)], flags[:1]),
            ("svd", [(rows, 1)], flags),
            ("cross", [(1, 3), (1, 3)], ()),
        ]
    )
    return Case(_linalg, (tuple([make.data((*batch, *each)) for each in shapes]), routine, options), {})


_LOWER = Form(_linalg, lambda x, _: ((x,), "triangles", (1.0, 1.0, 0.0, 0.0)), data=sixteenths)

RECORDS = [Record("linalg", _routine, [_LOWER], only=["float32", "float64"], has_meaning=False)]
