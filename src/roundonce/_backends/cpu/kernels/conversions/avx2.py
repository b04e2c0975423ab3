"""AVX2's instructions on narrow lanes, for which LLVM has no portable form. Each takes whole registers."""

from typing import Any

from llvmlite import ir

from roundonce._backends.cpu.compiler.vectors import I8, I16, Vec, llvm_call, vector_type

BYTES = 32
_WORDS = BYTES // 2


def _call(name: str, element: Any, *arguments: Vec) -> Vec:
    result = vector_type(element, 8 * BYTES // element.width)
    return Vec(llvm_call(f"llvm.x86.avx2.{name}", result, *(each.value for each in arguments)))


def halves(words: Vec) -> tuple[Vec, Vec]:
    return words.pick(list(range(_WORDS))), words.pick(list(range(_WORDS, BYTES)))


def look_up(table: list[int], places: Vec) -> Vec:
    """Replace each byte by that entry of a table of at most 16."""
    return _call("pshuf.b", I8, Vec(ir.Constant(vector_type(I8, BYTES), (table + [0] * 16)[:16] * 2)), places)


def multiply_rounding(left: Vec, right: Vec) -> Vec:
    """Return the product of signed words over 2**15, rounded to nearest with ties up."""
    return _call("pmul.hr.sw", I16, left, right)


def pack(first: Vec, second: Vec) -> Vec:
    """Saturate signed words to bytes. They come out in `packing_order(8)`."""
    return _call("packsswb", I8, first, second)


def packing_order(run: int) -> list[int]:
    """List 32 lanes with the middle two of every four runs swapped. Twice over, that restores the order."""
    return [lane + run * (0, 1, -1, 0)[lane // run % 4] for lane in range(BYTES)]
