"""Back ends from other packages: finding them by their entry points, and checking what they declare."""

import importlib.metadata
from collections.abc import Callable, Collection, Mapping

from roundonce._core.dtypes import BY_NAME, DType
from roundonce._dispatch.names import type_named
from roundonce._dispatch.plugins.protocol import PROTOCOL

GROUP = "roundonce.backends"
PRIMITIVES = ("convert", "gather", "reduce", "scatter", "matmul")
# Every plug-in of this protocol must expect these in any buffer. It meets others only if it names them.
_EXPECTED_TYPES = [
    "bfloat16",
    "float16",
    "float32",
    "float64",
    "int8",
    "uint8",
    "int16",
    "int32",
    "int64",
    "bool",
]


def _strings(listed: object, what: str) -> list[str]:
    if (
        isinstance(listed, Collection)
        and not isinstance(listed, str)
        and all(isinstance(x, str) for x in listed)
    ):
        return list(listed)
    raise TypeError(f"{what} must be a list of names, not {listed!r}")


class Plugin:
    """What a plug-in's module declares."""

    def __init__(self, name: str, module: object) -> None:
        self.name = name
        if (version := getattr(module, "PROTOCOL", None)) != PROTOCOL:
            raise ValueError(f"its PROTOCOL is {version!r}, but this roundonce speaks protocol {PROTOCOL}")
        if not isinstance(claims := getattr(module, "TYPES", None), Mapping):
            raise TypeError('it needs TYPES, such as {"reduce": ["float16"]}')
        self.devices = _strings(getattr(module, "DEVICES", ["cpu"]), "DEVICES")
        self._kernels: dict[str, Callable[[object], object]] = {}
        self._types: dict[str, frozenset[DType]] = {}
        for primitive, listed in claims.items():
            if primitive not in PRIMITIVES:
                raise ValueError(f"TYPES names {primitive!r}, but the primitives are {', '.join(PRIMITIVES)}")
            if not callable(getattr(module, primitive, None)):
                raise TypeError(f"TYPES names {primitive}, but there is no function of that name")
            self._kernels[primitive] = getattr(module, primitive)
            names = _strings(listed, f"TYPES[{primitive!r}]")
            self._types[primitive] = frozenset(BY_NAME[type_named(each)] for each in names)
        self.known_types = frozenset(BY_NAME[each] for each in _EXPECTED_TYPES).union(*self._types.values())

    def types(self, primitive: str) -> frozenset[DType]:
        return self._types.get(primitive, frozenset())

    def runs_on(self, device: str, allocator: str) -> bool:
        return device.partition(":")[0] in self.devices

    def run(self, primitive: str, plan: object) -> bool:
        """Offer a plan to a kernel, and return whether it was taken."""
        kernel = f"the {self.name} back end's {primitive}"
        try:
            returned = self._kernels[primitive](plan)
        except Exception as error:
            error.add_note(f"raised by {kernel}")
            raise
        if returned is not None and returned is not NotImplemented:
            raise TypeError(f"{kernel} returned {returned!r}; it must return None or NotImplemented")
        return returned is None


def installed() -> list[str]:
    """Return the plug-ins' names, and import none of them."""
    return sorted(importlib.metadata.entry_points(group=GROUP).names)


def load(name: str) -> Plugin | str:
    """Return an installed plug-in, or say why it cannot be used."""
    entries = importlib.metadata.entry_points(group=GROUP, name=name)
    if len(entries) > 1:
        return f"the {name} plug-in is registered twice, as {' and '.join(each.value for each in entries)}"
    try:
        return Plugin(name, entries[name].load())
    except (Exception, SystemExit) as error:  # importing a driver can end in anything
        return f"the {name} plug-in failed to load ({type(error).__name__}: {error})"
