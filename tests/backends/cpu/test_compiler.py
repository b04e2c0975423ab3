"""The kernels' language means what Python means, and refuses the rest."""

import inspect
import itertools
import math
from typing import Annotated, NamedTuple

import numpy as np
import pytest
from kernel_programs import compiled

from roundonce._backends.cpu import jobs, target
from roundonce._backends.cpu.compiler import fpu
from roundonce._backends.cpu.compiler.intrinsics import floats, ints
from roundonce._backends.cpu.compiler.lowering import helper, optimise, separate_helper
from roundonce._backends.cpu.compiler.structs import Floats, Ints, Scratch, field_address, item, report
from roundonce._backends.cpu.compiler.values import CompileError
from roundonce._backends.cpu.compiler.vectors import F64, constant, traced

SMALL = [-7, -4, -1, 0, 1, 2, 3, 8]
INTEGERS = [*SMALL, 2**31 - 1, -(2**31)]
NONZERO = [each for each in INTEGERS if each] + [2**62 + 1, -(2**63) + 1]
FINITE = [-7.5, -2.0, -0.1, 1e-30, 0.3, 1.0, 2.0, 1e30]
FLOATS = [*FINITE, 0.0, -0.0, math.inf, -math.inf, math.nan]
BOOLS = [False, True]


def compiled_for(function, kinds, results):
    """Compile a function of two numbers, which returns a tuple of the types of `results`."""
    helper(function)

    def reader(kind):
        @helper
        def read(words, i):
            return floats(words)[i] if kind is float else words[i] != 0 if kind is bool else words[i]

        return read

    def writer(place):
        rest = writer(place + 1) if place + 1 < len(results) else None
        is_float = isinstance(results[place], float)

        @helper
        def write(words, values):
            (floats(words) if is_float else words)[place] = values[place]
            if rest is not None:
                rest(words, values)

        return write

    (first, second), write = map(reader, kinds), writer(0)

    def kernel(given: Ints, out: Ints):
        write(out, function(first(given, 0), second(given, 1)))

    def words(numbers):
        return np.array([tuple(numbers)], ",".join("f8" if type(each) is float else "i8" for each in numbers))

    def call(*arguments, run=compiled(kernel)):  # noqa: B008
        out = words([*results, 0])
        run(words(arguments), out)
        return out[0].item()[:-1]

    return call


def spelled(numbers):
    """This tells -0 from 0, and finds NaN equal to itself."""
    return [repr(each) if isinstance(each, float) else int(each) for each in numbers]


def arithmetic(a, b):
    return a + b, a - b, a * b, -a, +a, abs(a), a**2 if abs(a) < 1e10 else a * 1


def division(a, b):
    return a // b, a % b, *divmod(a, b), a / b


def division_by_constants(a, b):
    return a // 8, a % 8, a // 7, a % 7, a // -4, a % -4, a // 1, a % 1, a // -1, a / 3


def bits(a, b):
    return a & b, a | b, a ^ b, ~int(a), a << (b & 15), a >> (b & 63)


def comparisons(a, b):
    return a < b, a <= b, a > b, a >= b, a == b, a != b, -1 < a <= b < 3, a in (1, b + 1), a not in (2, 3)


def logic(a, b):
    return a and b, a or b, not a, bool(b), a if b else b, (a and b) or a, 1 if a and b > 0 else 2


def extremes(a, b):
    return min(a, b), max(a, b), min(b, a, b), max((a, b))


def conversions(a, b):
    return int(a) if abs(a) < 1e18 else 0, float(b), math.copysign(a, b), math.fabs(a), math.sqrt(abs(a))


def classes(a, b):
    return math.isnan(a), math.isinf(a), math.isfinite(a)


def ranges(a, b):
    up = down = stepped = last = 0
    for i in range(a, b):
        up, i = 3 * up + i, 100
    for last in range(a, b, -3):
        down = 3 * down + last
    span = range(a, 5, b) if b else range(a)
    for i in span:
        stepped = 3 * stepped + i
    return up, down, stepped, last


def exits(a, b):
    total = 0
    while True:
        a += 1
        if a % 3 == 0:
            continue
        for i in range(a):
            if i == b:
                break
            if i > 5:
                return total, True
            total += i > 1
        if a > b:
            found = total
            break
    return found, -1


class Pair(NamedTuple):
    low: int
    high: int


