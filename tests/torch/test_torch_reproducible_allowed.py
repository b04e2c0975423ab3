"""Every operator on the allowed list gives the same bits on other threads, layouts and instructions."""

import json
import math
import warnings
import zlib

import numpy as np
import pytest
import torch
from support import run_python
from torch.utils._pytree import tree_leaves

from roundonce.torch import reproducible
from roundonce.torch._table import TABLE, ordering
from roundonce.torch._table.entries import Stock

pytestmark = pytest.mark.slow

aten = torch.ops.aten
SHAPE = (3, 10, 34, 37)  # enough for two threads, in rows that end within a vector
TYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64, torch.int16, torch.int64)
EDGES = [0.0, -0.0] * 4 + [math.nan, -math.nan, math.inf, -math.inf, 1, -1, 0.5, -0.5, -0.3, 1.5, 2.5, -7]
EDGES += [1e-40, -1e-40, 1e-7, 2.0**23 + 1, -(2.0**31), 1e30]
WHOLE = [0, 0, 1, -1, 2, 3, 7, 8, -8, 12, 63, 64, 65, 127, -127]
LAYOUTS = {
    "contiguous": lambda x: x.clone(),
    "channels last": lambda x: x.clone(memory_format=torch.channels_last),
    "with gaps": lambda x: torch.stack([x.mT, x.mT], -1)[..., 0].mT,
}
IDS = torch.arange(SHAPE[-1]) * 5 % 11
PAD = {rank: [1, 2] * rank for rank in (1, 2, 3)}


def unscaled(x):
    found = torch.zeros(1)
    aten._amp_foreach_non_finite_check_and_unscale_([x], found, torch.tensor([0.3]))
    return x, found


def rescaled():
    scale, count = torch.tensor([3.3]), torch.zeros(1, dtype=torch.int32)
    return [
        aten._amp_update_scale_(scale, count, torch.tensor([each]), 1.7, 0.3, 1).clone()
        for each in (0.0, 1.0)
    ]


def ordered(x):
    return x[0, 0, 0].nan_to_num().sort().values


