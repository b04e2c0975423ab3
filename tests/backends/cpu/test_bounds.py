"""No kernel leaves its arrays. The tests of planted faults run only within the other, under `-p checked`."""

import subprocess
import sys
from pathlib import Path
from typing import Annotated, NamedTuple

import pytest
from checked import OutOfBounds

from roundonce._backends.cpu.compiler.intrinsics import address_of, atomic_add, ints
from roundonce._backends.cpu.compiler.structs import Floats, Ints, Scratch
from roundonce._backends.cpu.compiler.vectors import F64, load, traced
from roundonce._backends.cpu.jobs import Address
from roundonce._backends.cpu.kernels import worker
from roundonce._backends.cpu.runtime import cache, launch
from roundonce._core.dtypes import INT64

ROOT = Path(__file__).parents[3]


@pytest.mark.slow
def test_cases_that_reach_all_kernel_modules():
    script = 'source tools/cases.sh; "$@" -k "planted or $few or ${few//hard_data/drawn_cases}"'
    files = __file__, "tools/operator_cases.py"
    command = [sys.executable, "-m", "pytest", "--noconftest", "-p", "checked", *files]
    done = subprocess.run(["bash", "-c", script, "bash", *command], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


class Job(NamedTuple):
    array: Address  # of 6 words
    index: int


class Memory(Scratch):
    listed: Annotated[Ints, 8]
    values: Annotated[Floats, 8]


first_of_four = traced(lambda address: load(address, F64, 4).pick([0]))


def next_field(job: Job, phase: int, task: int, memory: Memory):
    memory.listed[job.index] = 0


def by_way_of_a_list(job: Job, phase: int, task: int, memory: Memory):
    memory.listed[0] = address_of(memory.values + job.index)
    atomic_add(memory.listed[0], 1)


def vector(job: Job, phase: int, task: int, memory: Memory):
    memory.values[0] = first_of_four(job.array + 8 * job.index)


def stray(job: Job, phase: int, task: int, memory: Memory):
    if job.index:
        ints(job.index)[0] = 0


@pytest.mark.parametrize(
    ("kernel", "inside", "outside", "message"),
    [
        (next_field, 7, 8, "8 bytes at 64 in Memory.listed, which has 64"),
        (by_way_of_a_list, 0, -1, "8 bytes at -8 in Memory.values, which has 64"),
        (vector, 2, 3, "32 bytes at 24 in an array, which has 48"),
        (stray, 0, 16, "8 bytes at 0x10, which came from no array"),
    ],
)
def test_a_planted_fault(request, monkeypatch, kernel, inside, outside, message):
    if not request.config.pluginmanager.has_plugin("checked"):
        pytest.skip("it would write out of bounds")
    monkeypatch.setattr(worker, kernel.__name__, kernel, raising=False)
    monkeypatch.setattr(cache, "fetch", lambda key, compile_it: compile_it())
    name, array = f"worker.{kernel.__name__}", launch.working_array((6,), INT64)
    launch.Runner(name, Job(array.address, inside), 1).run(1)
    with pytest.raises(OutOfBounds, match=message):
        launch.Runner(name, Job(array.address, outside), 1).run(1)
