"""The matmul primitive: choosing between tiles and dot products, and cutting long sums into pieces."""

from typing import Any

import torch
import triton

from roundonce._backends.axes import axes_of, merge
from roundonce._backends.triton import sums
from roundonce._backends.triton.jobs import (
    ALIGNMENT,
    JOINED_ROWS,
    LONGEST_PIECE,
    PIECES,
    WHOLE_ROWS,
    Array,
    Count,
    Estimates,
    SumJob,
)
from roundonce._backends.triton.kernels.formats import fits_float32
from roundonce._backends.triton.kernels.products_dots import redo_products, sum_products
from roundonce._backends.triton.kernels.products_tiles import measure_lines, multiply_tiles
from roundonce._backends.triton.launch import (
    IS_INTERPRETED,
    TILE,
    array_of,
    ceil_div,
    covering,
    empty,
    launch,
    layout,
    offset_type,
    tile_side,
)
from roundonce._backends.triton.moves import fill
from roundonce._backends.triton.release import RELEASE
from roundonce._backends.triton.shielding import shielded
from roundonce._backends.triton.sums import Tile
from roundonce._core.dtypes import FLOAT64
from roundonce._core.plans import Matmul, Reduce
from roundonce._core.views import View

SHORTEST_TILED_PIECE = 512  # terms
_SHORTEST_DOT_PIECE = 64  # terms for each thread
_LEAST_SIDE, _SIDE = 16, 64  # a tile's rows or columns
_BUSY_TILES = 256  # two for each processor of a large card
_MOST_LOADS = 4
_FEW_REDO_TERMS, _REDO_TERMS = 128, 512


def _compiler() -> str:
    """Name the back end that Triton compiles with."""
    if IS_INTERPRETED:
        return "interpreter"
    return str(triton.runtime.driver.active.get_current_target().backend)


def has_float64(device: torch.device) -> bool:
    """Another vendor's chip may call itself `cuda`, so ask Triton."""
    if device.type == "xpu":
        return bool(torch.xpu.get_device_properties(device).has_fp64)
    return _compiler() in ("cuda", "hip", "interpreter")


def _dot_options() -> dict[str, Any]:
    """Triton 3.6 aborts on AMD's float64 matrix instruction. Asked for a size that has none, it uses FMA."""
    return {"matrix_instr_nonkdim": 32} if RELEASE < (3, 9) and _compiler() == "hip" else {}


def _misuses_tensor_memory() -> bool:
    """Triton 3.6 gives a tile of 64 rows to that of sm_100, which holds no float64. Fewer get FMA."""
    is_suspect = RELEASE < (3, 9) and _compiler() == "cuda"
    return is_suspect and 100 <= triton.runtime.driver.active.get_current_target().arch < 120


def _as_reduction(plan: Matmul) -> Reduce:
    """Give `a` the axis of columns and `b` that of rows."""
    out, a, b, _ = plan
    rank = out.ndim
    shape = (*out.shape, *a.shape[rank - 1 :])
    a_strides = (*a.strides[: rank - 1], 0, *a.strides[rank - 1 :])
    b_strides = (*b.strides[: rank - 2], 0, *b.strides[rank - 2 :])
    return Reduce(out, a.restride(shape, a_strides), 1, b.restride(shape, b_strides))


def _lay_out_matrices(plan: Matmul) -> SumJob:
    """Return a job whose rows and columns are the result's own."""
    out, a, _, b, _ = _as_reduction(plan)
    assert b is not None
    rank = out.ndim

    def array(view: View) -> Array:
        return array_of(view, layout(view, axes_of(view, 0, rank - 1)), axes_of(view, rank - 1, rank))

    axes = zip(a.shape[rank:], a.strides[rank:], b.strides[rank:], strict=True)
    summed, terms = merge(sorted(axes, key=lambda axis: -max(axis[1:]))), a.size // out.size
    a_terms, b_terms = layout(a, summed, 0), layout(b, summed, 1)
    return SumJob(
        array(a),
        array(out),
        out.shape[-1],
        sums.count_terms(terms, a_terms, b_terms),
        Count.of(1),
        factor=array(b),
        source_terms=a_terms,
        factor_terms=b_terms,
        base=() if plan.add is None else array(plan.add),
    )


