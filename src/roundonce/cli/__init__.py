"""The `roundonce` command."""

import importlib.util
import io
import json
import sys
from pathlib import Path
from typing import Annotated, NoReturn

import typer

from roundonce.cli.sizes import Size
from roundonce.errors import UnsupportedError

app = typer.Typer(
    help="16-bit kernels whose every result is the exact answer, rounded once.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)


@app.callback()
def _survive_any_terminal() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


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
def bench(
    size: Annotated[Size, typer.Option(help="From the cache to main memory.")] = Size.LARGE,
    op: Annotated[list[str] | None, typer.Option(help="Only this operator's rows. May be repeated.")] = None,
    device: Annotated[str, typer.Option(help="A PyTorch device, such as cuda.")] = "cpu",
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON instead of tables.")] = False,
) -> None:
    """Time every operator against other libraries, after checking that our result is exact."""
    if importlib.util.find_spec("torch") is None:
        _fail("bench compares with PyTorch, which is not installed: pip install torch")
    import torch

    from roundonce.cli import benchmark, contest, display, report, rows

    if unknown := set(op or ()) - set(rows.OPERATORS):
        _fail(f"--op {unknown.pop()} has no rows; use one of {', '.join(rows.OPERATORS)}")
    try:
        torch.ones(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError) as error:  # PyTorch raises each, for some device
        _fail(f"--device {device} cannot be used: {str(error).splitlines()[0]}")
    try:
        figures = benchmark.run(size, device, op or ())
    except (contest.WrongResultError, UnsupportedError) as error:
        _fail(error)
    if as_json:
        typer.echo(json.dumps(figures, indent=1))
    else:
        for part in report.render(figures):
            display.print_whole(part)
