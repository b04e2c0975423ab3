"""Estimating a block from packed panels, a tile of registers at a time."""

import math
from collections.abc import Callable, Iterable
from typing import TypeAlias

from roundonce._backends.cpu.compiler import fpu
from roundonce._backends.cpu.compiler.intrinsics import address_of, call, multiply_add, prefetch
from roundonce._backends.cpu.compiler.loops import repeat, when
from roundonce._backends.cpu.compiler.lowering import helper
from roundonce._backends.cpu.compiler.structs import Floats
from roundonce._backends.cpu.compiler.vectors import F64, Vec, constant, load, store, traced, where
from roundonce._backends.cpu.jobs import CACHE_LINE
from roundonce._backends.cpu.kernels.conversions.formats import element_type
from roundonce._backends.cpu.kernels.products.block import Block, depth_offset, piece_at
from roundonce._backends.cpu.kernels.products.bounds import DOUBTED, FLOAT64_UNIT
from roundonce._backends.cpu.kernels.products.packing import FLOAT32_RUN, Panels
from roundonce._backends.cpu.kernels.products.simd import LANES, fill, prefetch_closely, square_root, widen
from roundonce._backends.cpu.product_jobs import (
    MOST_COLUMNS,
    MOST_ROWS,
    TILE_ROWS,
    TILE_VECTORS,
    VECTOR_BYTES,
    Packed,
    ProductJob,
)
from roundonce._core.dtypes import FLOAT32, DType

_FLOAT32_UNIT = 2.0**-FLOAT32.precision
_GROUP = 96  # columns packed at a time
_UNROLLED = 4
_AHEAD_BYTES = 512
_SAFE_FLOAT32_SQUARES = 2.0**120  # no float32 sum of two such lines' products overflows

# Places in a block's working memory, in words.
_ROW_SQUARES, _COLUMN_SQUARES = 0, MOST_ROWS
_ROUNDED = _COLUMN_SQUARES + MOST_COLUMNS
_RUN_SUMS = _ROUNDED + MOST_COLUMNS
_B_PANELS = _RUN_SUMS + TILE_ROWS * TILE_VECTORS * LANES

_Sums: TypeAlias = Callable[[], Iterable[Vec]]


