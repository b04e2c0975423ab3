"""Under `reproducible` a write that overlaps its source reads the source first."""

import pytest
import torch
from support import assert_same_bits

import roundonce as ro
from roundonce.torch import reproducible

IDS = torch.arange(39, -1, -1)


@pytest.fixture(scope="module", autouse=True)
def _block():
    with reproducible():
        yield


WRITES = {
    "assignment": lambda x, y: x.__setitem__(..., y),
    "copy_": lambda x, y: x.copy_(y),
    "foreach": lambda x, y: torch._foreach_add_([x], [y]),
    "add_": lambda x, y: x.add_(y),
    "alpha": lambda x, y: x.sub_(y, alpha=3),
    "mul": lambda x, y: torch.mul(y, y, out=x),
    "row": lambda x, y: x.mul_(y[0]),
    "element": lambda x, y: x.add_(y[1, 1]),
    "addcmul_": lambda x, y: x.addcmul_(y, y),
    "neg": lambda x, y: torch.neg(y, out=x),
    "clamp_": lambda x, y: x.clamp_(y),
    "where": lambda x, y: torch.where(y > 0, y, -y, out=x),
    "lt_": lambda x, y: x.lt_(y),
    "cumsum": lambda x, y: torch.cumsum(y, 0, out=x),
    "mm": lambda x, y: torch.mm(y, y, out=x),
    "addmm_": lambda x, y: x.addmm_(y, y),
    "cat": lambda x, y: torch.cat([y[20:], y[:20]], out=x),
    "tril": lambda x, y: torch.tril(y, out=x),
    "sort": lambda x, y: torch.sort(y, out=(x, torch.empty(0, dtype=torch.int64))),
    "gather": lambda x, y: torch.gather(y, 1, IDS.expand(40, 40), out=x),
    "index_select": lambda x, y: torch.index_select(y, 0, IDS, out=x),
    "index_put_": lambda x, y: x.__setitem__(IDS, y),
    "accumulate": lambda x, y: x.index_put_((IDS,), y, accumulate=True),
    "index_add_": lambda x, y: x.index_add_(0, IDS, y),
    "index_copy_": lambda x, y: x.index_copy_(0, IDS, y),
    "scatter_": lambda x, y: x.scatter_(1, IDS.expand(40, 40), y),
    "scatter_add_": lambda x, y: x.scatter_add_(1, IDS.expand(40, 40), y),
    "masked_scatter_": lambda x, y: x.masked_scatter_(IDS % 3 > 0, y),
}
VIEWS = {
    "shifted": lambda base: (base[1:, 1:], base[:-1, :-1]),
    "transposed": lambda base: (base[1:, 1:], base[1:, 1:].T),
    "the same": lambda base: (base[1:, 1:], base[1:, 1:]),
    "dense": lambda base: (base.view(-1)[3:1603].view(40, 40), base.view(-1)[:1600].view(40, 40)),
    "by NumPy": lambda base: (base[1:, 1:], torch.from_numpy(base.numpy()[:-1, :-1])),
}


@pytest.mark.parametrize("write", WRITES)
def test_the_source_is_read_first(write):
    for dtype in torch.float32, torch.int32:
        for views in VIEWS.values():
            found = (torch.arange(41 * 41) * 7 % 23 - 11).view(41, 41).to(dtype)
            expected = found.clone()
            WRITES[write](*views(found))
            x, y = views(expected)
            WRITES[write](x, y.clone())
            assert_same_bits(found, expected)


def test_indices_and_masks_are_sources_too():
    ids, mask = torch.tensor([1, 2, 0]), torch.eye(50).roll(1, 0) > 0
    assert ids.scatter_(0, ids, 0).tolist() == [0, 0, 0]
    expected = mask | mask.T
    assert mask.masked_fill_(mask.T, True).equal(expected)


def test_an_empty_out_that_grows_into_its_source():
    x = torch.arange(100.0)
    assert torch.neg(x[:90], out=x[1:1]).equal(-torch.arange(90.0))


def test_gradients_follow_the_source_as_it_was():
    leaf = torch.zeros(2, 4, requires_grad=True)
    x = leaf.clone()
    x[:, 1:] = x[:, :-1]
    assert torch.autograd.grad(x[0] @ torch.arange(1.0, 5), leaf)[0][0].tolist() == [3, 3, 4, 0]


def test_a_tensor_that_overlaps_itself_takes_only_a_fill():
    x = torch.zeros(6)
    windows = x.unfold(0, 3, 1)
    for write in windows.add_, windows.copy_, windows.xlogy_, windows.atan2_:
        with pytest.raises(ro.UnsupportedError, match="elements of self share memory"):
            write(torch.ones(4, 3))
    with pytest.raises(RuntimeError, match="single memory location"):
        x.expand(2, 6).add_(1)
    assert not x.any()
    assert windows.fill_(1).all()
