"""What is particular to Paddle's tensors."""

import gc
import threading
import weakref
from unittest import mock

import numpy as np
import pytest
from frameworks import Paddle, paddle
from support import assert_same_bits, make_data, reference

import roundonce as ro
from roundonce._arrays import paddle as frontend


def tracked(tensor):
    tensor.stop_gradient = False
    return tensor


def table():
    return tracked(paddle.ones([3, 1], "bfloat16"))


def test_views_are_read_where_they_lie_call_after_call():
    array = make_data(np.random.default_rng(0), "normal", (6, 7, 8), "bfloat16")
    view = Paddle.array(array)[1:, ::-2].transpose([2, 0, 1])
    assert not view.is_contiguous()
    assert frontend.view(view, "x").address == view.data_ptr()
    for _ in range(4):  # the last two take the short path
        expected = reference(ro.sum, array[1:, ::-2].transpose(2, 0, 1), 1)
        assert_same_bits(Paddle.to_numpy(ro.sum(view, 1)), expected)


@pytest.mark.parametrize(("which", "expected"), [(0, [2, 0, 2]), (1, [1, 1, 1])])
def test_a_retained_graph_takes_a_second_backward_pass(which, expected):
    grad = tracked(paddle.ones([3]))
    results = ro.index_put_grad(grad, ([1],), (1,))
    results[0].backward(retain_graph=True)
    results[which].backward()
    assert grad.grad.tolist() == expected


def test_a_graph_that_was_not_retained_refuses_a_second_pass():
    loss = ro.sum(table())
    loss.backward()
    with pytest.raises(SystemError, match="retain_graph"):
        loss.backward()


@pytest.mark.parametrize("retain", [False, True])
def test_a_backward_pass_frees_what_it_needed(retain):
    between = ro.exp(tracked(paddle.ones([3])))
    loss, saved = ro.sum(ro.exp(between)), weakref.ref(between)
    del between
    assert saved() is not None
    loss.backward(retain_graph=retain)
    assert (saved() is not None) == retain


def test_a_gradient_penalty_goes_back_through_the_forward_call():
    x, weight = tracked(paddle.to_tensor([2.0])), tracked(paddle.to_tensor([3.0]))
    y = ro.matmul(x, weight)
    (slope,) = paddle.grad(ro.vecdot(y[None], y[None]), x, create_graph=True)
    slope.backward()  # of 2 * x * weight**2
    assert (slope.tolist(), x.grad.tolist(), weight.grad.tolist()) == ([36], [18], [24])
    assert paddle.grad(ro.matmul(x, weight), x)[0].is_leaf


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float64"])
def test_a_gradient_has_a_gradient_in_any_type(dtype):
    x, weight = (tracked(paddle.full([2], each, dtype)) for each in (2, 3))
    (slope,) = paddle.grad(ro.matmul(x, weight), x, create_graph=True)
    slope.backward()
    assert Paddle.to_numpy(weight.grad).tolist() == [1, 1]
    (constant,) = paddle.grad(ro.sum(x), x, create_graph=True)
    constant.backward()
    assert x.grad is None


def test_recording_leaves_nothing_behind():
    x = table()

    def lists_after(calls):
        for _ in range(calls):
            ro.exp(x).backward()
        gc.collect()
        return sum(type(each) is list for each in gc.get_objects())

    before = lists_after(10)
    assert lists_after(200) < before + 100


def test_a_users_hook_sees_and_replaces_the_results_gradient():
    x = tracked(paddle.ones([2], "float64"))
    y = ro.tile(x, 2)
    y.register_hook(lambda grad: grad + paddle.to_tensor([2**-40, 0, 0, 0], "float64"))
    y.backward()
    assert x.grad.tolist() == [2 + 2**-40, 2]


def test_a_long_chain_is_freed_on_a_small_stack():
    chain = [tracked(paddle.ones([1]))]
    first = weakref.ref(chain[0])
    for _ in range(5000):
        chain[0] = ro.tanh(chain[0])
    usual = threading.stack_size(2**18)
    try:
        (thread := threading.Thread(target=chain.clear)).start()
    finally:
        threading.stack_size(usual)
    thread.join()
    assert first() is None


def test_saved_tensors_may_be_packed():
    x = tracked(paddle.zeros([2]))
    with paddle.autograd.saved_tensors_hooks(lambda each: each.numpy(), paddle.to_tensor):
        y = ro.exp(x)
    y.backward()
    assert x.grad.tolist() == [1, 1]


def test_out_may_be_a_view_and_autograd_notices_the_write():
    whole, weight = paddle.zeros([2, 3]), tracked(paddle.ones([2, 3]))
    product = (weight * whole).sum()
    column = whole[:, 1]
    assert ro.index_add(column, [1, 1], [2.0, 3.0], out=column) is column
    assert whole.tolist() == [[0, 0, 0], [0, 5, 0]]
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.backward()


