"""The benchmark's figures as tables, for the terminal and for the docs."""

import statistics
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from rich.table import Table

from roundonce._cli.bench.sizes import DTYPES
from roundonce._cli.display import Json, milliseconds, new_table, percent


class Sheet(NamedTuple):
    title: str
    headings: list[str]
    lines: list[list[str]]
    means: list[str]


class Column(NamedTuple):
    heading: str
    field: str
    show: Callable[[Any], str]
    over: str | None = None  # the field to divide by, which makes this a ratio with a mean

    def value(self, row: Json) -> Any:
        value = row.get(self.field)
        return value / row[self.over] if self.over and value is not None else value


def ratio(heading: str, field: str, over: str = "ours") -> Column:
    return Column(heading, field, "{:.2f}".format, over)


_TYPE = Column("type", "dtype", str)
_TIME = Column("ours,\nms", "ours", milliseconds)
_ERRORS = [Column("our\nerror", "our_error", percent), Column("stock\nerror", "stock_error", percent)]
_STOCK, _CAREFUL = ratio("stock", "stock"), ratio("careful", "careful")
_BEST = [ratio("best,\nfresh", "best_peer"), ratio("best,\nreused", "best_reusing", "ours_with_out")]
_LIMIT = Column("limit", "limit", "{:.0%}".format, "ours_with_out")
_READ_LIMIT = Column("read\nlimit", "read_limit", "{:.0%}".format, "ours_with_out")
_NAME = Column("best peer", "best_peer_name", str)
_COMPARISON = [
    _TIME,
    *_ERRORS,
    _STOCK,
    _CAREFUL,
    ratio("determ.", "deterministic"),
    *_BEST,
    _LIMIT,
    _READ_LIMIT,
    _NAME,
]
_PRODUCTS = [
    _TIME,
    Column("ours,\nGFLOP/s", "flops", lambda rate: f"{rate / 1e9:.1f}", "ours"),
    *_ERRORS,
    _STOCK,
    _CAREFUL,
    ratio("float64", "float64"),
    ratio("NumKong", "numkong"),
    *_BEST,
    _READ_LIMIT,
    _NAME,
]
_FLOAT8 = [_TYPE._replace(heading="other\ntype"), _TIME, _STOCK, ratio("ml_dtypes", "ml_dtypes"), *_BEST]


def sheet_of(title: str, rows: list[Json], columns: list[Column]) -> Sheet:
    values = {column: [column.value(row) for row in rows] for column in columns}
    values = {column: each for column, each in values.items() if any(value is not None for value in each)}
    lines = [
        [row["row"], *("" if each[i] is None else column.show(each[i]) for column, each in values.items())]
        for i, row in enumerate(rows)
    ]
    means = [
        column.show(statistics.geometric_mean(filter(None, each))) if column.over else ""
        for column, each in values.items()
    ]
    headings = ["row", *(column.heading for column in values)]
    return Sheet(title, headings, lines, ["geometric mean", *means] if any(means) else [])


def _side_by_side(title: str, rows: list[Json], peers: dict[str, str]) -> Sheet:
    """Give each type's ratio to each of some peers, which are by their fields."""
    merged: dict[str, Json] = {}
    for row in rows:
        own = merged.setdefault(row["row"], {"row": row["row"]})
        own |= {f"{row['dtype']} {field}": value for field, value in row.items()}
    columns = [Column("bfloat16,\nms", "bfloat16 ours", milliseconds)] + [
        ratio(f"{dtype}:\n{peer}", f"{dtype} {field}", f"{dtype} ours")
        for field, peer in peers.items()
        for dtype in (DTYPES if field == "stock" else DTYPES[:2])
    ]
    return sheet_of(title, list(merged.values()), columns)


def sheets(figures: Json) -> dict[str, Sheet]:
    """Return a table for each section that was measured, by its key in the figures and then any type."""
    found = {}
    for key, title, columns in [("rows", "", _COMPARISON), ("products", "Products, in ", _PRODUCTS)]:
        for dtype in DTYPES:
            if rows := [row for row in figures.get(key, ()) if row["dtype"] == dtype]:
                found[f"{key} {dtype}"] = sheet_of(title + dtype, rows, columns)
    for key, title, peers in [
        ("functions", "Functions, moments, scans and bags", {"stock": "stock"}),
        ("layers", "Layers", {"stock": "stock", "stock_float32": "stock float32"}),
    ]:
        if rows := figures.get(key, []):
            found[key] = _side_by_side(title, rows, peers)
    for key, title, columns in [
        ("float8_casts", "Casts to and from float8", [*_FLOAT8, _LIMIT, _READ_LIMIT, _NAME]),
        ("other_data", "Other data", [_TYPE, *_COMPARISON]),
        ("in_cache", "At size medium, in bfloat16", [_TIME, _STOCK, *_BEST, _NAME]),
        ("other_shapes", "Other shapes, in bfloat16", _COMPARISON),
        ("one_thread", "On one thread", [_TYPE, _TIME, ratio("ours\n/ stock", "ours", "stock")]),
    ]:
        if rows := figures.get(key, []):
            found[key] = sheet_of(title, rows, columns)
    return found


def setting(figures: Json) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in figures["versions"].items())
    sentences = [f"Size {figures['size']}, on {figures['hardware']}, against {versions}."]
    if "processor" in figures:
        if (has_bfloat16 := figures["processor"]["has_bfloat16"]) is not None:
            sentences.append(f"The processor has {'' if has_bfloat16 else 'no '}bfloat16 instructions.")
        settings = ", ".join(f"{name}={value}" for name, value in figures["environment"].items())
        sentences.append(
            f"The environment sets {settings}." if settings else "Threads are each library's default."
        )
    return " ".join(sentences)


def render(figures: Json) -> Iterator[Table | str]:
    yield f"{setting(figures)}\nUnder a peer's name is its time over ours: above 1, we are faster.\n"
    for sheet in sheets(figures).values():
        table = new_table(sheet.title, *sheet.headings)
        for line in sheet.lines:
            table.add_row(*line)
        if sheet.means:
            table.add_section()
            table.add_row(*sheet.means)
        yield table