@helper
def ordered(a, b, gap=0):
    return Pair(a, b + gap) if a < b else Pair(high=a + gap, low=b)


def tuples(a, b):
    pair = ordered(*(a, b), gap=1)
    for _ in range(3):
        a, (b, _) = pair = b, ordered(a, 2 * b)
        pair = ordered(a, pair[-1].high)
    return a, b, pair.low, pair[1], ordered(0.5, b * 1.0).low


def reused_name(a, b):
    if a > b:
        value = 0.5
        a = int(a * value)
    else:
        value = 2
    value = a + 1
    return (value,)


@pytest.mark.parametrize(
    ("function", "firsts", "seconds"),
    [
        *[
            (each, INTEGERS, INTEGERS)
            for each in (arithmetic, bits, comparisons, logic, extremes, conversions)
        ],
        *[(each, FLOATS, FLOATS) for each in (arithmetic, comparisons, logic, extremes, classes)],
        *[(each, BOOLS, BOOLS) for each in (arithmetic, bits, comparisons, logic, extremes)],
        *[(each, SMALL, FLOATS) for each in (arithmetic, comparisons)],
        *[(each, SMALL, SMALL) for each in (ranges, exits, tuples, reused_name)],
        (logic, BOOLS, SMALL),
        (conversions, FINITE, FLOATS[:-1]),
        (division, [0, *NONZERO], NONZERO),
        (division, FLOATS, [*FINITE, math.inf]),
        (division, SMALL, FINITE),
        (division_by_constants, [0, *NONZERO], [0]),
    ],
    ids=lambda each: each.__name__ if callable(each) else type(each[0]).__name__,
)
def test_the_same_as_python(function, firsts, seconds):
    example = firsts[0], seconds[0]
    call = compiled_for(function, map(type, example), function(*example))
    for arguments in itertools.product(firsts, seconds):
        assert spelled(call(*arguments)) == spelled(function(*arguments)), arguments


def test_divisions_that_would_raise_do_not_trap():
    call = compiled_for(division, (int, int), division(1, 1))
    assert call(5, 0) == (0, 0, 0, 0, math.inf)
    assert call(-(2**63), -1) == (0, 0, 0, 0, 2.0**63)


def test_only_the_chosen_operands_are_evaluated_and_in_order():
    @helper
    def note(log, value):
        log[0] = 10 * log[0] + value
        return value

    def kernel(log: Ints):
        log[note(log, 2)] = note(log, 1) or note(log, 9)
        log[note(log, 3)] += note(log, 4) if log[1] < note(log, 5) < log[1] < note(log, 9) else note(log, 6)

    log = np.zeros(4, np.int64)
    compiled(kernel)(log)
    assert log.tolist() == [12356, 0, 1, 6]


def test_a_branch_that_a_constant_rules_out_is_not_compiled():
    mode, absent = "plain", None

    def kernel(out: Ints):
        if mode != "plain" or (absent is not None and absent.size):
            print("unsupported")
        out[0] = 2**70 >> 68 if np.int64 else [0.5]

    out = np.zeros(1, np.int64)
    compiled(kernel)(out)
    assert out[0] == 4


def test_exact_arithmetic_leaves_the_inexact_flag_clear():
    def kernel(words: Ints, values: Floats):
        fpu.clear_rounded()
        words[0] = words[0] // words[1] + min(words[0], words[1]) + (words[0] > 0)
        values[0] = max(-values[0], abs(values[1])) / 4 + words[1]
        words[1] = fpu.has_rounded()

    words, values = np.array([2**60 + 1, 3]), np.array([0.1, -1.0])
    compiled(kernel)(words, values)
    assert (words[1], values[0]) == (0, 3.25)


class Job(NamedTuple):
    scale: int
    pairs: tuple[Pair, ...]
    total: int = 0


class Memory(Scratch):
    count: int
    values: Annotated[Floats, 4]


def test_structs_and_pointers():
    def kernel(job: Job, memory: Memory):
        memory.count = 0
        for i in range(2):
            (memory.values + 1)[i] = item(job.pairs, i).high * job.scale
            memory.count += 2
        report(job, "total", ints(field_address(memory, "count"))[0])

    job, memory = np.array(jobs.pack(Job(10, (Pair(1, 2), Pair(3, 4))))), np.zeros(12)
    compiled(kernel)(job, memory)
    assert (job[2], memory[8:].tolist()) == (4, [0, 20, 40, 0])


