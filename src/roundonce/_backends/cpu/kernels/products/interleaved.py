"""Estimating dot products whose lines lie side by side, as a depthwise convolution has them.

Each lane has a column, and several rows share its line of `b`. Both factors are read where they lie, so
the lines of `a` may overlap as windows do.
"""

from collections.abc import Callable

from roundonce._backends.cpu.compiler import fpu
from roundonce._backends.cpu.compiler.intrinsics import call, ints, multiply_add
from roundonce._backends.cpu.compiler.loops import repeat
from roundonce._backends.cpu.compiler.lowering import helper
from roundonce._backends.cpu.compiler.structs import Floats, Ints
from roundonce._backends.cpu.compiler.vectors import I64, Vec, load, magnitude, store, traced, where
from roundonce._backends.cpu.kernels.products.block import Block, depth_offset, piece_at
from roundonce._backends.cpu.kernels.products.bounds import FLOAT64_UNIT, add_estimates, scale_bounds
from roundonce._backends.cpu.kernels.products.simd import LANES, fill, read_widened, zeros
from roundonce._backends.cpu.product_jobs import SPLIT_SIDE, Interleaved, ProductJob
from roundonce._core.dtypes import DType

_ROWS, _VECTORS = 4, 2  # in a tile, which stays in registers
_DEPTH = 128  # terms at a time

# Places in a block's working memory, in words.
_VALUES, _MAGNITUDES, _TERMS = (each * SPLIT_SIDE * (SPLIT_SIDE + 8) for each in range(3))


def multiply_kernel(source: DType, takes_magnitudes: bool) -> Callable[..., None]:
    """`terms` lists where each term's two factors lie, in the first row and column."""

    @traced
    def multiply_all(
        to: Vec, pitch: Vec, terms: Vec, depth: Vec, rows: Vec, columns: Vec, apart: Vec
    ) -> None:
        def read(address: Vec, count: int) -> list[Vec]:
            values = read_widened(address, source, count)
            return list(map(magnitude, values)) if takes_magnitudes else values

        def tile(top: Vec, column: Vec, count: int) -> None:
            left, vectors = column * source.size, -(-count // LANES)
            starts = [where(top + i < rows, top + i, top) * apart + left for i in range(_ROWS)]

            def add(term: Vec, *sums: Vec) -> list[Vec]:
                a, b = (load(terms + term * 16 + place, I64, 1) for place in (0, 8))
                factors = [each for start in starts for each in read(a + start, count)]
                return list(map(multiply_add, factors, read(b + left, count) * _ROWS, sums))

            for i, total in enumerate(repeat(0, depth, 1, add, [zeros(min(count, LANES))] * _ROWS * vectors)):
                store(to + ((top + i // vectors) * pitch + column + i % vectors * LANES) * 8, total)

        def strip(top: Vec) -> None:
            width = _VECTORS * LANES
            repeat(0, columns & -width, width, lambda column: tile(top, column, width))
            repeat(columns & -width, columns, 1, lambda column: tile(top, column, 1))

        repeat(0, rows, _ROWS, strip)

    def multiply(to: int, pitch: int, terms: int, depth: int, rows: int, columns: int, apart: int) -> None:
        multiply_all(to, pitch, terms, depth, rows, columns, apart)

    return multiply


@helper
def _list_terms(job: ProductJob, block: Block, terms: Ints, first: int, depth: int) -> None:
    done = 0
    while done < depth:
        position = first + done
        a, b = block.a + depth_offset(job, job.a, position), block.b + depth_offset(job, job.b, position)
        count = piece_at(job, position, first + depth, depth)
        for i in range(count):
            terms[2 * (done + i)], terms[2 * (done + i) + 1] = a + i * job.a.step, b + i * job.b.step
        done += count


@helper
def _multiply(job: ProductJob, block: Block, kernel: int, to: Floats, depth: int) -> None:
    call(
        kernel, to, job.blocks.pitch, block.work + _TERMS, depth, block.rows, block.columns, job.paired_stride
    )


def estimate(job: ProductJob, method: Interleaved, block: Block) -> None:
    pitch, columns, values = job.blocks.pitch, block.columns, block.work + _VALUES
    position = block.first
    while position < block.stop:
        depth = min(_DEPTH, block.stop - position)
        _list_terms(job, block, ints(block.work + _TERMS), position, depth)
        fpu.clear_rounded()
        _multiply(job, block, method.multiply_kernel, values, depth)
        errors, unit = values, 0.0
        if fpu.has_rounded() or not job.trusts_flag:
            errors, unit = block.work + _MAGNITUDES, depth * FLOAT64_UNIT
            _multiply(job, block, method.magnitude_kernel, errors, depth)
        is_exact = unit == 0 and depth == block.stop - block.first
        if position == block.first:
            block.bounds_pitch = 0 if is_exact else pitch
            fill(block.bounds, columns + (block.rows - 1) * block.bounds_pitch, 0.0)
            fill(block.sums, 0 if is_exact else block.rows * pitch, 0.0)
        for row in range(block.rows):
            at = row * pitch
            block.row_bounds[row] = 0.0 if is_exact else 1.0
            if is_exact:
                scale_bounds(block.sums + at, values + at, 1.0, columns)
            else:
                add_estimates(block.sums + at, block.bounds + at, values + at, errors + at, unit, columns)
        position += depth
