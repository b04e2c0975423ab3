"""What docs/reproducible.md lists as refused is refused, and the steps that each message names work."""

import pytest
import torch
from torch.nn import functional
from torch.testing._internal.two_tensor import TwoTensor

import roundonce as ro
from roundonce.torch import paused, reproducible

X = torch.tensor([[2.0, 1.0], [1.0, 3.0]])
SPARSE, Z, WIDE, BYTES = X.to_sparse(), X.cfloat(), X.double(), X.to(torch.float8_e4m3fn)


@torch.library.custom_op("refusal_tests::twice", mutates_args=())
def twice(x: torch.Tensor) -> torch.Tensor:
    return 2 * x


REFUSED = {
    "airy": (lambda: torch.special.airy_ai(X), "everywhere. To run"),
    "custom": (lambda: twice(X), "custom operator"),
    "sparse product": (lambda: SPARSE @ X, "make it dense"),
    "sparse softmax": (lambda: torch.sparse.softmax(SPARSE, 1), "use dense tensors"),
    "nested": (lambda: torch.nested.nested_tensor([X, X[:1]]), "padded if need be"),
    "quantised": (lambda: torch.quantize_per_tensor(X, 0.1, 0, torch.qint8), "plain tensors"),
    "scaled": (lambda: torch._scaled_mm(BYTES, BYTES.T, X[0, 1], X[0, 1]), "as bfloat16"),
    "fake": (lambda: torch.fake_quantize_per_tensor_affine(X, 0.1, 0, 0, 255), "round and clamp"),
    "complex": (lambda: Z.sin(), "real and imaginary parts"),
    "complex matrix": (lambda: torch.linalg.inv(Z), r"write a \+ bi"),
    "eig": (lambda: torch.linalg.eig(X), "use linalg.eigh"),
    "ldl": (lambda: torch.linalg.ldl_factor(X), "use linalg.lu_factor"),
    "attention": (lambda: functional.scaled_dot_product_attention(WIDE, WIDE, WIDE), "cast the operands"),
    "norm": (lambda: functional.layer_norm(WIDE, [2]), "up to float32"),
    "dropout": (lambda: functional.dropout(WIDE), "cast the operands"),
    "wrapper": (lambda: TwoTensor(X, X.clone()) @ X, "on plain tensors"),
    "one device's": (lambda: torch.mkldnn_convolution(*[X[None]] * 2, None, [0], [1], [1], 1), "torch.nn"),
    "sobol": (lambda: torch.quasirandom.SobolEngine(2).draw(2), "load them as data"),
}


@pytest.fixture(scope="module", autouse=True)
def _block():
    with reproducible():
        yield


@pytest.mark.filterwarnings("ignore:.*(prototype stage|deprecated):UserWarning")
@pytest.mark.parametrize("name", REFUSED)
def test_a_refusal_ends_in_a_step_that_works(name):
    call, remedy = REFUSED[name]
    with pytest.raises(ro.UnsupportedError, match=rf"{remedy}.* put the call under `with paused\(\):`"):
        call()
    with paused():
        call()


def test_a_warning_ends_in_a_step_too():
    with reproducible(strict=False), pytest.warns(UserWarning, match=r"under `with paused\(\):`$"):
        twice(X)


def test_a_refused_gradient_says_to_pause_its_forward_call():
    def hooked():
        y = X.clone().requires_grad_().clone()
        y.register_hook(twice)
        return y.sum()

    loss = hooked()
    with pytest.raises(ro.UnsupportedError, match="put its forward call under"):
        loss.backward()
    with paused():
        loss = hooked()
    loss.backward()
