"""Every Triton kernel compiles for real GPUs, and the code for sm_90 is fit to be fast."""

import json
from pathlib import Path

import pytest
from on_device import run_with_compiler
from support import run_python

from roundonce._backends.triton import release


def test_the_oldest_release_is_the_one_that_we_declare():
    declared = (Path(__file__).parents[3] / "pyproject.toml").read_text()
    assert '"triton>={}.{}"'.format(*release.OLDEST) in declared


def test_an_older_release_falls_back(tmp_path):
    (tmp_path / "triton.py").write_text('__version__ = "3.3.1"')
    source = f"""
        import sys, warnings, numpy, roundonce as ro

        sys.path.insert(0, {str(tmp_path)!r})
        with warnings.catch_warnings(record=True) as caught, ro.use(backend="triton"):
            print(ro.sum(numpy.ones(3)), caught[0].category.__name__, caught[0].message)
    """
    printed = run_python(source)
    assert printed.startswith("3.0 FallbackWarning")
    assert "needs Triton 3.6 or later, and finds 3.3.1" in printed


def build(target, calls):
    kernels = [json.loads(line) for line in run_with_compiler("ahead_of_time.py", target, calls).splitlines()]
    assert kernels
    assert [
        each for each in kernels if each["has_float64"] or each["has_atomics"] or each.get("loses_bits")
    ] == []
    return kernels


@pytest.mark.thorough
def test_the_launches_of_the_operator_cases_pass_the_front_end():
    assert "sum_in_digits" in run_with_compiler("front_end.py")


@pytest.mark.slow
@pytest.mark.parametrize("target", ["sm_80", "gfx942"])
def test_every_kernel_compiles(target):
    kernels = build(target, "^float16 (cast|mean|index_add)|^float8 cast")
    assert {each["kernel"] for each in kernels} == {"move_rows", "find_keys", "sum_in_pairs", "sum_in_digits"}


@pytest.mark.slow
def test_typical_calls_load_16_bytes_at_a_time_and_spill_nothing():
    for each in build("sm_90", "^bfloat16|^float16 cast"):
        assert each["spills"] == 0, each
        assert each["wide_loads"] or each["kernel"] == "sum_in_digits", each


@pytest.mark.thorough
def test_every_other_branch_compiles_and_spills_nothing():
    assert [each for each in build("sm_90", "^(?!b?float16 |formula)") if each["spills"]] == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "calls"),
    [
        pytest.param("sm_90", "^formula", marks=pytest.mark.thorough),
        ("gfx942", "^formula (rsqrt|layer_norm)"),
    ],
)
def test_formulas_compile_to_ieee_arithmetic(target, calls):
    kernels = [json.loads(line) for line in run_with_compiler("ahead_of_time.py", target, calls).splitlines()]
    assert "stage" in {each["kernel"] for each in kernels}
    assert [each for each in kernels if each["approximates"] or each["has_atomics"]] == []
