"""Under `reproducible`, samplers are fair at the ends of their ranges, and numbers reach a device safely."""

import math
import types

import numpy as np
import pytest
import torch
from printed import printed_in
from torch.utils._python_dispatch import TorchDispatchMode

from roundonce._modes.lowering import UncoveredError
from roundonce.torch import reproducible
from roundonce.torch._table import operands, sampling

PRINTED = printed_in("layers.md", "reproducible.md")
META = torch.device("meta")


def next_key(seed=5):
    torch.manual_seed(seed)
    high, low = np.random.RandomState(seed).randint(0, 2**32, 2, np.uint64)
    return int(high << 32 | low)


def bits(key, count):
    return PRINTED["bits"](np.uint64(key % 2**64), np.arange(count, dtype=np.uint64))


def below(width, key, count):
    span = 2**63 if width <= 2**63 else 2**64
    drawn = [z % span for z in bits(key, count).tolist()]
    is_past = [z >= span - span % width for z in drawn]
    again = iter(below(width, key + 1, sum(is_past)) if any(is_past) else ())
    return [next(again) if past else z % width for z, past in zip(drawn, is_past, strict=True)]


@pytest.fixture(scope="class")
def _block():
    with reproducible():
        yield


@pytest.mark.usefixtures("_block")
class TestFairness:
    @pytest.mark.parametrize(
        ("low", "width", "dtype"),
        [
            *[(-7, width, torch.int64) for width in (2**33, 2**33 + 1, 2**63 // 5 * 2, 2**62 + 1, 2**63)],
            *[(-(2**63), width, torch.int64) for width in (2**63 + 1, 3 * 2**62, 2**64 - 1, 2**64)],
            (0, 2**53 + 1, torch.float64),
        ],
    )
    def test_integers_from_a_wide_range(self, low, width, dtype):
        key, high = next_key(), None if low + width in (2**63, 2**53 + 1) else low + width
        drawn = torch.empty(40, 100, dtype=dtype).random_(low, high).long().flatten().tolist()
        assert drawn == [low + each for each in below(width, key, 4000)]
        assert abs((sum(drawn) / 4000 - low) / width - 0.5) < 4 / math.sqrt(12 * 4000)

    def test_drawing_again_takes_no_other_key(self):
        following = []
        for high in 10, 2**62 + 1:
            torch.manual_seed(0)
            torch.randint(high, [50])
            following.append(torch.rand(1).item())
        assert following[0] == following[1]

    @pytest.mark.parametrize("as_given", [float, torch.tensor])
    def test_a_rare_event_is_not_rounded_up_to_a_step_of_the_unit(self, as_given):
        z = bits(next_key(), 2**18)
        least = int(z.min()) * 2.0**-64
        start = math.floor(least * 2**24) * 2.0**-24
        for p, hits in ((start + least) / 2, 0), ((least + start + 2.0**-24) / 2, 1):
            next_key()
            drawn = torch.empty(len(z), dtype=torch.bool).bernoulli_(as_given(p)).numpy()
            assert drawn.sum() == hits
            assert (drawn == PRINTED["bernoulli"](z, np.float32(p))).all()

    def test_a_float64_range_is_open_at_its_top(self):
        drawn = torch.empty(100, dtype=torch.float64).uniform_(1, 1 + 2**-51)
        assert set(drawn.tolist()) == {1, 1 + 2**-52}

    @pytest.mark.parametrize(
        ("dtype", "scale"),
        [
            *[(torch.float32, 2.0**exponent) for exponent in (126, -149)],
            *[(torch.float64, 2.0**exponent) for exponent in (1022, -1074)],
        ],
    )
    @pytest.mark.parametrize(("count", "replacement"), [(1, False), (3, False), (4, True)])
    def test_samples_do_not_depend_on_the_scale_of_the_weights(self, dtype, scale, count, replacement):
        def samples(scale):
            torch.manual_seed(0)
            weights = torch.tensor([[0, 3 * scale, scale, 2 * scale]] * 200, dtype=dtype)
            return weights.multinomial(count, replacement)

        assert samples(scale).equal(samples(1))


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.on_device = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        if getattr(result, "is_meta", False) and not operator.is_view:
            self.on_device.append((operator, args[-1]))
        return result


def test_a_number_reaches_a_device_as_a_kernels_argument_each_time(monkeypatch):
    monkeypatch.setattr(operands, "_arithmetic", lambda x, *_, out: x)
    monkeypatch.setattr(sampling, "run", lambda draw: x)
    x, scalar, key = torch.empty(3, device=META), torch.tensor(-0.0), next_key()
    with Calls() as calls:
        for _ in range(2):
            operands.fused("add", x.dtype, x, scalar, 1.0)
        sampling.dropout_mask(0.5, (3,), META)
    fills = [number for operator, number in calls.on_device if operator is torch.ops.aten.full.default]
    assert fills == [-(2**31), 0x3F800000] * 2 + [0x3F000000, (key + 2**63) % 2**64 - 2**63]
    assert not [operator for operator, _ in calls.on_device if "copy" in str(operator)]


def test_a_draw_is_refused_while_a_graph_is_captured(monkeypatch):
    monkeypatch.setattr(torch, "cuda", types.SimpleNamespace(is_current_stream_capturing=lambda: True))
    state = torch.get_rng_state()
    with pytest.raises(UncoveredError, match="graph would repeat"):
        sampling.dropout_mask(0.5, (3,), torch.device("cuda"))
    assert torch.get_rng_state().equal(state)
