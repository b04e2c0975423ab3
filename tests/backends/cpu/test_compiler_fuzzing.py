"""Random programs give the same results as kernels and in CPython."""

import linecache
import math
import random

import numpy as np
from hypothesis import assume, given
from hypothesis import strategies as st
from kernel_programs import FLOATS, GUARDS, INTEGERS, WORDS, Program, compiled

from roundonce._backends.cpu.compiler.lowering import helper, separate_helper
from roundonce._backends.cpu.compiler.structs import Floats, Ints

LARGE = [2**31, -(2**31) - 1, 2**53 + 1, 2**62, 2**63 - 1, -(2**63)]
NAMES = {"math": math, "inf": math.inf, "nan": math.nan, "Ints": Ints, "Floats": Floats}


class Pointer:
    def __init__(self, items, kind, start=0):
        self.items, self.kind, self.start = items, kind, start

    def __add__(self, count):
        return Pointer(self.items, self.kind, self.start + count)

    def __getitem__(self, index):
        return self.items[self.start + index]

    def __setitem__(self, index, value):
        self.items[self.start + index] = self.kind(value)


def kernel_in(source):
    names, file = NAMES | GUARDS | {"helper": helper, "separate_helper": separate_helper}, "random program"
    linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file
    exec(compile(source, file, "exec"), names)
    return names["kernel"]


def compare(seed):
    """Return on how many inputs a program could be compared."""
    draw = random.Random(seed)
    program, count = Program(draw), 0
    in_python, as_kernel = kernel_in(program.guarded), compiled(kernel_in(program.source))
    for turn in range(24):
        words = draw.choices(INTEGERS + LARGE * (turn % 3 == 0), k=WORDS)
        values = [
            draw.choice(FLOATS) if draw.random() < turn / 24 else draw.gauss(0, 9) for _ in range(WORDS)
        ]
        inputs, arrays = repr((words, values)), (np.array(words), np.array(values))
        try:
            in_python(Pointer(words, int), Pointer(values, float))
        except (ArithmeticError, ValueError):
            continue
        as_kernel(*arrays)
        # Text tells -0 from 0, and finds NaN equal to itself.
        assert repr([each.tolist() for each in arrays]) == repr([words, values]), f"{program.source}{inputs}"
        count += 1
    return count


@given(st.integers(0, 2**32))
def test_a_random_program(seed):
    assume(compare(seed))
