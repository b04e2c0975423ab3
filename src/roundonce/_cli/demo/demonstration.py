"""`roundonce demo`."""

import contextlib
import importlib.util
from collections.abc import Callable
from functools import partial

import numpy as np
from rich.table import Table

import roundonce as ro
from roundonce._cli.demo import layer
from roundonce._cli.demo.words import MOST_WORDS, Text
from roundonce._cli.display import console, milliseconds, new_table, percent, progress
from roundonce._cli.timing import race
from roundonce._cli.workload import Workload, relative_error
from roundonce._core.shape_dtype import Array

_ROUNDS = 3


def _contenders(step: Workload, has_torch: bool) -> dict[str, Callable[[], Array]]:
    contenders: dict[str, Callable[[], Array]] = {
        "ours": partial(step.ours, *step.inputs),
        "NumPy": partial(step.peers["numpy"], np, *step.inputs),
    }
    if has_torch:
        contenders["PyTorch"] = partial(
            step.peers["torch"], importlib.import_module("torch"), *step.tensors()
        )
    return contenders


def _run_layer(text: Text, dtype: str, say: Callable[[str], None]) -> Table:
    has_torch = importlib.util.find_spec("torch") is not None
    names = ["ours", "NumPy", "PyTorch"] if has_torch else ["ours", "NumPy"]
    table = new_table(dtype, "step", *(f"{name}\n{unit}" for name in names for unit in ("ms", "error")))
    steps, result = layer.steps(text, dtype), None
    with contextlib.suppress(StopIteration):
        while True:
            step = steps.send(result)
            say(f"{dtype} {step.operator}: compiling its kernels if they are new, then timing")
            contenders = _contenders(step, has_torch)
            results = {name: function() for name, function in contenders.items()}
            exact = step.exact()
            seconds = race(contenders, _ROUNDS)
            cells = [
                (milliseconds(seconds[name]), percent(relative_error(results[name], exact))) for name in names
            ]
            table.add_row(step.operator, *(cell for pair in cells for cell in pair))
            result = results["ours"]
    return table


def run(text: Text) -> None:
    cut = "the first " if len(text.ids) == MOST_WORDS else ""
    console.print(
        f"{text.name}: {cut}{len(text.ids):,} words, {len(text.vocabulary):,} distinct; "
        f"the commonest is {text.vocabulary[0][:40]!r} ({(text.ids == 0).sum():,} times).\n"
        f"Embedding and linear layers of width {layer.WIDTH}, forward and backward. "
        f"Threads: {ro.get_num_threads()}.\n"
    )
    with progress("Compiling the kernels that are new, then timing...") as say:
        tables = [_run_layer(text, dtype, say) for dtype in ("bfloat16", "float16")]
    for table in tables:
        console.print(table)
    console.print(
        "Each library gets the same inputs at each step. An error is the distance from the exact answer, "
        "over that answer's length; ours is what one rounding costs. NumPy multiplies matrices by converting "
        "to float32 and back."
    )