# The names, and a call of `f`, which is each of their operators, on two tensors.
CALLS = {
    """
    _conj_physical _lazy_clone alias_copy clone conj_physical detach detach_copy lift lift_fresh_copy
    squeeze squeeze_copy tril triu zero zeros_like ones_like nan_to_num all any argmax argmin bitwise_not
    ceil count_nonzero floor frac isinf isnan isneginf isposinf logical_not neg nonzero round.default
    round_.default sign signbit trunc deg2rad rad2deg rand_like randn_like normal_functional max min aminmax
    _aminmax relu hardtanh median nansum prod
    """: lambda f, x, y: f(x),
    """
    __ilshift__ __irshift__ __lshift__ __rshift__ bitwise_and bitwise_left_shift bitwise_or
    bitwise_right_shift bitwise_xor complex copy copysign eq equal gcd ge gt heaviside lcm le logical_and
    logical_or logical_xor lt ne nextafter allclose dist maximum minimum fmax fmin clamp clamp_min clamp_max
    resize_as
    """: lambda f, x, y: f(x, y),
    "eq ge gt le lt ne copysign clamp clamp_min clamp_max fill full_like": lambda f, x, y: f(x, 0.3),
    "bitwise_left_shift bitwise_right_shift __lshift__ __rshift__ randint_like": lambda f, x, y: f(x, 9),
    """
    all any argmax argmin count_nonzero max min amax amin median softmax log_softmax _safe_softmax unsqueeze
    unsqueeze_copy unbind_copy cumprod prod
    """: lambda f, x, y: [f(x, axis) for axis in (0, 1, 3)],
    "_is_all_true _is_any_true": lambda f, x, y: f(x > 0),
    "_local_scalar_dense": lambda f, x, y: [f(each) for each in x[0, 0, 0]],
    "_stack cat stack": lambda f, x, y: f([x, y], 1),
    "_chunk_cat": lambda f, x, y: f([x, y], 1, 2),
    "_pack_padded_sequence": lambda f, x, y: f(x, torch.tensor([3] * 5 + [1] * 5), False),
    "_reshape_copy _unsafe_view view_copy resize": lambda f, x, y: f(x.contiguous(), [x.numel()]),
    "_to_copy": lambda f, x, y: [f(x, dtype=each) for each in (*TYPES, torch.bool)],
    "_unsafe_index index": lambda f, x, y: f(x, [None, None, IDS, IDS]),
    "_unsafe_index_put index_put": lambda f, x, y: f(x, [None, None, None, IDS], y),
    "_unsafe_masked_index": lambda f, x, y: f(x, y > 0, [None, None, None, IDS], 2),
    "_unsafe_masked_index_put_accumulate": lambda f, x, y: f(x, y > 0, [None, None, None, IDS], y),
    "as_strided as_strided_copy": lambda f, x, y: f(x.contiguous(), [9, 9], [3, 2]),
    "as_strided_scatter": lambda f, x, y: f(x.contiguous(), y[0, 0], SHAPE[2:], [80, 2]),
    "block_diag": lambda f, x, y: f([x[0, 0], y[0, 0]]),
    "channel_shuffle native_channel_shuffle split_copy unsafe_split": lambda f, x, y: f(x, 2),
    "pixel_shuffle pixel_unshuffle": lambda f, x, y: f(x[:, :8, :, 1:], 2),
    "constant_pad_nd reflection_pad2d replication_pad2d": lambda f, x, y: f(x, PAD[2]),
    "reflection_pad1d replication_pad1d": lambda f, x, y: f(x[0], PAD[1]),
    "reflection_pad3d replication_pad3d": lambda f, x, y: f(x, PAD[3]),
    "diag_embed diagonal_copy t t_copy trace": lambda f, x, y: f(x[0, 0]),
    "diagonal_backward": lambda f, x, y: f(x[0, 0, 0], [37, 37], 0, 0, 1),
    "diagonal_scatter": lambda f, x, y: f(x, y.diagonal()),
    "embedding take": lambda f, x, y: f(x[0, 0], IDS),
    "expand_copy repeat": lambda f, x, y: f(x[:1, :1, :1, :1], SHAPE),
    "roll": lambda f, x, y: f(x, [2], [1]),
    "flip permute_copy": lambda f, x, y: f(x, [3, 1, 0, 2]),
    "gather": lambda f, x, y: f(x, 3, IDS.expand(SHAPE)),
    "im2col": lambda f, x, y: f(x, [2, 2], [1, 1], [1, 1], [2, 2]),
    "index_select": lambda f, x, y: f(x, 2, IDS),
    "masked_scatter": lambda f, x, y: f(x, y > 0, y),
    "masked_scatter_backward": lambda f, x, y: f(x, y > 0, SHAPE),
    "masked_select": lambda f, x, y: f(x, y > 0),
    "narrow_copy slice_copy unfold_copy": lambda f, x, y: f(x, 1, 2, 5),
    "repeat_interleave": lambda f, x, y: x.repeat_interleave(IDS % 3, 3),
    "rot90 select_copy transpose transpose_copy": lambda f, x, y: f(x, 1, [2, 3] if f is aten.rot90 else 2),
    "select_backward": lambda f, x, y: f(x, [2, *SHAPE], 0, 1),
    "select_scatter": lambda f, x, y: f(x, y[0], 0, 1),
    "slice_backward": lambda f, x, y: f(x, [6, *SHAPE[1:]], 0, 0, 6, 2),
    "slice_scatter": lambda f, x, y: f(x, y[::2], 0, 0, 3, 2),
    "split_with_sizes_copy unsafe_split_with_sizes": lambda f, x, y: f(x, [1, 2]),
    "where": lambda f, x, y: f(x > y, x, y),
    "eye tril_indices triu_indices": lambda f, x, y: f(190, 200, dtype=x.dtype),
    "ones zeros _efficientzerotensor rand randn": lambda f, x, y: f(SHAPE, dtype=x.dtype).clone(),
    "full": lambda f, x, y: f(SHAPE, 0.3, dtype=x.dtype),
    "randint": lambda f, x, y: f(9, SHAPE, dtype=x.dtype),
    "scalar_tensor": lambda f, x, y: f(0.3, dtype=x.dtype),
    "new_ones new_zeros": lambda f, x, y: f(x, SHAPE),
    "new_full": lambda f, x, y: f(x, SHAPE, 0.3),
    "_new_zeros_with_same_feature_meta": lambda f, x, y: f(x, y),
    "index_fill": lambda f, x, y: f(x, 3, IDS, 0.3),
    "masked_fill": lambda f, x, y: f(x, y > 0, 0.3),
    "scatter.value scatter_.value": lambda f, x, y: f(x, 3, IDS.expand(SHAPE), 0.3),
    "scatter.value_out": lambda f, x, y: f(x, 3, IDS.expand(SHAPE), 0.3, out=y),
    "round.out normal.out": lambda f, x, y: f(x, out=y),
    "normal.float_float_out": lambda f, x, y: f(0, 1, SHAPE, out=y),
    "adaptive_max_pool2d max_pool2d_with_indices": lambda f, x, y: [f(each, [3, 2]) for each in (x, y)],
    "adaptive_max_pool3d max_pool3d_with_indices": lambda f, x, y: [
        f(each[:, :, None], [1, 3, 2]) for each in (x, y)
    ],
    "bucketize": lambda f, x, y: f(x, ordered(y)),
    "searchsorted": lambda f, x, y: [f(ordered(y), x, right=each) for each in (False, True)],
    "isin": lambda f, x, y: [f(x, y[0, 0, 0, :3]), f(x, y[0, 0])],
    "nonzero_static": lambda f, x, y: f(x, size=40_000),
    "unique_consecutive": lambda f, x, y: f(x, True, True),
    "unique_dim unique_dim_consecutive": lambda f, x, y: f(x[0, 0, :, :2], 0),
    "_amp_foreach_non_finite_check_and_unscale": lambda f, x, y: unscaled(x),
    "_amp_update_scale": lambda f, x, y: rescaled(),
    "_int_mm": lambda f, x, y: f(x[0, 0].char(), y[0, 0].T.char()),
    "mm": lambda f, x, y: f(x[0, 0], y[0, 0].T),
    "bmm": lambda f, x, y: f(x[0], y[0].mT),
    "addbmm baddbmm": lambda f, x, y: f(x[0, 0, 0, 0], x[0], y[0].mT),
    "addmm": lambda f, x, y: f(x[0, 0, 0, 0], x[0, 0], y[0, 0].T),
    "addmv": lambda f, x, y: f(x[0, 0, 0, 0], x[0, 0], y[0, 0, 0]),
    "addr": lambda f, x, y: f(x[0, 0, 0, 0], x[0, 0, 0], y[0, 0, 0]),
    "mv": lambda f, x, y: f(x[0, 0], y[0, 0, 0]),
    "dot vdot": lambda f, x, y: f(x.flatten(), y.flatten()),
    "bincount": lambda f, x, y: f(x.flatten().abs()),
    "linalg_cross": lambda f, x, y: f(x, y, dim=0),
    "index_add": lambda f, x, y: f(x, 3, IDS, y),
    "index_reduce": lambda f, x, y: f(x, 3, IDS, y, "prod"),
    "scatter_add": lambda f, x, y: f(x, 3, IDS.expand(SHAPE), y),
    "scatter_reduce": lambda f, x, y: [
        f(x, 3, IDS.expand(SHAPE), y, each) for each in ("prod", "mean", "amax")
    ],
    "scatter.reduce scatter_.reduce": lambda f, x, y: f(x, 3, IDS.expand(SHAPE), y, reduce="multiply"),
    "scatter.value_reduce scatter_.value_reduce": lambda f, x, y: f(x, 3, IDS.expand(SHAPE), 3, reduce="add"),
}


