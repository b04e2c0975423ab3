"""Looking an operator up in our tables."""

from collections.abc import Container, Mapping
from typing import TypeVar

Entry = TypeVar("Entry")


def spellings(name: str) -> tuple[str, str, str]:
    """Return the names that an operator goes by in our tables: its overload's, its own and its family's."""
    packet, _, overload = name.removeprefix("aten::").partition(".")
    return (
        f"{packet}.{overload or 'default'}",
        packet,
        packet if packet.endswith("__") else packet.rstrip("_"),
    )


def entry(table: Mapping[str, Entry], name: str) -> Entry | None:
    return next((table[each] for each in spellings(name) if each in table), None)


def is_among(names: Container[str], name: str) -> bool:
    return any(each in names for each in spellings(name))
