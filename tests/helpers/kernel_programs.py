"""Compiling a function as a kernel, and drawing random programs in the kernels' language."""

import ctypes
import math
import re

import llvmlite.binding as llvm

from roundonce._backends.cpu import target
from roundonce._backends.cpu.compiler.lowering import optimise

WORDS = 8  # in each of a program's two arrays
INTEGERS = [0, 1, -1, 2, 3, -3, 7, 8, -8, 63, 64, 1000]
FLOATS = [0.0, -0.0, 1.0, -1.0, 0.5, 0.1, -2.5, 3.0, 1e-310, 2.0**53, -1e300, math.inf, -math.inf, math.nan]


def compiled(kernel):
    """Return a kernel as a function of arrays."""
    machine, linker = target.machine(), llvm.create_lljit_compiler(use_jit_link=target.HAS_JITLINK)
    code = machine.emit_object(optimise(kernel, "entry", machine))
    builder = llvm.JITLibraryBuilder().add_object_img(code).add_current_process().export_symbol("entry")
    library = builder.link(linker, "test")

    def run(*arrays, linker=linker):
        signature = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * len(arrays))
        signature(library["entry"])(*[each.ctypes.data for each in arrays])

    return run


class Undefined(ArithmeticError):
    """A program has gone where a kernel need not mean what Python does."""


def _only_if(holds):
    def guard(value):
        if not holds(value):
            raise Undefined
        return value

    return guard


# Python calls these, and the kernel's source is without them.
GUARDS = {
    "fits": _only_if(lambda value: -(2**63) <= value < 2**63),
    "exact": _only_if(lambda value: abs(value) <= 2**53),
    "signed": _only_if(lambda value: not math.isnan(value)),
}


def _split(text):
    return re.split(r"\s{3,}", text.strip())


# In a form, I, F and B stand for expressions of each type, and T for any of them.
_FORMS = {
    "I": _split("""
        fits(I + I)   fits(I - I)   fits(I * I)   fits(-I)   fits(abs(I))   (+I)   fits(I ** 2)
        fits(I // (I or 5))   (I % (I or -5))   (I // 8)   (I % 8)   fits(I // -1)   (I % 7)
        fits(divmod(I, I or 2)[0])   fits(I << (I & 7))   (I >> (I & 63))   (I & I)   (I | I)   (I ^ I)
        (~int(I))   min(I, I)   max(I, I, I)   (I if T else I)   (I and I)   (I or I)   B
        fits(int(F if -1e9 < x < 1e9 else 2.5))   words[I & 7]   (words + (I & 3))[I & 3]   (I, F, I)[-1]
    """),
    "F": _split("""
        (F + F)   (F - F)   (F * F)   (F / (F or 3.0))   (F // (F or 0.3))   (F % (F or -0.3))   (-F)
        (F + I)   (I - F)   (I * F)   (exact(I) / exact(I or 3))   (I % (F or 2.0))   float(T)   abs(F)
        math.fabs(T)   math.sqrt(abs(F))   math.copysign(T, signed(T))   min(F, F)   max((F, F, F))
        (F if T else F)   (F and F)   (F or F)   values[I & 7]   float(max(exact(I), F))
    """),
    "B": _split("""
        (I < I)   (F < F)   (exact(I) < F)   (I <= I)   (F <= F)   (exact(I) <= F)   (I == I)   (F == F)
        (exact(I) == F)   (I != I)   (F != F)   (exact(I) != F)   (I > I >= I)   (F >= F > F)
        (I in (I, I, 3))   (I not in (I, 0))   (not T)   bool(T)   (B and B)   (B or B)   (B & B)   (B | B)
        (B ^ B)   (B if T and T or T else B)   min(B, B)   math.isnan(F)   math.isinf(F)   math.isfinite(T)
    """),
}
_CALLS = {"I": "{}(words, values, I, F)[0]", "F": "{}(words, values, *(I, F), p=B)[1]"}
_NAMES = {"I": "abi", "F": "xy", "B": "pq"}
_CONSTANTS = {"I": INTEGERS, "F": FLOATS, "B": [False, True]}
_SIMPLE = _split("""
    a = int(I)   b = int(I)   i = int(I)   x = F   y = F   p = B   q = B   a = b = int(I)   a, b = b, int(I)
    x, (y, p) = y, (F, B)   a ^= I   b //= I or 2; fits(b)   a -= I; fits(a)   x += T   words[I & 7] = I
    values[I & 7] = F   words[I & 7] &= I   values[I & 7] *= T   words[I & 7], a = a, int(I)
    a, words[a & 7] = int(I), I
""")
_LOOPS = _split("""
    for i in range(I % 6):   for _ in range(8):   for i in range(I % 9, I % 5 - 2, -2):
    for a in range(I % 5, I % 7, I % 5 - 2 or 1):
""")
_RETURN = "return int(I), F"


class Program:
    """A few helpers, each of which may call those before it, and a kernel that calls the last."""

    def __init__(self, random):
        self._random, self._helpers, lines = random, [], []
        for name in ("first", "second", "third")[: random.randint(1, 3)]:
            lines += [
                random.choice(["@helper", "@separate_helper"]),
                f"def {name}(words, values, a, x, p=False):",
                " a, b, i, y, q = int(a), words[1], 2, values[1], True",
                *self._block(1, in_loop=False),
                " words[1] ^= b; words[2] ^= i ^ p << 8 ^ q << 9; values[1] = y",
                " return a, x",
            ]
            self._helpers.append(name)
        lines += ["def kernel(words: Ints, values: Floats):"]
        lines += [f" words[0], values[0] = {name}(words, values, words[0], values[0], words[2] > 0)"]
        self.guarded = self.source = "\n".join(lines) + "\n"
        for guard in GUARDS:
            self.source = self.source.replace(f"{guard}(", "(")

    def _fill(self, form, depth):
        return "".join(self._expression(each, depth) if each in "IFBT" else each for each in form)

    def _expression(self, kind, depth):
        choice, chance = self._random.choice, self._random.random()
        kind = choice("IFB") if kind == "T" else kind
        if depth and chance < 0.03 and self._helpers and kind in _CALLS:
            return self._fill(_CALLS[kind], depth - 1).format(choice(self._helpers))
        if depth and chance < 0.6:
            return self._fill(choice(_FORMS[kind]), depth - 1)
        return choice(_NAMES[kind]) if self._random.random() < 0.7 else f"({choice(_CONSTANTS[kind])})"

    def _block(self, level, in_loop):
        lines = []
        for _ in range(self._random.randint(3, 5) if level == 1 else self._random.randint(1, 2)):
            lines += self._statement(level, in_loop)
        return lines

    def _statement(self, level, in_loop):
        def line(form):
            return " " * level + self._fill(form, 3)

        def block(in_loop=in_loop):
            return self._block(level + 1, in_loop)

        choice = self._random.choice
        match choice(["if", "else", "exit", "for", "while", "", "", "", ""]) if level < 4 else "":
            case "if":
                return [line("if T:"), *block()]
            case "else":
                return [line("if B:"), *block(), line("elif T or T:"), *block(), line("else:"), *block()]
            case "exit":
                leave = choice(["break", "continue", _RETURN] if in_loop else [_RETURN])
                return [line("if B and T:"), *block(), line(f" {leave}")]
            case "for":
                return [line(choice(_LOOPS)), *block(in_loop=True)]
            case "while":
                head = [f"turns{level} = 0", f"while turns{level} < 3 and T:", f" turns{level} += 1"]
                return [*map(line, head), *block(in_loop=True)]
        return [line(choice(_SIMPLE))]
