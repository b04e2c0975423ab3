"""A float's row is all that the CPU back end needs: it gives the right bits, or refuses the type."""

import numpy as np
import pytest
from support import lay_out, run_python

from roundonce._arrays.numpy import view
from roundonce._backends import cpu, reference
from roundonce._backends.cpu import claims
from roundonce._core.dtypes import BFLOAT16, FLOAT8_E4M3FN, FLOAT16, FLOAT32, FLOAT64, DType
from roundonce._core.plans import Convert
from roundonce.errors import UnsupportedError


def row(size, precision, has_infinity=True):
    name = f"e{8 * size - precision}m{precision - 1}{'' if has_infinity else 'fn'}"
    return DType(name, "float", size, precision, has_infinity)


def converted(backend, bits, source, target, saturate=False):
    out = np.zeros(bits.shape, f"u{target.size}")
    views = view(out, "out")._replace(dtype=target), view(bits, "x")._replace(dtype=source)
    backend.convert(Convert(*views, saturate))
    return out


def check_conversion(bits, *types):
    expected = converted(reference, bits, *types)
    for layout in ("dense", "sliced"):
        np.testing.assert_array_equal(converted(cpu, lay_out(bits, layout), *types), expected)


def patterns(dtype):
    """Return all of a one-byte type's, and a longer type's near its ends and at a stride between them."""
    ends = np.add.outer([0, dtype.overflow_bits, dtype.sign_bit], np.arange(-150, 150)).ravel()
    return np.unique(np.r_[ends, : 2 * dtype.sign_bit : 37].astype(f"u{dtype.size}"))


@pytest.mark.parametrize(
    "dtype",
    [row(1, 2), row(1, 3, False), row(1, 5), row(1, 6, False), row(2, 10), row(2, 11, False)],
    ids=str,
)
def test_rows_of_other_shapes(dtype):
    assert claims.takes(dtype)
    bits = patterns(dtype)
    for target in (FLOAT16, FLOAT32):
        check_conversion(bits, dtype, target)
    values = converted(reference, bits, dtype, FLOAT32)
    half_step = 1 << FLOAT32.precision - dtype.precision - 1
    subnormal_ties = (np.arange(-99, 100, 2) * dtype.smallest / 2).astype(np.float32).view("u4")
    ties = np.concatenate([values + half_step, subnormal_ties])
    check_conversion(np.concatenate([values, ties - 1, ties, ties + 1]), FLOAT32, dtype)
    check_conversion(patterns(FLOAT16), FLOAT16, dtype, True)


@pytest.mark.parametrize("dtype", [row(1, 1, False), row(2, 7), row(2, 8, False), row(4, 20)], ids=str)
def test_a_row_that_the_kernels_cannot_handle_is_refused(dtype):
    assert not claims.takes(dtype)
    for source, target in [(dtype, FLOAT64), (BFLOAT16, dtype), (dtype, FLOAT8_E4M3FN)]:
        with pytest.raises(UnsupportedError, match=f"cannot convert {dtype}"):
            converted(cpu, np.zeros(3, f"u{source.size}"), source, target)


@pytest.mark.slow
def test_one_more_row_gives_a_working_type():
    program = """
        import importlib.util, pathlib, sys, types
        path = pathlib.Path(importlib.util.find_spec("roundonce").origin).with_name("_core") / "dtypes.py"
        row = 'DType("float8_e3m4", "float", 1, precision=5)'
        edited = sys.modules["roundonce._core.dtypes"] = types.ModuleType("roundonce._core.dtypes")
        edited.__file__ = str(path)
        exec(path.read_text().replace("FLOAT_TYPES = (", f"FLOAT_TYPES = ({row}, "), vars(edited))

        import numpy as np, roundonce as ro
        from support import KINDS, assert_same_bits, check, make_data
        x = np.arange(2**16, dtype="u2").view("float16")
        x = x[~np.isnan(x)]
        assert_same_bits(ro.cast(x, "float8_e3m4"), x.astype("float8_e3m4"))
        for kind in KINDS:
            check(ro.mean, make_data(np.random.default_rng(0), kind, (5, 45), "float8_e3m4"), 0)
        print("float8_e3m4" in ro.supported()["sum"])

        import torch
        try:
            ro.cast(torch.ones(1), "float8_e3m4")
        except TypeError as error:
            print(error)
    """
    assert run_python(program).splitlines() == ["True", "dtype is float8_e3m4, which PyTorch does not have"]


def test_float8_on_a_processor_with_no_vector_extensions():
    program = """
        import numpy as np, roundonce as ro
        from support import check
        from patterns import BYTES, boundaries, every_pattern
        for dtype in BYTES:
            check(ro.cast, every_pattern(dtype), "float32")
            check(ro.cast, every_pattern("float16")[::4].copy(), dtype)
            check(ro.cast, np.r_[boundaries(dtype, "float32").ravel(), np.float32([np.nan, -np.inf])], dtype)
        from roundonce._backends.cpu import target
        print(target.CPU)
    """
    assert run_python(program, ROUNDONCE_CPU="generic") == "generic"
