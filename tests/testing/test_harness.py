"""roundonce.testing: it passes what is exact, and catches each fault that is planted."""

import ctypes
from fractions import Fraction
from unittest import mock

import numpy as np
import plugins
import pytest
from plugins import exact, module

import roundonce as ro
from roundonce._backends import cpu
from roundonce._backends.reference import arithmetic
from roundonce._core.dtypes import BFLOAT16, FLOAT32
from roundonce._dispatch import names
from roundonce._dispatch.plugins import PRIMITIVES
from roundonce._ops.base.operation import OPERATIONS
from roundonce.testing import _suite, backend_suite
from roundonce.testing._cases import RECORDS

register = plugins.register
PLUGGABLE = [
    name
    for name, record in RECORDS.items()
    if {*names.OPERATORS[record.counts_as].primitives} <= {*PRIMITIVES}
    and not name.startswith(("masked", "avg_pool"))
]
decode, encode, total, convert = arithmetic.decode, arithmetic.encode, arithmetic.total, arithmetic.convert


@pytest.mark.parametrize(
    ("operator", "dtype"), [(name, each) for name in RECORDS for each in RECORDS[name].types]
)
def test_the_cpu_back_end_on_the_fixed_cases(operator, dtype):
    suite = backend_suite("cpu")()
    if RECORDS[operator].paddle:
        suite.test_paddles_cases(operator, dtype)
    if dtype in RECORDS[operator].types[:2]:
        suite.test_hard_data(operator, dtype)
        suite.test_errors(operator, dtype)


@pytest.mark.parametrize("framework", ["numpy", "torch", "paddle"])
@pytest.mark.parametrize("operator", PLUGGABLE)
def test_an_exact_plug_in_passes(register, monkeypatch, operator, framework):
    monkeypatch.setattr(_suite, "MOST_ELEMENTS", 100)
    suite = backend_suite(register("exact", module()), framework=framework, examples=18)()
    suite.test_claims_something()
    suite.test_drawn_cases(operator, RECORDS[operator].types[0])
    suite.test_errors(operator, RECORDS[operator].types[0])


def test_every_operation_has_a_record_and_every_operator_an_example():
    assert RECORDS.keys() == OPERATIONS.keys()
    assert {name for name, record in RECORDS.items() if record.example} == ro.supported().keys()


def with_arithmetic(**faulty):
    """Return a kernel that is exact but for one step."""

    def kernel(plan):
        with mock.patch.multiple(arithmetic, **faulty):
            exact(plan)

    return kernel


def accumulating_in(accumulator):
    def faulty_total(terms, divisor, dtype):
        running = 0
        for term in terms:
            running = decode(total([running, term], 1, accumulator), accumulator)
        return total([running], divisor, dtype)

    return with_arithmetic(total=faulty_total)


