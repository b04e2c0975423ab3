"""`roundonce ops`: the support table."""

import json
from typing import Annotated

import typer

from roundonce._cli.failure import fail
from roundonce._core.dtypes import DATA_TYPES
from roundonce._dispatch import catalogue, profiles, support
from roundonce._dispatch.settings import applying, current_settings, for_gradient, use

_TYPES = [dtype.name for dtype in DATA_TYPES]


def _markdown(table: dict[str, set[str]]) -> str:
    headings = ["operator".ljust(max(map(len, table))), *_TYPES]
    rows = [[name, *("yes" if each in types else "" for each in _TYPES)] for name, types in table.items()]
    return "\n".join(
        f"| {' | '.join(cell.ljust(len(heading)) for cell, heading in zip(row, headings, strict=True))} |"
        for row in [headings, ["-" * len(heading) for heading in headings], *rows]
    )


def _table(backend: str, profile: str | None) -> dict[str, set[str]]:
    """Return the support table, with a row for each gradient to which the profile gives types of its own."""
    with use(backend, profile):
        table, settings = support.supported(), current_settings()
    for gradient in settings.profile.gradients if settings.profile else ():
        with applying(for_gradient(settings, gradient.removesuffix("_grad"))):
            table[gradient] = support.supported()[profiles.runs_as(gradient)]
    return dict(sorted(table.items()))


def ops(
    backend: Annotated[str, typer.Option(help="cpu, triton, reference or a plug-in.")] = "cpu",
    profile: Annotated[str | None, typer.Option(help="kl2, kl3 or a TOML file.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON instead of a table.")] = False,
) -> None:
    """Print which types each operator takes without falling back."""
    try:
        if isinstance(problem := catalogue.load(backend), str):
            fail(problem)
        table = _table(backend, profile)
    except ValueError as error:
        fail(error)
    if as_json:
        listed = {name: [each for each in _TYPES if each in types] for name, types in table.items()}
        typer.echo(json.dumps(listed, indent=1))
    else:
        typer.echo(_markdown(table))
    for problem in catalogue.plugin_problems():
        typer.echo(f"roundonce: {problem}", err=True)
