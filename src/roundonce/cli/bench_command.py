"""The options of `roundonce bench`."""

import importlib.util
import json
from typing import Annotated

import typer

from roundonce.cli.failure import fail
from roundonce.cli.sizes import Size
from roundonce.errors import UnsupportedError


def bench(
    size: Annotated[Size, typer.Option(help="From the cache to main memory.")] = Size.LARGE,
    op: Annotated[list[str] | None, typer.Option(help="Only this operator's rows. May be repeated.")] = None,
    device: Annotated[str, typer.Option(help="A PyTorch device, such as cuda.")] = "cpu",
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON instead of tables.")] = False,
) -> None:
    """Time every operator against other libraries, after checking that our result is exact."""
    if importlib.util.find_spec("torch") is None:
        fail("bench compares with PyTorch, which is not installed: pip install torch")
    import torch

    from roundonce.cli import benchmark, contest, display, report, rows

    if unknown := set(op or ()) - set(rows.OPERATORS):
        fail(f"--op {unknown.pop()} has no rows; use one of {', '.join(rows.OPERATORS)}")
    try:
        torch.ones(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError) as error:  # PyTorch raises each, for some device
        fail(f"--device {device} cannot be used: {str(error).splitlines()[0]}")
    try:
        figures = benchmark.run(size, device, op or ())
    except (contest.WrongResultError, UnsupportedError) as error:
        fail(error)
    if as_json:
        typer.echo(json.dumps(figures, indent=1))
    else:
        for part in report.render(figures):
            display.print_whole(part)
