"""`roundonce bench`."""

import platform
import statistics
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from rich.table import Table

import roundonce as ro
from roundonce.backends.cpu import target
from roundonce.cli.display import console, milliseconds, new_table, percent, progress
from roundonce.cli.rows import rows
from roundonce.cli.sizes import SHAPES, Size
from roundonce.cli.timing import median_seconds
from roundonce.cli.workload import as_float64, relative_error, rounded_once
from roundonce.dtypes import as_dtype

_ROUNDS = 9


class WrongResultError(Exception):
    """One of our results is not the exact answer rounded once."""


def _measure(size: Size, dtype: str, say: Callable[[str], None]) -> Table:
    table = new_table(dtype, "row", "ours\nms", "ours\nerror", "stock\nms", "stock\nerror", "speed-\nup")
    speedups = []
    for row in rows(SHAPES[size], dtype):
        say(f"{dtype} {row.name}")
        tensors, exact = row.tensors(), row.exact()
        ours, stock = partial(row.ours, *tensors), partial(row.torch, *tensors)
        result = ours()
        if not np.array_equal(as_float64(result), rounded_once(exact, as_dtype(result.dtype))):
            raise WrongResultError(f"{row.name} in {dtype} is not the exact answer rounded once")
        our_error, stock_error = (percent(relative_error(each, exact)) for each in (result, stock()))
        our_time, stock_time = median_seconds({"ours": ours, "stock": stock}, _ROUNDS).values()
        speedups.append(stock_time / our_time)
        table.add_row(
            row.name,
            milliseconds(our_time),
            our_error,
            milliseconds(stock_time),
            stock_error,
            f"{speedups[-1]:.2f}",
        )
    table.add_section()
    table.add_row("geometric mean", "", "", "", "", f"{statistics.geometric_mean(speedups):.2f}")
    return table


def run(size: Size) -> None:
    torch.set_num_threads(ro.get_num_threads())
    console.print(
        f"Size {size}, {ro.get_num_threads()} threads, {platform.machine()} ({target.CPU}). "
        f"Stock is PyTorch {torch.__version__}.\n"
    )
    for dtype in ("bfloat16", "float16", "float32"):
        with progress() as say:
            table = _measure(size, dtype, say)
        console.print(table)
