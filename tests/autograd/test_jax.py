"""What is particular to JAX: jit, 32-bit mode and errors."""

from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import cases
from frameworks import Call, Jax
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_same_bits, reference, run_python

import roundonce as ro
from roundonce._autograd import jax_running


@pytest.fixture(params=[lambda function: function, jax.jit], ids=["eager", "jit"])
def wrap(request):
    return request.param


def table():
    return jnp.ones((3, 1), jnp.bfloat16)


def loss(weight, ids):
    return ro.sum(ro.embedding(ids, weight))


@pytest.mark.parametrize("operator", sorted(ro.supported().keys() - {"embedding_sparse_grad"}))
@settings(max_examples=max(settings.default.max_examples // 10, 1))
@given(data=st.data())
def test_jit_changes_no_result_or_gradient(operator, data):
    call = Call(data.draw(cases(operator, most_elements=100)))
    with jax.enable_x64(True), ro.use(backend="reference"):
        arrays = list(map(Jax.array, call.arrays))
        assert_same_bits(
            *(
                tuple(map(np.asarray, run(*arrays)))
                for run in (jax.jit(call.there_and_back(Jax)), call.there_and_back(Jax))
            )
        )


def test_results_stay_on_their_device():
    source = """
        import jax, jax.numpy as jnp, roundonce as ro
        first, second = (jax.device_put(jnp.ones((1, 1), int), device) for device in jax.devices())
        with ro.use(backend="reference"):
            print(ro.sum(second).device.id, jax.jit(ro.sum)(second).device.id)
            try:
                ro.embedding(first, second)
            except TypeError as error:
                print("different devices" in str(error))
    """
    assert run_python(source, JAX_NUM_CPU_DEVICES="2", JAX_PLATFORMS="cpu").split() == ["1", "1", "True"]


def test_gradients_are_exact_in_any_order_of_transforms(wrap):
    ids = jnp.zeros((5000, 1), int)
    for total in (
        loss,
        wrap(loss),
        jax.checkpoint(loss),
        lambda weight, ids: ro.sum(jax.vmap(wrap(loss), (None, 0))(weight, ids)),
    ):
        grad = wrap(jax.grad(total))(table(), ids)
        assert (grad.dtype, grad.tolist()) == (jnp.bfloat16, [[4992], [0], [0]])


def test_within_a_scan(wrap):
    def total(weight):
        return jax.lax.scan(
            lambda sum, ids: (sum + loss(weight, ids), None), jnp.bfloat16(0), jnp.eye(2, dtype=int)
        )[0]

    assert wrap(jax.grad(total))(table()).tolist() == [[2], [2], [0]]


def test_second_derivatives_across_data_and_weights(wrap):
    ids = jnp.array([1, 0, 1])

    def hessian(segment_sum):
        return wrap(jax.hessian(lambda x: (segment_sum(x[:6].reshape(3, 2), x[6:]) ** 2).sum()))(
            jnp.arange(9.0)
        )

    with ro.use(backend="reference"):
        ours = hessian(lambda data, weights: ro.segment_sum(data, ids, 2, weights=weights))
    assert (ours == hessian(lambda data, weights: jax.ops.segment_sum(data * weights[:, None], ids, 2))).all()


def test_types_in_32_bit_mode(wrap):
    big = jnp.full(2, 2**31 - 1)
    with ro.use(backend="reference"):
        results = wrap(lambda x: (ro.sum(x), ro.mean(x), ro.segment_sum(x, [0, 0], 1, weights=[1.0, 1.0])))(
            big
        )
    assert [(each.dtype, each.item()) for each in results] == [
        ("int32", -2),
        ("float32", 2**31),
        ("float32", 2**32),
    ]
    with pytest.raises(TypeError, match=r"dtype is float64, .* jax_enable_x64"):
        wrap(lambda x: ro.cast(x, "float64"))(big)


def test_python_numbers_are_not_narrowed(wrap):
    put = wrap(jax.vmap(lambda x: ro.index_put(x, (0,), 1 + 2**-8 + 2**-30)))
    assert put(table()).tolist() == [[1.0078125]] * 3
    assert jax.grad(lambda x: ro.sum(put(x)))(table()).tolist() == [[0]] * 3
    with pytest.raises((IndexError, jax.errors.JaxRuntimeError), match="index 4294967296 "):
        wrap(lambda weight: loss(weight, [2**32]))(table()).block_until_ready()


def test_large_results_and_subnormals(wrap):
    x = np.full((600, 1000), 1e-40, np.float32)
    assert_same_bits(np.asarray(wrap(lambda x: ro.tile(x, 1))(jnp.asarray(x))), x)
    assert_same_bits(np.asarray(wrap(ro.sum)(jnp.asarray(x[0]))), reference(ro.sum, x[0]))


def test_a_bad_index(wrap):
    error = jax.errors.JaxRuntimeError if wrap is jax.jit else IndexError
    for function in loss, jax.grad(loss):
        with pytest.raises(error, match=r"ids: index 3 is outside the valid range \[0, 3\)"):
            wrap(function)(table(), jnp.array([3])).block_until_ready()


def test_backward_keeps_the_forward_calls_settings(wrap):
    with ro.use(check_indices=False):
        result, backward = jax.vjp(wrap(lambda weight: loss(weight, jnp.array([0, 7]))), table())
    assert backward(result)[0].tolist() == [[1], [0], [0]]


def test_sparse_gradients_need_known_ids(wrap):
    ids = jnp.array([7, 2, 7])
    rows, values = wrap(lambda grad: ro.embedding_sparse_grad(grad, ids, 10**15))(table())
    assert (rows.dtype, rows.tolist(), values.tolist()) == ("int32", [2, 7], [[1], [2]])
    with pytest.raises(TypeError, match="ids decides"):
        jax.jit(lambda ids: ro.embedding_sparse_grad(table(), ids, 9))(ids)
    with pytest.raises((TypeError, jax.errors.JaxRuntimeError), match="row 4294967296 does not fit int32"):
        jax.block_until_ready(wrap(lambda grad: ro.embedding_sparse_grad(grad, [2**32] * 3, 10**15))(table()))


def test_a_device_with_no_back_end_follows_fallback(wrap):
    # The CPU then counts as an accelerator.
    with (
        mock.patch.object(jax_running, "HOST", "none"),
        mock.patch("roundonce._dispatch.fallback._warned", set()),
    ):
        choose = ro._dispatch.support.choose
        with mock.patch(
            "roundonce._dispatch.support.choose",
            lambda op, dtype, on, by: choose(op, dtype, "tpu" if by == "JAX" else on, by),
        ):
            with ro.use(fallback="error"), pytest.raises(ro.UnsupportedError, match="sum of bfloat16 on tpu"):
                wrap(lambda x: ro.sum(x))(table())
            with pytest.warns(ro.FallbackWarning, match="sum of bfloat16 on tpu"):
                assert wrap(lambda x: ro.sum(x))(table()) == 3


@pytest.mark.parametrize(
    ("error", "message", "call"),
    [
        (TypeError, "out cannot be used with JAX", lambda x: ro.tile(x, 1, out=x)),
        (TypeError, "with JAX, call embedding_sparse_grad", lambda x: ro.embedding([0], x, sparse=True)),
        (TypeError, "source must be a JAX array like x", lambda x: ro.index_add(x, [0], np.ones((1, 1)))),
        (
            TypeError,
            "value must be a NumPy array like x, not a JAX",
            lambda x: ro.index_put(np.ones(1), (), x),
        ),
        (TypeError, "x: type complex64", lambda x: ro.sum(x.astype("complex64"))),
        (TypeError, "x has type uint16", lambda x: ro.sum(x.view("uint16"))),
        (ValueError, "weight must have 2", lambda x: ro.embedding([0], x[0])),
        (ValueError, "source has shape", lambda x: ro.index_add(x, [0], x)),
        (MemoryError, "limit", lambda x: ro.tile(x, (2**40, 2**40))),
    ],
)
def test_refused_while_tracing(wrap, error, message, call):
    with pytest.raises(error, match=message):
        wrap(call)(table())


def test_a_python_float_as_the_tangent():
    x = jnp.ones((2, 2))
    assert jax.jvp(lambda add: ro.matmul(x, x, add=add), (1.0,), (3.0,))[1].tolist() == [[3, 3], [3, 3]]


def test_examples_that_run_one_by_one_keep_the_bits_of_a_float8_nan(wrap):
    gradient = jax.grad(lambda exponent: ro.pow(jnp.float32(-2), exponent))
    exponents = jnp.full(2, 0.5, jnp.float8_e5m2)
    expected = ro.cast(np.full(2, np.nan), "float8_e5m2")
    assert_same_bits(np.asarray(wrap(jax.vmap(gradient))(exponents)), expected)


@pytest.mark.parametrize("order", [1, -1], ids=["exponent", "base"])
@pytest.mark.parametrize(("number", "x64"), [(3, False), (1.5, False), (5001.0, False), (1 / 3, True)])
def test_a_number_in_pow_means_the_same_as_an_argument_of_jit(number, x64, order):
    def power(x, number):
        result, pull = jax.vjp(lambda x: ro.pow(*(x, number)[::order]), x)
        return result, *pull(x), jax.vmap(lambda each: ro.pow(*(each, number)[::order]))(x)

    with jax.enable_x64(x64), ro.use(backend="reference"):
        for dtype in jnp.bfloat16, jnp.float32:
            x = jnp.linspace(1, 30, 20).astype(dtype)
            assert_same_bits(*(tuple(map(np.asarray, each(x, number))) for each in (jax.jit(power), power)))


def test_a_number_that_jit_has_rounded_is_refused_in_pow():
    x, rounded = jnp.full(2, 1000.0), jnp.float32(0.1)
    for function in ro.pow, jax.vmap(ro.pow, (0, None)):
        with pytest.raises(
            jax.errors.JaxRuntimeError, match="exponent is a Python number that jit has rounded"
        ):
            jax.jit(function)(x, 0.1).block_until_ready()
    expected = ro.pow(x, rounded).tolist()
    assert jax.jit(ro.pow)(x, rounded).tolist() == expected
    assert jax.jit(lambda x, count: ro.pow(x, 1 / count))(x, 10).tolist() == expected
    assert jax.grad(lambda number: ro.pow(x, number)[0])(0.1) == jax.grad(lambda y: ro.pow(x, y)[0])(rounded)
