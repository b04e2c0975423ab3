"""The `roundonce` command."""

import importlib.util
from pathlib import Path
from typing import Annotated, NoReturn

import typer

from roundonce.cli.sizes import Size

app = typer.Typer(
    help="16-bit kernels whose every result is the exact answer, rounded once.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)


def _fail(message: object) -> NoReturn:
    typer.echo(f"roundonce: {message}", err=True)
    raise typer.Exit(1)


@app.command()
def demo(
    text_file: Annotated[
        Path | None, typer.Argument(help="UTF-8 text. By default, Python's own help topics.")
    ] = None,
) -> None:
    """Run an embedding layer over real text, forward and backward, beside NumPy and PyTorch."""
    from roundonce.cli import demonstration, words

    try:
        text = words.read(text_file)
    except words.TextError as error:
        _fail(error)
    demonstration.run(text)


@app.command()
def bench(size: Annotated[Size, typer.Option(help="From the cache to main memory.")] = Size.LARGE) -> None:
    """Time every operator against PyTorch, after checking that our result is exact."""
    if importlib.util.find_spec("torch") is None:
        _fail("bench compares with PyTorch, which is not installed: pip install torch")
    from roundonce.cli import benchmark

    try:
        benchmark.run(size)
    except benchmark.WrongResultError as error:
        _fail(error)