def test_a_parameter_trains():
    layer = paddle.nn.Embedding(3, 1, weight_attr=paddle.nn.initializer.Constant(1))
    for _ in range(4):
        with paddle.no_grad():
            assert ro.sum(layer.weight).stop_gradient
    ro.sum(ro.embedding([0, 0, 2], layer.weight)).backward()
    paddle.optimizer.SGD(1.0, layer.parameters()).step()
    assert layer.weight.tolist() == [[-1], [1], [0]]


def test_backward_is_exact_and_keeps_the_forward_calls_settings():
    weight = table()
    with ro.use(check_indices=False):
        loss = ro.sum(ro.embedding([0] * 5000 + [7], weight))
    loss.backward()
    assert Paddle.to_numpy(weight.grad).tolist() == [[4992], [0], [0]]


def test_ids_changed_before_backward_are_noticed():
    ids = paddle.to_tensor([0])
    loss = ro.sum(ro.embedding(ids, table()))
    ids[0] = 1
    with pytest.raises(Exception, match="needs ids, which was changed in place"):
        loss.backward()


def test_results_that_are_not_floats_track_nothing():
    rows, values = ro.embedding_sparse_grad(table(), [0, 0, 1], 2)
    assert (ro.cast(table(), paddle.int32).stop_gradient, rows.stop_gradient) == (True, True)
    assert not values.stop_gradient


def test_numpys_scalars():
    result = ro.index_put(paddle.zeros([2]), (np.uint16(1),), np.ones((), "bfloat16")[()])
    assert result.tolist() == [0, 1]


@pytest.fixture
def on_an_xpu():
    """Make tensors seem to lie on a device, but for copies to the host."""
    hosted, real = [], frontend.device

    def to_device(array, target):
        moved = array.clone()
        hosted.extend([moved] * (target == "cpu"))
        return moved

    def device(array):
        return real(array) if any(array is each for each in hosted) else "xpu:0"

    with (
        mock.patch.multiple(frontend, device=device, to_device=to_device, identify=lambda array: (None, 0)),
        mock.patch("roundonce._dispatch.fallback._warned", set()),
    ):
        yield


def test_a_device_with_no_back_end_follows_fallback(on_an_xpu):
    weight, ids = table(), paddle.to_tensor([0, 0])
    with ro.use(fallback="error"), pytest.raises(ro.UnsupportedError, match=r"embedding .*xpu"):
        ro.embedding(ids, weight)
    with pytest.warns(ro.FallbackWarning, match=r"embedding of bfloat16 .*xpu"):
        rows = ro.embedding(ids, weight)
    assert frontend.device(rows) == "xpu:0"
    with pytest.warns(ro.FallbackWarning, match="embedding_grad of bfloat16"):
        rows.backward()
    assert Paddle.to_numpy(weight.grad).tolist() == [[2], [0], [0]]


def cleared():
    tensor = paddle.ones([3])
    tensor._clear_dataptr()
    return tensor


def past_its_storage():
    return paddle.as_strided(paddle.ones([3]), [2], [100])


@pytest.mark.parametrize(
    ("error", "message", "call"),
    [
        (TypeError, "out cannot be used", lambda: ro.cast(table(), "float32", out=paddle.empty([3, 1]))),
        (TypeError, "out cannot be used", lambda: ro.tile(table().detach(), 1, out=table())),
        (TypeError, "embedding_sparse_grad", lambda: ro.embedding([0], table(), sparse=True)),
        (TypeError, "source must be a Paddle array", lambda: ro.index_add(table(), [0], np.zeros(1))),
        (TypeError, "x: type paddle.complex64", lambda: ro.sum(paddle.ones([1], "complex64"))),
        (TypeError, "dense tensor", lambda: ro.sum(paddle.ones([2]).to_sparse_coo(1))),
        (TypeError, "no memory", lambda: ro.sum(cleared())),
        (ValueError, "outside its storage", lambda: ro.sum(past_its_storage())),
        (IndexError, "ids: index -1 ", lambda: ro.embedding([-1], table())),
        (MemoryError, "allocate", lambda: ro.sum_grad(paddle.ones([], "float64"), (2**46,))),
    ],
)
def test_refused(error, message, call):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize(("asked", "expected"), [(0, 3), (1, 2)])
def test_the_gradient_of_one_of_two_tracked_operands(asked, expected):
    factors = [paddle.to_tensor([each], stop_gradient=False) for each in (2.0, 3.0)]
    assert paddle.grad(ro.matmul(*factors), factors[asked])[0].tolist() == [expected]
