"""How the commands show tables and progress."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

from rich import box
from rich.console import Console
from rich.table import Table

Json: TypeAlias = dict[str, Any]  # an object that `--json` prints

# Markup is off because users' text is printed.
console = Console(markup=False, emoji=False, highlight=False)


def print_whole(part: Table | str) -> None:
    """Print at full width, since a table that is squeezed to fit loses digits."""
    Console(markup=False, emoji=False, highlight=False, width=max(console.width, 160)).print(part)


def new_table(title: str, first_column: str, *number_columns: str) -> Table:
    table = Table(
        title=title, title_justify="left", box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True
    )
    table.add_column(first_column)
    for heading in number_columns:
        table.add_column(heading, justify="right")
    return table


def milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:.{3 if seconds < 1e-3 else 2 if seconds < 0.1 else 0}f}"


def percent(error: float) -> str:
    return "0" if error == 0 else f"{100 * error:.0f}%" if error >= 0.1 else f"{100 * error:.2g}%"


@contextlib.contextmanager
def progress(summary: str | None = None) -> Iterator[Callable[[str], None]]:
    """Give a function that says what is being done: on a spinner, or in lines if this is no terminal.

    A summary stands for all those lines.
    """
    errors = Console(stderr=True)
    if errors.is_terminal:
        with errors.status("") as status:
            yield status.update
    elif summary is None:
        yield errors.print
    else:
        errors.print(summary)
        yield lambda step: None