def test_a_plain_loop_is_vectorised():
    def kernel(sums: Floats, values: Floats, first: int, stop: int):
        for i in range(first, stop):
            sums[i + 1] += max(values[i], 0.0)

    assert " x double>" in str(optimise(kernel, "entry", target.machine()))


def test_a_separate_helper_stays_a_function():
    @separate_helper
    def first(words):
        words[0] += ordered(words[1], words[2]).low

    def kernel(words: Ints):
        first(words)

    functions = optimise(kernel, "entry", target.machine()).functions
    assert {each.name for each in functions if not each.is_declaration} == {"entry", "first"}


vector = traced(lambda: constant(0.0, F64, 4))


@helper
def recursive(a):
    return recursive(a)


@helper
def two_results(a):
    if a:
        return 1
    return 1.0


def refusals():
    """Each kernel's docstring is its error, which is on its last line unless a comment marks another."""

    def int_or_float(out: Ints):
        """`value` may be float or int"""
        value = 0
        if out[0]:
            value = 0.5
        out[0] = value > 0

    def changed_in_loop(out: Floats):
        """`total` is int before this loop, and float in it"""
        total = 0
        for i in range(4):  # here
            total += out[i]

    def mixed_alternatives(out: Floats):
        """this expression may be float or int"""
        out[0] = out[1] if out[2] else 0

    def mixed_results(out: Floats):
        """the result may be int or float"""
        two_results(out[0])

    def unassigned(out: Ints):
        """`last` may not have been assigned"""
        for i in range(out[0]):
            last = i
        out[0] = last

    def undefined(out: Ints):
        """`missing` is not defined"""
        out[0] = missing  # noqa: F821

    def truncated(out: Ints):
        """expected int, not float"""
        out[0] = out[1] / 2

    def float_index(out: Floats):
        """expected int, not float"""
        out[out[0]] = 1.0

    def float_bits(out: Floats):
        """expected int, not float"""
        out[0] = out[1] & 1

    def too_big(out: Ints):
        """does not fit a signed 64-bit integer"""
        out[0] &= 2**63

    def long_shift(out: Ints):
        """a shift must be by 0 to 63"""
        out[0] >>= 64

    def inverted_bool(out: Ints):
        """use `not`"""
        out[0] = ~(out[1] > 0)

    def power(out: Ints):
        """** takes constants"""
        out[0] = 2 ** out[1]

    def pointer_as_truth(out: Ints):
        """expected a number, not Ints"""
        out[0] = not out

    def vector_arithmetic(out: Floats):
        """expected a number, not <4 x double>"""
        out[0] = vector() + 1

    def varying_tuple_index(out: Ints):
        """must be a constant"""
        out[0] = (1, 2)[out[1]]

    def wrong_length(out: Ints):
        """cannot unpack (int, int, int) into 2 targets"""
        out[0], out[1] = 1, 2, 3

    def loop_over_tuple(out: Ints):
        """`for` takes a range"""
        for i in (1, 2):  # here
            out[i] = 0

    def zero_step(out: Ints):
        """must not be 0"""
        range(0, out[0], 0)

    def statement(out: Ints):
        """do not support `assert out[0]`"""
        assert out[0]

    def expression(out: Ints):
        """do not support `[1, 2]`"""
        out[0] = [1, 2][0]

    def plain_function(out: Floats):
        """cannot call exp"""
        out[0] = math.exp(out[0])

    def wrong_arguments(out: Ints):
        """missing a required argument: 'b'"""
        ordered(1)

    def recursion(out: Ints):
        """do not support recursion"""
        recursive(1)

    def unknown_field(job: Job):
        """Job has no field `size`"""
        report(job, "total", job.size)

    def read_only_field(job: Job):
        """`scale` of Job is read-only"""
        report(job, "scale", 1)

    return locals().values()


@pytest.mark.parametrize("kernel", refusals(), ids=lambda kernel: kernel.__name__)
def test_an_error_names_the_function_and_the_line(kernel):
    lines, first = inspect.getsourcelines(kernel)
    offset = next((i for i, line in enumerate(lines) if "# here" in line), len(lines) - 1)
    with pytest.raises(CompileError) as error:
        optimise(kernel, "entry", target.machine())
    assert kernel.__doc__ in str(error.value)
    assert str(error.value).endswith(f"in {kernel.__name__} ({__file__}, line {first + offset})")