def known(*flags):
    return {name for name, entry in TABLE.items() if any(each in entry.stock for each in flags)}


ON_INTEGERS = known(Stock.SAME_ON_INTEGERS)
# Their results hold no computed value, or only another device has their kernels.
NOT_RUN = known(Stock.COMPUTES_NOTHING) | {
    *("empty", "empty_like", "new_empty", "new_empty_strided", "_resize_output", "set"),
    *("_copy_from", "_copy_from_and_resize", "_pin_memory", "_cudnn_rnn_flatten_weight", "histc"),
}


def operands(dtype):
    """NaN would hide the ties of a window or a row, so the second has none. In a part, 0 is the top."""
    pool = torch.tensor(EDGES if dtype.is_floating_point else WHOLE, dtype=torch.float64).to(dtype)
    x, y = pool[torch.from_numpy(np.random.default_rng(0).integers(len(pool), size=(2, *SHAPE)))]
    y = y.masked_fill(y.isnan(), 0)
    for each in x, y:
        each[1] = y[2].masked_fill(y[2] > 0, -0.0)
    return x, y


def digest(results):
    total = 0
    for each in map(torch.as_tensor, tree_leaves(results)):
        each = torch.view_as_real(each) if each.is_complex() else each
        values = (each.float() if each.dtype is torch.bfloat16 else each).numpy()
        total = zlib.crc32(np.where(values != values, 77, values).tobytes(), total)
    return total


