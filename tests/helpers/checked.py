"""A pytest plug-in, `-p checked`, under which a CPU kernel that leaves an array raises `OutOfBounds`.

An array is a view in a plan, a working array, a job, a worker's scratch, or a field of that. Calls are never
replayed, and the calling thread does every worker's tasks.
"""

import ctypes
import functools
import itertools
import sys
import threading
import weakref
from unittest import mock

import llvmlite.binding as llvm
import numpy as np

from roundonce._backends import cpu
from roundonce._backends.cpu import jobs, target
from roundonce._backends.cpu.compiler import bounds, lowering
from roundonce._backends.cpu.compiler.intrinsics import call, ints
from roundonce._backends.cpu.runtime import cache, launch, loader, thread_pool
from roundonce._backends.host import host_array
from roundonce._core.views import View

TAG_SHIFT = 48
PLAIN = 2**TAG_SHIFT - 1
MOST_ARRAYS = 1024

# A row for each array of a launch: its first byte, its end and its name. A tag is a row's number, from 1 on.
arrays = np.zeros((MOST_ARRAYS, 3), np.int64)
state = np.zeros(4, np.int64)  # the rows in use, and a fault's address, size and place
registers = np.zeros(128, np.int64)  # a `jmp_buf`
ARRAYS, STATE, REGISTERS = (each.ctypes.data for each in (arrays, state, registers))
SETJMP, LONGJMP = (
    ctypes.cast(ctypes.CDLL(None)[name], ctypes.c_void_p).value for name in ("_setjmp", "_longjmp")
)
lock = threading.RLock()
plan_arrays, working_arrays = [], {}  # as ranges of bytes


class OutOfBounds(AssertionError):
    pass


@lowering.helper
def check_access(address: int, size: int, place: int):
    tag, plain, now = address >> TAG_SHIFT, address & PLAIN, ints(STATE)
    if not (0 < tag < now[0] and ints(ARRAYS)[3 * tag] <= plain <= ints(ARRAYS)[3 * tag + 1] - size):
        now[1], now[2], now[3] = address, size, place
        call(LONGJMP, REGISTERS, 1)
    return plain


def until_a_fault(worker: int, argument: int):
    call(SETJMP, REGISTERS)
    if not ints(STATE)[3]:
        call(worker, argument)
    ints(REGISTERS)[0] = 0  # or that would be a tail call, which gives up this frame


def narrow_bounds(address: int, size: int, name: int):
    if address > PLAIN:  # the stack has no tag
        check_access(address, size, name)
    plain, tag, now, rows = address & PLAIN, 1, ints(STATE), ints(ARRAYS)
    while tag < now[0] and (rows[3 * tag] != plain or rows[3 * tag + 2] != name):
        tag += 1
    if tag == MOST_ARRAYS:
        return address
    rows[3 * tag], rows[3 * tag + 1], rows[3 * tag + 2] = plain, plain + size, name
    now[0] = max(now[0], tag + 1)
    return tag << TAG_SHIFT | plain


def link(code, name, **imports):
    builder = llvm.JITLibraryBuilder().add_object_img(code).add_current_process().export_symbol(loader.ENTRY)
    for symbol, library in imports.items():
        builder.import_symbol(symbol, library[loader.ENTRY])
    return builder.link(loader._linker(), f"{name}-{next(loader._library_numbers)}")


@functools.cache
def unchecked(function):
    machine = target.machine()
    return link(machine.emit_object(lowering.optimise(function, loader.ENTRY, machine)), function.__name__)


def link_with_checks(key, name, variant):
    def compile_it():
        machine, function = target.machine(level=0), lowering.find_kernel(name, variant)
        return machine.emit_object(lowering.with_checks(function, loader.ENTRY, machine))

    checks = {bounds.ACCESS: unchecked(check_access), bounds.NARROW: unchecked(narrow_bounds)}
    return link(cache.fetch(key.replace("/", "/checked-"), compile_it), name, **checks)


def tagged(address, low, high):
    arrays[state[0]] = low, high, 0
    state[0] += 1
    return int(state[0] - 1) << TAG_SHIFT | address


def raise_any_fault():
    _, address, size, place = state.tolist()
    if not place:
        return
    tag, user = address >> TAG_SHIFT, ctypes.string_at(place).decode()
    if not 0 < tag < state[0]:
        raise OutOfBounds(f"{user} takes {size} bytes at {address:#x}, which came from no array")
    low, high, name = arrays[tag].tolist()
    offset, array = (address & PLAIN) - low, ctypes.string_at(name).decode() if name else "an array"
    raise OutOfBounds(f"{user} takes {size} bytes at {offset} in {array}, which has {high - low}")


def run_alone(job, worker, argument, count):
    """Tag every address that a launch hands over, for as long as it runs."""
    state[:] = 1, 0, 0, 0
    known, addresses = [*itertools.chain(*plan_arrays, *working_arrays.values())], {}
    for place, word in enumerate(job):
        if holders := [(low, high) for low, high in known if low <= word < high]:
            lows, highs = zip(*holders, strict=True)
            addresses[place], job[place] = word, tagged(word, min(lows), max(highs))
    fields = jobs.Launch._fields
    words = (ctypes.c_int64 * (len(fields) + count)).from_address(argument)
    for field, size in [("job", 8 * len(job)), ("scratch", words[fields.index("scratch_bytes")])]:
        start = words[fields.index(field)]
        words[fields.index(field)] = tagged(start, start, start + size)
    begin = ctypes.CFUNCTYPE(None, thread_pool.Worker, ctypes.c_int64)(unchecked(until_a_fault)[loader.ENTRY])
    begin(worker, tagged(argument, argument, argument + ctypes.sizeof(words)))
    for place, word in addresses.items():
        job[place] = word
    raise_any_fault()


def run_with_checks(runner, *args, run=launch.Runner.run, **keywords):
    with lock, mock.patch.object(thread_pool, "run", functools.partial(run_alone, runner._words)):
        return run(runner, *args, **keywords)


def ranges_in(value):
    if isinstance(value, View):
        return [value.byte_range()] if value.size and value.address else []  # 0 stands for zeros
    return [each for item in value for each in ranges_in(item)] if isinstance(value, tuple | list) else []


def noting_arrays(primitive):
    def run(*args):
        with lock:
            plan_arrays.append(ranges_in(args))
            try:
                return primitive(*args)
            finally:
                plan_arrays.pop()

    return run


def noted(view):
    working_arrays[id(view.owner)] = ranges_in(view)
    weakref.finalize(view.owner, working_arrays.pop, id(view.owner), None)
    return view


def pytest_configure():
    loader._link, launch.Runner.run = link_with_checks, run_with_checks
    del cpu.Capture
    primitives = [getattr(cpu, name) for name in set(cpu.__all__) - {"Capture", "runs_on", "types"}]
    for module in [each for name, each in sys.modules.items() if name.startswith(cpu.__name__)]:
        for name, value in list(vars(module).items()):
            if value is host_array:
                setattr(module, name, lambda *args: noted(host_array(*args)))
            elif any(value is each for each in primitives):
                setattr(module, name, noting_arrays(value))
            elif isinstance(value, View):
                noted(value)
