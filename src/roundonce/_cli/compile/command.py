"""The command's options, its order of work, and what it prints."""

import contextlib
import importlib.util
from collections.abc import Callable, Iterator
from functools import partial
from typing import Annotated

import typer

from roundonce._cli.display import progress
from roundonce._cli.failure import fail
from roundonce._core.threads import get_num_threads, set_num_threads
from roundonce._dispatch import catalogue
from roundonce._dispatch.names import type_named
from roundonce._dispatch.settings import use

USUAL_TYPES = ["bfloat16", "float16", "float32"]

Step = tuple[str, Callable[[], None]]


def _model_steps(dtypes: list[str]) -> list[Step]:
    if importlib.util.find_spec("torch") is None:
        typer.echo("PyTorch is not installed, so what only patch and reproducible need is left out.")
        return []
    from roundonce._cli.compile import training

    if problem := training.problem():
        typer.echo(f"What only patch and reproducible need is left out: {problem}")
        return []
    return [
        (f"{dtype} transformer under {block}", partial(training.rehearse, block, dtype))
        for dtype in dtypes
        if dtype in USUAL_TYPES
        for block in training.BLOCKS
    ]


def steps(dtypes: list[str]) -> list[Step]:
    from roundonce._cli.compile import drawn, sized
    from roundonce.testing._cases import RECORDS

    found: list[Step] = []
    for dtype in dtypes:
        records = [record for record in RECORDS.values() if dtype in record.types]
        found += [(f"{dtype} {each.name}", partial(drawn.rehearse, each, dtype, dtypes)) for each in records]
        found.append((f"{dtype} at other sizes", partial(sized.rehearse, dtype)))
    return found + _model_steps(dtypes)


@contextlib.contextmanager
def _on_several_threads() -> Iterator[None]:
    """The machine that builds an image may have fewer cores than one that runs it."""
    threads = get_num_threads()
    set_num_threads(2)
    try:
        yield
    finally:
        set_num_threads(threads)


def compile_kernels(
    dtype: Annotated[
        list[str] | None,
        typer.Option(help="A type of data. May be repeated.", show_default=", ".join(USUAL_TYPES)),
    ] = None,
) -> None:
    """Compile the CPU kernels that ordinary programs need, so that their first calls do not wait."""
    try:
        dtypes = list(dict.fromkeys(map(type_named, dtype or USUAL_TYPES)))
    except ValueError as error:
        fail(error)
    if isinstance(problem := catalogue.load("cpu"), str):
        fail(problem)
    from roundonce._cli.compile import cache_folder

    try:
        with cache_folder.filling(), _on_several_threads(), use(backend="cpu", fallback="silent"):
            work = steps(dtypes)
            with progress() as say:
                for number, (title, step) in enumerate(work, 1):
                    say(f"{number}/{len(work)} {title}")
                    step()
    except cache_folder.UnwritableError as error:
        fail(error)
    typer.echo(cache_folder.summary())