class _Product:
    """The launches of one product. Every allocation comes before the first write to the result."""

    def __init__(self, plan: Matmul, job: SumJob) -> None:
        self._job, self._whole_job, self._rows = job, job, plan.out.size // job.width
        self._views, self._device = list(filter(None, plan)), plan.out.owner.device
        self._pieces, self._piece = 1, job.terms.number

    def _launch(self, kernel: Any, programs: int, *arguments: Any, **constants: Any) -> None:
        # Measures take two words a line, and there are no more lines than estimates.
        offset = offset_type(self._views, 2 * self._pieces * self._rows * self._job.width)
        launch(kernel, programs, self._device, *arguments, OFFSET=offset, **constants)

    def _cut(self, wanted: int, shortest: int) -> None:
        terms = self._job.terms.number
        piece = ceil_div(terms, max(wanted, 1) * shortest) * shortest
        if piece < terms:
            self._pieces, self._piece = ceil_div(terms, piece), piece
            shape = self._rows, self._pieces, self._job.width
            totals, bounds = (empty(shape, FLOAT64, self._device).owner for _ in range(2))
            estimates = Estimates(totals, bounds, Count.of(self._pieces))
            self._job = self._job._replace(piece=piece, pieces=estimates)

    def _over_items(self, kernel: Any, job: SumJob, items: int, tile: Tile, terms: int, **mode: int) -> None:
        programs = ceil_div(items, tile.rows) * ceil_div(job.width, tile.lanes)
        sizes = {"ROWS": tile.rows, "TERMS": tile.terms, "LANES": tile.lanes}
        loads = tile_side(ceil_div(terms, tile.terms), _MOST_LOADS, programs * TILE // _MOST_LOADS)
        self._launch(kernel, programs, job, items, **mode, **sizes, LOADS=loads)

    def in_dots(self, tile: Tile) -> None:
        in_flight = self._rows * max(self._job.width, tile.lanes) * tile.terms
        self._cut(sums.BUSY // in_flight, max(_SHORTEST_DOT_PIECE, 2 * _MOST_LOADS * tile.terms))
        job, mode = self._job, PIECES if self._pieces > 1 else WHOLE_ROWS
        self._over_items(sum_products, job, self._rows * self._pieces, tile, self._piece, MODE=mode)

    def _measure(self, height: Count, parts: int, of_a: bool) -> torch.Tensor:
        job = self._job
        count, term_layout = (height.number, job.source_terms) if of_a else (job.width, job.factor_terms)
        measures: torch.Tensor = empty((parts, 2, count), FLOAT64, self._device).owner
        terms = tile_side(
            ceil_div(self._piece, _MOST_LOADS), 256 if term_layout[0] == 1 else 32, parts * count
        )
        sizes = {"LINES": TILE // terms, "TERMS": terms}
        programs = parts * ceil_div(count, TILE // terms)
        self._launch(measure_lines, programs, job, height, measures, OF_A=of_a, **sizes)
        return measures

    def _step(self, height: int, area: int) -> int:
        """Count the terms in one `tl.dot`. A full tile has registers for 32 only if they load as vectors."""
        if _misuses_tensor_memory():
            return 16
        job = self._job
        ends = [
            job.terms.number if job.source_terms[0] == 1 else height,
            job.terms.number if job.factor_terms[0] == 1 else job.width,
            job.width,
        ]
        is_aligned = not any(end % ALIGNMENT for end in ends)
        is_16_bit = all(view.dtype.size == 2 for view in self._views[1:3])
        return 32 if area < _SIDE**2 or (is_aligned and is_16_bit and not _dot_options()) else 16

    def in_tiles(self, height: int) -> None:
        rows = max(covering(height, _SIDE // 2 if _misuses_tensor_memory() else _SIDE), _LEAST_SIDE)
        lanes = max(covering(self._job.width, _SIDE), _LEAST_SIDE)
        matrices, tiles = self._rows // height, ceil_div(height, rows) * ceil_div(self._job.width, lanes)
        # A flat tile waits on memory, and more of them fit.
        self._cut(_BUSY_TILES * _SIDE**2 // (rows * lanes * matrices * tiles), SHORTEST_TILED_PIECE)
        parts = matrices * self._pieces
        matrix_rows = Count.of(height, ends_vectors=1 in (self._job.source.rows[0], self._job.out.rows[0]))
        measures = [self._measure(matrix_rows, parts, of_a) for of_a in (True, False)]
        constants = {
            "ROWS": rows,
            "TERMS": self._step(height, rows * lanes),
            "LANES": lanes,
            **_dot_options(),
        }
        warps = min(rows * lanes // 128, 4)
        self._launch(
            multiply_tiles, parts * tiles, self._job, matrix_rows, *measures, warps=warps, **constants
        )

    def finish(self) -> None:
        """Join the pieces, and redo the results that are still undecided."""
        job, rows = self._whole_job, self._rows
        if self._pieces > 1:
            tile = sums.join_tile(self._pieces, job.width)
            self._over_items(sum_products, self._job, rows, tile, self._pieces, MODE=JOINED_ROWS)
        # A program redoes its results one at a time, so share out a small output thinly.
        share = next((size for size in (TILE, 128) if rows * job.width >= size * _BUSY_TILES), 16)
        lanes, terms = tile_side(job.width, share, rows), job.terms.number
        tile = Tile(share // lanes, _REDO_TERMS if terms > _FEW_REDO_TERMS else _FEW_REDO_TERMS, lanes)
        self._over_items(redo_products, job, rows, tile, terms)


@shielded
def matmul(plan: Matmul) -> None:
    out, a, b, add = plan
    if out.size == 0:
        return
    reduction = _as_reduction(plan)
    (height, width), terms = out.shape[-2:], reduction.source.size // out.size
    is_narrow = all(fits_float32(view.dtype) for view in (out, a, b))
    if terms == 0:
        return fill(out, 0) if add is None else sums.reduce(Reduce(out, add))
    if not (is_narrow and terms <= LONGEST_PIECE and has_float64(out.owner.device)):
        return sums.reduce(reduction, add)
    if min(height, width) > 1 and height * width >= _SIDE and terms >= _LEAST_SIDE:
        product = _Product(plan, _lay_out_matrices(plan))
        product.in_tiles(height)
    else:
        job, _, tile = sums.lay_out_reduction(reduction, add)
        product = _Product(plan, job)
        product.in_dots(tile)
    product.finish()
