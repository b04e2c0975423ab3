"""Pack kernels, which widen lines into panels and measure them on the way.

A panel holds as many lines as a vector has lanes: the first element of each, then the second, and so on. The
last line is repeated to fill the last panel, and zeros fill the last run of terms.
"""

from collections.abc import Callable
from typing import NamedTuple

from roundonce._backends.cpu.compiler.intrinsics import multiply_add, prefetch
from roundonce._backends.cpu.compiler.loops import repeat, when
from roundonce._backends.cpu.compiler.vectors import I32, Vec, concatenate, join, load, store, traced, where
from roundonce._backends.cpu.jobs import CACHE_LINE
from roundonce._backends.cpu.kernels.conversions.formats import element_type
from roundonce._backends.cpu.kernels.products.simd import SHUFFLE_BYTES, smaller, transpose, tree_sum, widen
from roundonce._backends.cpu.product_jobs import VECTOR_BYTES
from roundonce._core.dtypes import FLOAT32, DType

CHUNK = 8  # terms packed at a time
FLOAT32_RUN = 16  # terms that are summed in a float32 register
_UNDERFLOW_ALLOWANCE = 2.0**-110
_AHEAD = 16  # lines or terms


class Panels(NamedTuple):
    dtype: DType

    @property
    def lanes(self) -> int:
        return VECTOR_BYTES // self.dtype.size

    @property
    def depth(self) -> int:
        """The most terms in a panel. A tile's panels of `b` must stay in the first-level cache."""
        return 128 if self.dtype is FLOAT32 or VECTOR_BYTES > 32 else 192

    @property
    def run(self) -> int:
        return FLOAT32_RUN if self.dtype is FLOAT32 else CHUNK

    @property
    def pitch(self) -> int:
        """In bytes. The extra line keeps panels from sharing the cache's sets."""
        return self.depth * VECTOR_BYTES + CACHE_LINE


def _float32_squares(terms: list[Vec], roundings: Vec) -> Vec:
    """Weigh each square by the roundings that its term goes through, of which the first has the most."""
    weight = terms[0].like(roundings.to("sitofp", terms[0].element))
    pairs = [
        multiply_add(terms[i], terms[i], terms[i + 1] * terms[i + 1]) * (weight - i)
        for i in range(0, CHUNK, 2)
    ]
    bits = terms[0].to("bitcast", I32)
    for term in terms[1:]:
        bits = bits | term.to("bitcast", I32)
    return tree_sum(pairs) + where((bits << 1).differs(0), _UNDERFLOW_ALLOWANCE, weight.like(0.0))


def _float64_squares(terms: list[Vec]) -> Vec:
    return tree_sum(
        [multiply_add(terms[i], terms[i], terms[i + 1] * terms[i + 1]) for i in range(0, CHUNK, 2)]
    )


def pack_kernel(source: DType, wide: DType) -> Callable[..., None]:
    """The kernel adds each line's squares to `squares`, which has the panels' type."""
    panels, size, element = Panels(wide), source.size, element_type(source)
    lanes = panels.lanes
    piece = min(CHUNK, SHUFFLE_BYTES // size)

    def widen_all(parts: list[Vec]) -> list[Vec]:
        """Take elements that are in a panel's order."""
        together = max(1, lanes // parts[0].count)
        groups = [concatenate(parts[i : i + together]) for i in range(0, len(parts), together)]
        return [vector for group in groups for vector in widen(group, source, wide)]

    @traced
    def pack_all(to: Vec, squares: Vec, at: Vec, lines: Vec, depth: Vec, stride: Vec, step: Vec) -> None:
        padded, whole_chunks = depth + (panels.run - 1) & -panels.run, depth & -CHUNK

        def put(line: Vec, term: Vec, terms: list[Vec]) -> None:
            panel = to + (line >> lanes.bit_length() - 1) * panels.pitch + term * VECTOR_BYTES
            for i, vector in enumerate(terms):
                store(panel + i * VECTOR_BYTES, vector)
            if wide is FLOAT32:
                later_runs = padded - (term & -FLOAT32_RUN) >> FLOAT32_RUN.bit_length() - 1
                added = _float32_squares(terms, later_runs + FLOAT32_RUN - (term & FLOAT32_RUN - 1))
            else:
                added = _float64_squares(terms)
            store(squares + line * wide.size, load(squares + line * wide.size, added.element, lanes) + added)

        def starts_of(line: Vec) -> list[Vec]:
            return [at + smaller(line + i, lines - 1) * stride for i in range(lanes)]

        def along_lines(line: Vec) -> None:
            starts = starts_of(line)

            def chunk(term: Vec) -> None:
                with when((term * size & CACHE_LINE - 1) < 1):
                    for start in starts:
                        prefetch(start + stride * _AHEAD + term * size)
                parts = [
                    part
                    for i in range(0, CHUNK, piece)
                    for part in transpose(
                        [load(start + (term + i) * size, element, piece) for start in starts]
                    )
                ]
                put(line, term, widen_all(parts))

            for start in starts:  # a line that begins within a cache line ends in one more
                prefetch(start + stride * _AHEAD + depth * size - 1)
            repeat(0, whole_chunks, CHUNK, chunk)

        def across_lines(term: Vec) -> None:
            starts = [at + (term + i) * step for i in range(CHUNK)]

            def fetch(offset: Vec) -> None:
                for start in starts:
                    prefetch(start + step * _AHEAD + offset)

            def chunk(line: Vec) -> None:
                put(line, term, widen_all([load(start + line * size, element, lanes) for start in starts]))

            repeat(0, lines * size + (CACHE_LINE - 1), CACHE_LINE, fetch)
            repeat(0, lines & -lanes, lanes, chunk)

        def one_by_one(line: Vec) -> None:
            """Pack what the quicker ways have left."""
            starts, panel = starts_of(line), to + (line >> lanes.bit_length() - 1) * panels.pitch

            def gather(term: Vec) -> None:
                offset = smaller(term, depth - 1) * step
                (values,) = widen(join([load(start + offset, element, 1) for start in starts]), source, wide)
                store(panel + term * VECTOR_BYTES, where(term < depth, values, values.like(0.0)))

            def measure(term: Vec) -> None:
                rows = [panel + (term + i) * VECTOR_BYTES for i in range(CHUNK)]
                put(line, term, [load(row, element_type(wide), lanes) for row in rows])

            first = where(is_along | is_across & (line + lanes < lines + 1), whole_chunks, line.like(0))
            repeat(first, padded, 1, gather)
            repeat(first, padded, CHUNK, measure)

        is_along = (step > size - 1) & (step < size + 1)
        is_across = (stride > size - 1) & (stride < size + 1) & step.differs(size)
        with when(is_along):
            repeat(0, lines, lanes, along_lines)
        with when(is_across):
            repeat(0, whole_chunks, CHUNK, across_lines)
        repeat(0, lines, lanes, one_by_one)

    def pack(to: int, squares: int, at: int, lines: int, depth: int, stride: int, step: int) -> None:
        pack_all(to, squares, at, lines, depth, stride, step)

    return pack