rounds_twice = with_arithmetic(
    convert=lambda bits, source, target, saturate: (
        convert(convert(bits, source, FLOAT32), FLOAT32, target)
        if target.is_float and target.size == 2
        else convert(bits, source, target, saturate)
    ),
    total=lambda terms, divisor, dtype: encode(decode(total(terms, divisor, FLOAT32), FLOAT32), dtype),
)
flushes = with_arithmetic(
    decode=lambda bits, dtype: (
        0
        if dtype.is_float and abs(decode(bits, dtype)) < Fraction(2) ** dtype.min_exponent
        else decode(bits, dtype)
    )
)
drops_last_terms = with_arithmetic(
    total=lambda terms, divisor, dtype: total(terms[: len(terms) // 16 * 16 or None], divisor, dtype)
)
counts_in_16_bits = with_arithmetic(total=lambda terms, divisor, dtype: total(terms, divisor % 2**16, dtype))


def keeps_negative_zero(plan):
    exact(plan)
    out, source = plan.out.numpy(), plan.source.numpy()
    if ((source == 0) & np.signbit(source)).all():
        out[...] = -0.0


def drops_last_columns(plan):
    out = plan.out.numpy()
    tail = out[..., out.shape[-1] // 16 * 16 :] if out.ndim and out.shape[-1] > 16 else np.empty(0)
    before = tail.copy()
    exact(plan)
    tail[...] = before


def follows_no_row(plan):
    if hasattr(plan, "rows"):
        plan.rows.numpy()[...] = plan.rows.numpy().clip(0)
    exact(plan)


def writes_past_the_end(plan):
    exact(plan)
    if plan.out.owner.base is not None:  # only where that is the harness's margin
        ctypes.memset(plan.out.address + plan.out.numpy().nbytes, 0, 2)


def spoils_its_input(plan):
    exact(plan)
    if plan.out.owner.base is None:
        plan.source.numpy()[...] = 0


def declines_too_late(plan):
    exact(plan)
    return NotImplemented


@pytest.mark.parametrize(
    ("kernel", "test", "operator", "dtype", "message"),
    [
        (accumulating_in(BFLOAT16), "hard_data", "embedding_grad", "bfloat16", "is +256.0 .* be 4992.0"),
        (accumulating_in(BFLOAT16), "drawn_cases", "sum", "bfloat16", "are wrong"),
        (accumulating_in(FLOAT32), "hard_data", "sum", "bfloat16", "is +256.0 .* be 258.0"),
        (accumulating_in(FLOAT32), "hard_data", "index_put", "float16", "is +2048.0 .* be 2050.0"),
        (rounds_twice, "hard_data", "cast", "float64", "is +1.0 .* be 1.0078125"),
        (rounds_twice, "hard_data", "cast", "int64", "be 1082130432.0"),
        (rounds_twice, "hard_data", "tile_grad", "float16", "is +2048.0 .* be 2050.0"),
        (rounds_twice, "hard_data", "mean", "float16", "is +512.0 .* be 512.5"),
        (counts_in_16_bits, "hard_data", "mean", "float16", "be 0.25 .* 70,000 quarters"),
        (keeps_negative_zero, "hard_data", "sum", "float16", "is +-0.0 .* negative zeros"),
        (flushes, "hard_data", "cast", "bfloat16", r"is +0.0 \(bits 0x0000.* subnormals"),
        (flushes, "hard_data", "segment_mean", "float32", "is +0.0 .* subnormals"),
        (drops_last_terms, "hard_data", "sum", "float16", "is +4992.0 .* be 5000.0"),
        (drops_last_terms, "drawn_cases", "sum", "bfloat16", "are wrong"),
        (drops_last_columns, "hard_data", "embedding", "bfloat16", r"the worst, at \(\d, 1[678]\)"),
        (follows_no_row, "errors", "index_add", "float16", "index 1 and check_indices=False"),
        (follows_no_row, "errors", "index_add_grad", "float16", "index 5 and check_indices=False"),
        (accumulating_in(FLOAT32), "hard_data", "matmul", "bfloat16", "is +256.0 .* be 258.0"),
        (accumulating_in(FLOAT32), "hard_data", "contraction", "bfloat16", "one tiny product"),
        (accumulating_in(FLOAT32), "hard_data", "segment_weights_grad", "float16", "one tiny product"),
        (follows_no_row, "errors", "embedding", "int8", "index 5 and check_indices=False"),
        (writes_past_the_end, "hard_data", "embedding", "float16", "wrote outside out"),
        (spoils_its_input, "hard_data", "sum", "float16", "changed an input"),
        (declines_too_late, "hard_data", "sum", "float16", "wrote to out, and then declined"),
    ],
)
def test_a_planted_fault_is_caught(register, kernel, test, operator, dtype, message):
    suite = backend_suite(register("faulty", module(kernel)))()
    with pytest.raises(AssertionError, match=f"(?s){message}"):
        getattr(suite, f"test_{test}")(operator, dtype)


def test_a_back_end_that_does_not_check_its_indices_is_caught(monkeypatch):
    locate = cpu.locate
    monkeypatch.setattr(cpu, "locate", lambda plan: locate(plan._replace(check=False)))
    with pytest.raises(AssertionError, match=r"(?s)no IndexError was raised.*in embedding\(.*the index 5"):
        backend_suite("cpu")().test_errors("embedding", "float16")


def claims_of(suite):
    return suite.test_drawn_cases.pytestmark[0].args[1]


@pytest.mark.parametrize("test", ["drawn_cases", "hard_data", "paddles_cases", "errors"])
def test_a_claim_with_no_case_fails(register, monkeypatch, test):
    declining = backend_suite(register("idle", module(lambda plan: NotImplemented)), examples=3)
    with pytest.raises(AssertionError, match=r"idle claims tile of int8, but ran no case: .* declined"):
        getattr(declining(), f"test_{test}")("tile", "int8")
    monkeypatch.setitem(names.OPERATORS, "cumprod", names.OPERATORS["sum"])
    suite = backend_suite("reference")
    assert ("cumprod", "bool") in claims_of(suite)
    with pytest.raises(AssertionError, match="claims cumprod of bool, but ran no case: none is declared"):
        getattr(suite(), f"test_{test}")("cumprod", "bool")


def test_the_claims_are_the_support_table(register):
    table = ro.supported(profile="kl2")
    suite = backend_suite("cpu", profile="kl2")
    public = {claim for claim in claims_of(suite) if claim[0] in table}
    assert public == {(operator, dtype) for operator in table for dtype in table[operator]}
    internal = {dtype for operator, dtype in claims_of(suite) if operator == "segment_mean_grad"}
    assert internal == table["index_put_grad"]
    assert ("tile_grad", "float16") in suite.test_unclaimed_gradient_falls_back.pytestmark[0].args[1]
    for content, message in [(module(primitives=[]), "claims no operator"), ("1 / 0", "ZeroDivisionError")]:
        with pytest.raises(AssertionError, match=message):
            backend_suite(register(message[:4], content))().test_claims_something()


@pytest.mark.parametrize(
    "setting", [{"framework": "jax"}, {"device": "cuda"}, {"examples": -1}, {"profile": "x"}]
)
def test_a_bad_setting(setting):
    with pytest.raises(ValueError, match=next(iter(setting))):
        backend_suite("cpu", **setting)
