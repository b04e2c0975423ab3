"""Settings, the support table and the fallback."""

import sys
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import FLOATS, TYPES

import roundonce as ro
from roundonce import _arrays as frontends
from roundonce._arrays import numpy as numpy_frontend
from roundonce._backends import reference
from roundonce._core.dtypes import FLOAT32
from roundonce._core.formulas import FUNCTIONS
from roundonce._dispatch import catalogue
from roundonce._dispatch.settings import Settings, current_settings


@pytest.fixture(autouse=True)
def _nothing_warned_yet(monkeypatch):
    monkeypatch.setattr("roundonce._dispatch.fallback._warned", set())


def test_every_operator_takes_every_type(backend):
    others = {"use", "supported", "set_num_threads", "get_num_threads", "FallbackWarning", "UnsupportedError"}
    assert ro.supported(backend) == (
        {name: set(TYPES) for name in set(ro.__all__) - others - {"nn"}}
        | {name: set(FLOATS) for name in ("conv", "conv_transpose")}
        | {name: set(FLOATS) for name in ("matmul", "vecdot", "embedding_bag", "norm", "var", "std")}
        | {name: set(FLOATS) - {"float64"} for name in (*FUNCTIONS, *ro.nn.__all__)}
    )


def test_blocks_nest_unwind_and_belong_to_their_thread():
    with ro.use(backend="reference", check_indices=False):
        with pytest.raises(IndexError), ro.use(check_indices=True):
            ro.embedding([1], np.ones((1, 1)))
        with ro.use(fallback="error"), ThreadPoolExecutor(1) as pool:
            assert current_settings() == Settings("reference", "error", False)
            assert pool.submit(current_settings).result() == Settings()
    assert current_settings() == Settings()


@pytest.mark.parametrize("name", ["backend", "profile", "fallback", "check_indices"])
def test_a_bad_setting(name):
    with (
        pytest.raises(TypeError if name == "check_indices" else ValueError, match=name),
        ro.use(**{name: "x"}),
    ):
        pass


@pytest.fixture
def partial_backend(monkeypatch):
    """A back end that converts float32 and does nothing else. Gives the plans that it has run."""
    plans = []
    module = types.SimpleNamespace(
        types=lambda primitive: frozenset([FLOAT32] if primitive == "convert" else []),
        runs_on=reference.runs_on,
        convert=lambda plan: (plans.append(plan), reference.convert(plan)),
    )
    monkeypatch.setitem(sys.modules, "partial_backend", module)
    monkeypatch.setitem(catalogue.BUILT_IN, "partial", "partial_backend")
    with ro.use(backend="partial"):
        yield plans
    catalogue.load.cache_clear()


def test_what_a_back_end_does_not_take_falls_back(partial_backend):
    x = np.ones(3, np.float32)
    assert {name for name, taken in ro.supported().items() if taken} == {"cast", "sum_grad", "tile"}
    assert ro.tile(x, 2).tolist() == [1] * 6
    with pytest.warns(ro.FallbackWarning, match="partial back end does not take sum of float32") as caught:
        assert [ro.sum(x).item() for _ in range(2)] == [3, 3]
    assert [each.filename for each in caught] == [__file__]
    with ro.use(fallback="silent"):
        assert ro.mean(x).item() == 1
    with ro.use(fallback="error"), pytest.raises(ro.UnsupportedError, match="tile of float64"):
        ro.tile(np.ones(3), 2)
    assert len(partial_backend) == 1


class OnChip(np.ndarray):
    """Stands for an array on a device that has no back end."""


def test_a_device_with_no_back_end_is_served_by_the_cpu(monkeypatch):
    monkeypatch.setattr(frontends, "_by_class", {})
    monkeypatch.setattr(
        numpy_frontend, "device", lambda array: "chip:0" if isinstance(array, OnChip) else "cpu"
    )
    monkeypatch.setattr(
        numpy_frontend, "to_device", lambda a, to: np.array(a).view(np.ndarray if to == "cpu" else OnChip)
    )
    x = np.ones(3).view(OnChip)
    with pytest.warns(ro.FallbackWarning, match="no back end for index_add of float64 on chip"):
        result = ro.index_add(x, [2, 2, 0], x)
    assert isinstance(result, OnChip)
    assert result.tolist() == [2, 1, 3]
    assert ro.index_add(x, [2, 2, 0], x, out=x) is x
    assert x.tolist() == [2, 1, 3]


def test_a_back_end_whose_package_is_missing(monkeypatch):
    monkeypatch.setitem(catalogue.BUILT_IN, "absent", "not_installed")
    assert not any(ro.supported("absent").values())
    with ro.use(backend="absent"), pytest.warns(ro.FallbackWarning, match="needs the package not_installed"):
        assert ro.sum(np.ones(3)).item() == 3
