"""Every operator's cases, by its name."""

from collections.abc import Callable

from roundonce.names import OPERATORS
from roundonce.testing import _dense_cases, _indexed_cases
from roundonce.testing._maker import Case, Maker

DRAWN: dict[str, Callable[[Maker], Case]] = {
    name: function
    for module in (_dense_cases, _indexed_cases)
    for name, function in vars(module).items()
    if name in OPERATORS
}
