"""`roundonce bench`: which measurements make a run."""

import contextlib
from collections.abc import Collection, Iterable
from typing import NamedTuple

import roundonce as ro
from roundonce._cli.bench import compare, machine, networks, one_thread, remotes, rows
from roundonce._cli.bench.data import Data
from roundonce._cli.bench.sizes import DTYPES, SHAPES, Shapes, Size, shapes_for
from roundonce._cli.display import Json, progress


def records(results: Iterable[NamedTuple]) -> list[Json]:
    return [result._asdict() for result in results]


def run(size: Size, device: str, operators: Collection[str]) -> Json:
    """Return the figures, in the form that `--json` prints."""

    def is_wanted(row: str) -> bool:
        return not operators or row.split()[0].rstrip(",") in operators

    shapes, on_host = shapes_for(size, device), device == "cpu"
    figures: Json = {"size": size.value, **machine.describe(device)}
    with contextlib.ExitStack() as stack:
        say = stack.enter_context(progress())
        peers = stack.enter_context(remotes.started()) if on_host else []
        # On a device PyTorch does not wait to hear of a bad index, so neither do we.
        stack.enter_context(ro.use(check_indices=on_host, fallback="error"))

        def measure(section: str, dtype: str, names: Iterable[str], shapes: Shapes = shapes) -> None:
            measured = figures.setdefault(section, [])
            for name in filter(is_wanted, names):
                say(f"{dtype} {name}")
                measured.append(compare.run(name, Data(shapes, dtype), device, peers)._asdict())

        for dtype in DTYPES:
            is_left_out = rows.MOVING_ROWS if dtype == "float32" else ()
            measure("rows", dtype, [name for name in rows.MAIN_ROWS if name not in is_left_out])
            measure("products", dtype, rows.PRODUCT_ROWS)
            for section, names in [("functions", networks.OPERATOR_ROWS), ("layers", networks.LAYER_ROWS)]:
                for name in filter(is_wanted, names):
                    say(f"{dtype} {name}")
                    figures.setdefault(section, []).extend(
                        records(networks.measure(name, Data(shapes, dtype), device))
                    )
        if not on_host:
            return figures
        for dtype in ("float32", "bfloat16"):
            measure("float8_casts", dtype, rows.FLOAT8_ROWS)
        for name, (dtype, _) in rows.DATA_ROWS.items():
            measure("other_data", dtype, [name])
        if size is Size.LARGE:
            measure("in_cache", "bfloat16", rows.MAIN_ROWS, SHAPES[Size.MEDIUM])
        measure("other_shapes", "bfloat16", rows.OTHER_ROWS)

        say("calls on one thread")
        figures["one_thread"] = records(one_thread.measure(shapes, is_wanted))
    return figures