def _tile(panels: Panels, vectors: int, a: Vec, b: Vec, depth: Vec, run_sums: Vec) -> _Sums:
    """Sum a tile, and return a function that gives its sums as float64, row by row."""
    element, lanes = element_type(panels.dtype), panels.lanes
    empty = [constant(0.0, element, lanes)] * (TILE_ROWS * vectors)

    def add_terms(first: Vec, count: int, sums: list[Vec]) -> list[Vec]:
        for term in range(count):
            offset = (first + term) * VECTOR_BYTES
            if term * VECTOR_BYTES % CACHE_LINE == 0:
                prefetch_closely(a + offset + _AHEAD_BYTES)
            columns = [load(b + offset + i * panels.pitch, element, lanes) for i in range(vectors)]
            for row in range(TILE_ROWS):
                factor = load(a + offset + row * panels.dtype.size, element, 1)
                for i, column in enumerate(columns, row * vectors):
                    if i < len(sums):
                        sums[i] = multiply_add(column, factor, sums[i])
                    else:
                        sums.append(column * factor)
        return sums

    if panels.dtype is not FLOAT32:
        totals = repeat(0, depth, _UNROLLED, lambda term, *sums: add_terms(term, _UNROLLED, [*sums]), empty)
        return lambda: totals

    # Short runs keep the number of roundings low. No register is left for their total.
    places = [run_sums + i * VECTOR_BYTES for i in range(len(empty))]

    def add_run(term: Vec) -> None:
        for place, total in zip(places, add_terms(term, FLOAT32_RUN, []), strict=True):
            store(place, load(place, element, lanes) + total)

    for place in places:
        store(place, empty[0])
    repeat(0, depth, FLOAT32_RUN, add_run)
    halves = [place + half for place in places for half in (0, VECTOR_BYTES // 2)]
    return lambda: (load(half, element, LANES).to("fpext", F64) for half in halves)


def _strip_adder(panels: Panels) -> Callable[..., None]:
    lanes, size = panels.lanes, panels.dtype.size

    @traced
    def add_strip(
        sums: Vec,
        pitch: Vec,
        a: Vec,
        b: Vec,
        rows: Vec,
        columns: Vec,
        depth: Vec,
        resumes: Vec,
        run_sums: Vec,
    ) -> None:
        """Add the products of every row with one tile's width of columns, or what is left of them."""

        def add_tile(row: Vec, vectors: int) -> None:
            starts = [address_of(sums) + (row + i) * pitch * 8 for i in range(TILE_ROWS)]
            width = 8 * lanes * vectors
            for start in starts:
                for offset in (*range(0, width, CACHE_LINE), width - 1):
                    prefetch(start + offset)
            panel = a + (row >> lanes.bit_length() - 1) * panels.pitch + (row & lanes - 1) * size
            tile = _tile(panels, vectors, panel, b, depth, address_of(run_sums))
            places = [start + offset for start in starts for offset in range(0, width, VECTOR_BYTES)]
            for resumed in (True, False):
                with when(resumes > 0 if resumed else resumes < 1):
                    for place, total in zip(places, tile(), strict=True):
                        store(place, load(place, F64, LANES) + total if resumed else total)

        for vectors in range(1, TILE_VECTORS + 1):
            fits = columns > lanes * (vectors - 1)
            with when(fits if vectors == TILE_VECTORS else fits & (columns < lanes * vectors + 1)):
                repeat(0, rows, TILE_ROWS, lambda row, vectors=vectors: add_tile(row, vectors))

    return add_strip


def packed_kernel(wide: DType) -> Callable[..., None]:
    panels = Panels(wide)
    lanes, size, most, panel_pitch = panels.lanes, wide.size, panels.depth, panels.pitch
    width = TILE_VECTORS * lanes
    a_panels = _B_PANELS + _GROUP // lanes * panel_pitch // 8
    add_strip = _strip_adder(panels)

    @traced
    def norm(squares: Vec, line: Vec) -> Vec:
        """A line that holds a NaN, or in float64 an infinity, gives sums that need no bound."""
        (total,) = widen(load(address_of(squares) + line * size, element_type(wide), 1), wide)
        if wide is not FLOAT32:
            return where(total < math.inf, square_root(total), total.like(0.0))
        return where(
            total.differs(total), 0.0, where(total > _SAFE_FLOAT32_SQUARES, DOUBTED, square_root(total))
        )

    @traced
    def error_unit(roundings: Vec) -> Vec:
        """The squares of float32 panels are weighted by their roundings already."""
        return constant(_FLOAT32_UNIT, F64) if wide is FLOAT32 else roundings.to("sitofp", F64) * FLOAT64_UNIT

    @helper
    def add_piece(job: ProductJob, method: Packed, block: Block, position: int, depth: int) -> None:
        rounded: Floats = block.work + _ROUNDED
        a, b = address_of(block.work + a_panels), address_of(block.work + _B_PANELS)
        a_at, b_at = (
            block.a + depth_offset(job, job.a, position),
            block.b + depth_offset(job, job.b, position),
        )
        call(method.a_kernel, a, block.work + _ROW_SQUARES, a_at, block.rows, depth, job.a.stride, job.a.step)
        for group in range(0, block.columns, _GROUP):
            lines = min(_GROUP, block.columns - group)
            squares = address_of(block.work + _COLUMN_SQUARES) + group * size
            call(
                method.b_kernel,
                b,
                squares,
                b_at + group * job.b.stride,
                lines,
                depth,
                job.b.stride,
                job.b.step,
            )
            for line in range(0, lines, width):
                strip = (group + line) // width
                if rounded[strip] == 0:
                    fpu.clear_rounded()
                add_strip(
                    block.sums + (group + line),
                    job.blocks.pitch,
                    a,
                    b + line // lanes * panel_pitch,
                    block.rows,
                    lines - line,
                    depth,
                    position - block.first,
                    block.work + _RUN_SUMS,
                )
                if rounded[strip] == 0 and fpu.has_rounded():
                    rounded[strip] = 1.0

    def estimate(job: ProductJob, method: Packed, block: Block) -> None:
        fill(block.work + _ROW_SQUARES, MOST_ROWS, 0.0)
        fill(block.work + _COLUMN_SQUARES, MOST_COLUMNS, 0.0)
        fill(block.work + _ROUNDED, block.columns // width + 1, 0.0 if block.trusts_flag else 1.0)
        position, pieces = block.first, 0
        while position < block.stop:
            depth = piece_at(job, position, block.stop, most)
            add_piece(job, method, block, position, depth)
            position, pieces = position + depth, pieces + 1
        unit = error_unit(min(most, job.run) + pieces)
        has_rounded = False
        for column in range(block.columns):
            block.column_norms[column] = norm(block.work + _COLUMN_SQUARES, column)
            block.bounds[column] = block.column_norms[column] * block.work[_ROUNDED + column // width]
            has_rounded |= block.bounds[column] != 0
        for row in range(block.rows):
            block.row_norms[row] = norm(block.work + _ROW_SQUARES, row)
            block.row_bounds[row] = unit * block.row_norms[row] if has_rounded else 0.0
        block.bounds_pitch = 0

    return estimate