def digests(layout="contiguous", threads=1):
    found, before = {}, torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        for dtype in TYPES:
            pair = operands(dtype)
            for place, (text, call) in enumerate(CALLS.items()):
                for name in text.split():
                    packet, _, overload = name.partition(".")
                    if not hasattr(aten, packet) or (name in ON_INTEGERS and dtype.is_floating_point):
                        continue
                    operator = getattr(getattr(aten, packet), overload) if overload else getattr(aten, packet)
                    torch.default_generator.manual_seed(0)
                    try:
                        with warnings.catch_warnings(action="ignore"):
                            results = call(operator, *map(LAYOUTS[layout], pair))
                    except RuntimeError:  # not in this type
                        continue
                    found[f"{name} {dtype} {place}"] = digest(results)
    finally:
        torch.set_num_threads(before)
    return found


def differing(found, expected):
    return sorted(key for key in found.keys() | expected.keys() if found.get(key) != expected.get(key))


@pytest.fixture(scope="module")
def expected():
    with reproducible(), torch.random.fork_rng():
        yield digests()


def test_the_whole_list_is_run(expected):
    mended = "signbit", "copysign", "max_pool2d_with_indices", "max_pool3d_with_indices"
    listed = {*known(Stock.SAME), *ON_INTEGERS, *ordering.EXTREMES, *mended} - NOT_RUN
    present = {name for name in listed if hasattr(aten, name.partition(".")[0])}
    assert sorted(present - {key.split()[0] for key in expected}) == []


@pytest.mark.parametrize(("layout", "threads"), [("contiguous", 2), ("channels last", 1), ("with gaps", 1)])
def test_threads_and_layouts_change_nothing(expected, layout, threads):
    assert differing(digests(layout, threads), expected) == []


def test_the_oldest_instructions_change_nothing(expected):
    program = f"""
        import json, runpy, roundonce.torch
        with roundonce.torch.reproducible():
            print(json.dumps(runpy.run_path({__file__!r})["digests"]()))
    """
    older = {
        "ATEN_CPU_CAPABILITY": "default",
        "MKL_ENABLE_INSTRUCTIONS": "SSE4_2",
        "ONEDNN_MAX_CPU_ISA": "SSE41",
    }
    assert differing(json.loads(run_python(program, **older)), expected) == []
