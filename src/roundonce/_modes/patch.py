"""Which calls a `patch` takes, by its flags."""

from collections.abc import Iterable
from typing import NamedTuple

_HALVES = frozenset(["bfloat16", "float16"])
_NARROW = _HALVES | {"float32"}


class Coverage(NamedTuple):
    float32: bool
    matmul: bool

    @classmethod
    def of(cls, **flags: bool) -> "Coverage":
        for name, flag in flags.items():
            if not isinstance(flag, bool):
                raise TypeError(f"{name} must be True or False, not {flag!r}")
        return cls(**flags)

    def takes(self, types: Iterable[str], is_sum: bool = True, is_product: bool = False) -> bool:
        """The types are those of the call's operands and its result."""
        if is_product and self.matmul:
            return not _NARROW.isdisjoint(types)
        return is_sum and not (_NARROW if self.float32 else _HALVES).isdisjoint(types)

    def __str__(self) -> str:
        return f"patch({', '.join(f'{name}=True' for name, flag in self._asdict().items() if flag)})"
