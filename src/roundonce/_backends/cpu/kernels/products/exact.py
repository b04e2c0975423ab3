"""Exact dot products, for the results that no bound decides. Each has a superaccumulator."""

import math

from roundonce._backends.cpu.compiler.intrinsics import (
    address_of,
    atomic_add,
    bits_of,
    call,
    floats,
    from_bits,
    ints,
)
from roundonce._backends.cpu.compiler.lowering import helper
from roundonce._backends.cpu.compiler.structs import Floats, Ints
from roundonce._backends.cpu.jobs import CACHE_LINE, Rounding
from roundonce._backends.cpu.kernels import superaccumulator
from roundonce._backends.cpu.kernels.addressing import move_strip
from roundonce._backends.cpu.kernels.products import binning
from roundonce._backends.cpu.kernels.products.binning import (
    BIN_BITS,
    BIN_WORDS,
    DEPTH,
    MARGIN,
    PIECES_IN_A_BIN,
    TOTALS,
    WIDTH,
)
from roundonce._backends.cpu.kernels.products.block import (
    WORK_WORDS,
    Block,
    depth_offset,
    mark_words,
    piece_at,
)
from roundonce._backends.cpu.kernels.products.simd import fill, lowest_bit, without_lowest_bit
from roundonce._backends.cpu.product_jobs import (
    BINNED_TIER,
    EXACT_COLUMNS,
    EXACT_ROWS,
    SUPERACCUMULATOR_TIER,
    Factor,
    ProductJob,
)
from roundonce._core.dtypes import FLOAT32

_SCATTERED_PIECE = 32  # terms that each lie on a cache line of their own must all stay in the cache
_PIECES_BETWEEN_CARRIES = 2**12
_NARROW_BITS = 2 * FLOAT32.precision

# A widened line is followed by zeros, and then by a bit for each of its terms that is not zero.
_NONZEROS, _NONZERO_WORDS = DEPTH + WIDTH, DEPTH // 64
_PITCH = _NONZEROS + _NONZERO_WORDS

# Places in a block's working memory, in words.
_PRODUCTS = MARGIN
_TOTALS = _PRODUCTS + 3 * DEPTH + MARGIN
_BINS = _TOTALS + 8
_A_LINES = _BINS + BIN_WORDS
_B_LINES = _A_LINES + EXACT_COLUMNS * _PITCH
_STATES = _B_LINES + EXACT_COLUMNS * _PITCH
# A result's state is these words, its scattered totals and its limbs, which are cleared when first needed.
_HAS_LIMBS, _SPECIAL, _WENT_SINGLY, _SCATTERED_PIECES, _SCATTERED = range(5)
_LIMBS = _SCATTERED + TOTALS


@helper
def _state_words(rounding: Rounding) -> int:
    return _LIMBS + (rounding.limbs + 7 & -8)  # vectors clear the limbs


@helper
def _limbs(state: Ints, rounding: Rounding) -> Ints:
    if not state[_HAS_LIMBS]:
        state[_HAS_LIMBS] = 1
        fill(state + _LIMBS, rounding.limbs, 0.0)
    return state + _LIMBS


@helper
def _deposit(state: Ints, totals: Floats, count: int, rounding: Rounding) -> None:
    for i in range(count):
        if totals[i] != 0:
            significand, exponent = superaccumulator.split(totals[i])
            superaccumulator.add(_limbs(state, rounding), significand, exponent - rounding.lowest_exponent)


@helper
def _deposit_scattered(state: Ints, rounding: Rounding) -> None:
    """This waits as long as the bins allow, since much may cancel in them."""
    if state[_SCATTERED_PIECES]:
        state[_SCATTERED_PIECES] = 0
        for first in range(0, TOTALS, 8):
            totals = floats(address_of(state + (_SCATTERED + first)))
            if not binning.are_zeros(totals):
                _deposit(state, totals, 8, rounding)


@helper
def _add_singly(state: Ints, a: Floats, b: Floats, count: int, rounding: Rounding) -> None:
    state[_WENT_SINGLY], limbs = 1, _limbs(state, rounding)
    for i in range(count):
        if abs(a[i]) < math.inf and abs(b[i]) < math.inf:
            x, x_exponent = superaccumulator.split(a[i])
            y, y_exponent = superaccumulator.split(b[i])
            superaccumulator.add_product(limbs, x, y, x_exponent + y_exponent - rounding.lowest_exponent)
        else:
            state[_SPECIAL] = bits_of(from_bits(state[_SPECIAL]) + a[i] * b[i])


@helper
def _add_narrow(job: ProductJob, block: Block, state: Ints, a: Floats, b: Floats, count: int) -> None:
    shared = 0
    for word in range(_NONZERO_WORDS):
        shared |= ints(a)[_NONZEROS + word] & ints(b)[_NONZEROS + word]
    if not shared:
        return
    products, totals, bins = block.work + _PRODUCTS, block.work + _TOTALS, block.work + _BINS
    largest = binning.multiply_narrow(products, a, b, count)
    while not binning.has_many_magnitudes(products):
        largest = binning.extract(totals, products, count, largest)
        _deposit(state, totals, 2, job.rounding)
        if largest == 0:
            return
    totals = floats(address_of(state + _SCATTERED))
    if not state[_SCATTERED_PIECES]:
        fill(totals, TOTALS, 0.0)
    if job.product_bits <= BIN_BITS:
        binning.scatter_whole(totals, bins, products, count)
    else:
        binning.scatter_in_parts(totals, bins, products, count)
    state[_SCATTERED_PIECES] += 1
    if state[_SCATTERED_PIECES] == PIECES_IN_A_BIN:
        _deposit_scattered(state, job.rounding)


