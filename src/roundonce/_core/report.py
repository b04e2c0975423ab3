"""The rows of what a `watch` has found. Users' pickles name them here."""

from typing import NamedTuple

from roundonce._core.arguments import Shape


class Row(NamedTuple):
    """The worst of the calls that share an operator, a type, shapes and a place."""

    operator: str
    dtype: object  # the framework's own
    terms_shape: Shape
    result_shape: Shape
    module: str
    line: str
    node: str
    error: float
    one_rounding: float
    calls: int

    @property
    def against(self) -> str:
        """What the errors are measured from."""
        return "exact"


class Float64Row(Row):
    """A row whose errors are measured from the same call in float64."""

    @property
    def against(self) -> str:
        return "float64"


class Unchecked(NamedTuple):
    operator: str
    reason: str
    module: str
    line: str
    node: str
    calls: int
