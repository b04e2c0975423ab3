"""The options of `roundonce run`."""

import importlib.util
import json
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Annotated

import typer

from roundonce._cli.failure import fail
from roundonce._cli.run.settings import ProfileTable, Settings, as_table
from roundonce._cli.run.startup import sitecustomize
from roundonce._dispatch import profiles


def _blocks(
    watch: bool, patch: bool, reproducible: bool, profile: bool, **flags: bool
) -> dict[str, dict[str, bool]]:
    if reproducible:
        options = {"watch": watch, "patch": patch, "profile": profile, **flags}
        if others := [name for name, given in options.items() if given]:
            fail(f"--reproducible takes over every operator, so it does not go with --{others[0]}")
        return {"reproducible": {}}
    if not (watch or patch):
        if not profile:
            fail("give --watch, --patch, --profile or --reproducible, before the script's name")
        if others := [name for name, given in flags.items() if given]:
            fail(f"--{others[0]} needs --watch or --patch")
    return {name: flags for name, given in {"patch": patch, "watch": watch}.items() if given}


def _read(profile: str) -> ProfileTable:
    """Read it once, here, so that every process has the same one, whatever becomes of the file."""
    try:
        profiles.blocked()
        return as_table(profiles.load(profile))
    except ValueError as error:
        fail(error)


def _require_a_framework(reproducible: bool) -> None:
    if importlib.util.find_spec("torch") is None:
        if reproducible:
            fail("--reproducible is for PyTorch, which is not installed: pip install torch")
        if importlib.util.find_spec("paddle") is None:
            fail("run is for PyTorch or Paddle, and neither is installed: pip install torch, or paddlepaddle")


def _claim(report: Path, rank: str | None) -> str:
    """Empty this rank's file now, so that a bad path costs no run and an old report is not taken for new."""
    if report.suffix != ".json":  # or `--report train.py data.txt` would empty the script
        fail(f"--report {report} must end in .json")
    path = report.with_suffix(f".rank{rank}.json") if rank else report
    try:
        path.write_text("")
    except OSError as error:
        fail(f"cannot write --report {path}: {error.strerror}")
    return str(path.absolute())  # the script may change its directory


def _become(command: list[str], environment: dict[str, str]) -> None:
    if sys.platform == "win32":  # whose `execve` returns to the shell at once, and splits arguments at spaces
        signal.signal(signal.SIGINT, lambda *_: None)  # the script gets Ctrl-C too
        sys.exit(subprocess.call(command, env=environment))
    os.execve(command[0], command, environment)


def run(
    script: Annotated[str, typer.Argument(help="A Python program.")],
    args: Annotated[list[str] | None, typer.Argument(help="The script's own arguments.")] = None,
    watch: Annotated[
        bool, typer.Option("--watch", help="Measure its errors, and report at the end.")
    ] = False,
    patch: Annotated[bool, typer.Option("--patch", help="Make its 16-bit sums exact.")] = False,
    reproducible: Annotated[
        bool, typer.Option("--reproducible", help="Give the same bits on any machine.")
    ] = False,
    profile: Annotated[
        str | None,
        typer.Option(metavar="NAME|FILE.toml", help="List the calls that this chip would not take."),
    ] = None,
    float32: Annotated[bool, typer.Option("--float32", help="Watch or patch float32 sums too.")] = False,
    matmul: Annotated[bool, typer.Option("--matmul", help="Watch or patch matrix products too.")] = False,
    report: Annotated[
        Path | None,
        typer.Option(metavar="FILE.json", help="Write the report of --watch or --profile here instead."),
    ] = None,
) -> None:
    """Run an unedited PyTorch or Paddle script under watch, patch, reproducible or a chip's profile."""
    blocks = _blocks(watch, patch, reproducible, profile is not None, float32=float32, matmul=matmul)
    table = None if profile is None else _read(profile)
    if report and not (watch or table):
        fail("--report needs --watch or --profile")
    if not os.path.exists(script):
        fail(f"cannot run {script}: there is no such file")
    _require_a_framework(reproducible)
    rank = os.environ.get("RANK")
    report_file = _claim(report, rank) if report else None
    mailbox = tempfile.mkdtemp(prefix="roundonce-") if watch or table else None
    settings = Settings(blocks, table, rank, report_file, mailbox)
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, [sitecustomize.FOLDER, os.environ.get("PYTHONPATH")])),
        sitecustomize.SETTINGS: json.dumps(settings),
    }
    environment.pop(sitecustomize.SCRIPT_PID, None)  # of a script that runs us
    unbuffered = ["-u"] if getattr(sys.stdout, "write_through", False) else []  # as torchrun asks
    _become([sys.executable, *unbuffered, "--", script, *(args or ())], environment)