@helper
def _add_wide(job: ProductJob, block: Block, state: Ints, a: Floats, b: Floats, count: int) -> None:
    products, totals = block.work + _PRODUCTS, block.work + _TOTALS
    largest = binning.multiply_wide(products, a, b, count)
    if largest == math.inf:
        _add_singly(state, a, b, count, job.rounding)
        return
    while largest > 0:
        largest = binning.extract(totals, products, 2 * count, largest)
        _deposit(state, totals, 2, job.rounding)


@helper
def _widen_lines(block: Block, factor: Factor, to: Floats, at: int, wanted: int, depth: int) -> None:
    """Widen the lines whose bits are set."""
    count, left = 0, wanted
    while left:
        line = lowest_bit(left)
        block.targets[count], block.sources[count] = address_of(to + line * _PITCH), at + line * factor.stride
        fill(to + (line * _PITCH + depth), WIDTH, 0.0)
        fill(to + (line * _PITCH + _NONZEROS), _NONZERO_WORDS, 0.0)
        left, count = without_lowest_bit(left), count + 1
    piece, left = _SCATTERED_PIECE if abs(factor.step) > CACHE_LINE and count > 1 else depth, depth
    while left > 0:
        call(
            factor.convert_kernel,
            block.targets,
            block.sources,
            count,
            min(piece, left),
            8,
            factor.step,
            False,
        )
        for i in range(count):
            block.targets[i] += 8 * piece
            block.sources[i] += factor.step * piece
        left -= piece
    while wanted:
        widened = to + lowest_bit(wanted) * _PITCH
        binning.note_nonzeros(widened + _NONZEROS, widened, depth)
        wanted = without_lowest_bit(wanted)


@helper
def _finish(job: ProductJob, block: Block, state: Ints, row: int, column: int) -> None:
    _deposit_scattered(state, job.rounding)
    result = from_bits(state[_SPECIAL])
    if job.add.convert_kernel:
        at = block.add + row * job.add.row_stride + column * job.add.column_stride
        move_strip(job.add.convert_kernel, address_of(block.addends), at, 1, 8, 0)
        if abs(block.addends[0]) < math.inf:
            _deposit(state, block.addends, 1, job.rounding)
        else:
            result += block.addends[0]
    if result == 0 and state[_HAS_LIMBS]:
        superaccumulator.carry(state + _LIMBS, job.rounding.limbs)
        result = superaccumulator.result(state + _LIMBS, 1, job.rounding)
    block.sums[row * job.blocks.pitch + column] = result


@helper
def _sum_tile(
    job: ProductJob, block: Block, top: int, left: int, rows: int, columns: int, count: int
) -> None:
    """`rows` and `columns` have bits for the lines in use. `row_errors` lists the results' places."""
    places, states = ints(block.row_errors), ints(block.work + _STATES)
    words = _state_words(job.rounding)
    for i in range(count):
        state = states + i * words
        state[_HAS_LIMBS] = state[_SPECIAL] = state[_WENT_SINGLY] = state[_SCATTERED_PIECES] = 0
    a_start = block.a + (left if job.is_paired else top) * job.a.stride + top * job.paired_stride
    position, pieces = 0, 0
    while position < job.depth:
        depth = piece_at(job, position, job.depth, DEPTH)
        a, b = a_start + depth_offset(job, job.a, position), block.b + depth_offset(job, job.b, position)
        _widen_lines(block, job.a, block.work + _A_LINES, a, columns if job.is_paired else rows, depth)
        _widen_lines(block, job.b, block.work + _B_LINES, b + left * job.b.stride, columns, depth)
        position, pieces = position + depth, pieces + 1
        for i in range(count):
            row, column = places[i] // EXACT_COLUMNS, places[i] % EXACT_COLUMNS
            a_line = block.work + (_A_LINES + (column if job.is_paired else row) * _PITCH)
            state, b_line = states + i * words, block.work + (_B_LINES + column * _PITCH)
            if job.product_bits <= _NARROW_BITS:
                _add_narrow(job, block, state, a_line, b_line, depth + WIDTH - 1 & -WIDTH)
            else:
                _add_wide(job, block, state, a_line, b_line, depth + WIDTH - 1 & -WIDTH)
            if pieces % _PIECES_BETWEEN_CARRIES == 0:
                superaccumulator.carry(_limbs(state, job.rounding), job.rounding.limbs)
    singly = 0
    for i in range(count):
        row, column = places[i] // EXACT_COLUMNS, places[i] % EXACT_COLUMNS
        _finish(job, block, states + i * words, top + row, left + column)
        singly += states[i * words + _WENT_SINGLY]
    atomic_add(job.tier_counts + 8 * BINNED_TIER, count - singly)
    atomic_add(job.tier_counts + 8 * SUPERACCUMULATOR_TIER, singly)


def sum_marked(job: ProductJob, block: Block) -> None:
    """Replace each undecided sum by the result, rounded to its type."""
    words, places = mark_words(block), ints(block.row_errors)
    most = 1 if job.is_paired else EXACT_ROWS
    height = min(most, (WORK_WORDS - _STATES) // (EXACT_COLUMNS * _state_words(job.rounding)))
    fill(block.work + _BINS, BIN_WORDS, 0.0)
    for word in range(words):
        for group in range((block.rows + height - 1) // height):
            top = group * height
            rows = columns = count = 0
            for row in range(min(height, block.rows - top)):
                bits = block.marks[(top + row) * words + word]
                rows, columns = rows | (bits != 0) << row, columns | bits
                while bits:
                    places[count] = row * EXACT_COLUMNS + lowest_bit(bits)
                    bits, count = without_lowest_bit(bits), count + 1
            if count:
                _sum_tile(job, block, top, word * EXACT_COLUMNS, rows, columns, count)
