"""Back ends from other packages: the example, what falls back, what fails to load, and other devices."""

import itertools
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import plugins
import pytest
from plugins import exact, module
from support import TYPES, assert_same_bits, reference
from typer.testing import CliRunner

import roundonce as ro
from roundonce import _arrays as frontends
from roundonce import plugin
from roundonce._arrays import numpy as numpy_frontend
from roundonce._cli import app
from roundonce._core import plans
from roundonce._core.dtypes import FLOAT32
from roundonce._dispatch import support
from roundonce._ops.base.running import run
from roundonce._ops.unrounded import Rounded, Unrounded
from roundonce.testing._cases import RECORDS
from roundonce.testing._generator import OneTypeGenerator

register = plugins.register

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "examples/fixedpoint"


@pytest.mark.slow
def test_the_example_installs_and_passes_its_own_tests(tmp_path):
    source, site = shutil.copytree(EXAMPLE, tmp_path / "source"), tmp_path / "site"
    path = os.pathsep.join([str(site), str(Path(ro.__file__).parents[1])])
    environment = {**os.environ, "PYTHONPATH": path, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}

    def python(*args):
        command = [sys.executable, "-m", *args]
        done = subprocess.run(command, cwd=source, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    python("pip", "install", "--no-index", "--no-deps", "--no-build-isolation", "--target", site, ".")
    (source / "roundonce_fixedpoint.py").unlink()
    report = python("pytest", "-v", "-W", "error")
    assert set(re.findall(r"test_drawn_cases\[(\w+)-float16\] PASSED", report)) == {
        *["sum", "mean", "tile_grad", "embedding_grad", "embedding_sparse_grad", "index_put"],
        *["sliced_index_put", "index_add", "scatter_add", "segment_sum", "segment_mean", "avg_pool"],
    }
    assert "test_unclaimed_gradient_falls_back[sum_grad-float16] PASSED" in report


def test_the_guide_quotes_the_example():
    sources = "".join(path.read_text() for path in EXAMPLE.iterdir() if path.is_file())
    quotes = re.findall(
        r"```(?:python|toml)\n(?!>>>)(.*?)```", (ROOT / "docs/plugins.md").read_text(), re.DOTALL
    )
    assert len(quotes) >= 3
    assert [quote for quote in quotes if quote not in sources] == []


def test_a_plug_in_rounds_an_unrounded_sum_and_nothing_falls_back(register):
    seen = []
    register("sums", module(lambda plan: seen.append(plan) or exact(plan), ["reduce"]))
    with ro.use(backend="sums", fallback="error"):
        parts = run(Unrounded(np.array([256, 1, 2**-100], "bfloat16"), None, (0,)))
        assert run(Rounded(parts, None, 2, "bfloat16")).item() == 129
    assert [(plan.source.shape, plan.divisor) for plan in seen] == [((2,), 2)]


def test_a_plug_in_gets_what_it_claims_and_the_rest_falls_back(register):
    seen = []
    register("rows", module(lambda plan: seen.append(plan) or exact(plan), ["gather"], ["float16"]))
    table = np.arange(6, dtype=np.float16).reshape(3, 2)
    with ro.use(backend="rows"):
        assert {name: types for name, types in ro.supported().items() if types} == {"embedding": {"float16"}}
        for _ in range(4):  # never replayed on the CPU
            assert ro.embedding(np.int8([2, 0]), table, padding_idx=0, zero_padding=True).tolist() == [
                [4, 5],
                [0, 0],
            ]
        with pytest.raises(IndexError, match="index 3"):
            ro.embedding([3], table)
        assert ro.embedding([], table).shape == (0, 2)
        with pytest.warns(ro.FallbackWarning, match="rows back end does not take sum of float16"):
            assert ro.sum(table).item() == 15
        with ro.use(fallback="error"):  # the safety copy needs no convert of the plug-in's
            assert ro.embedding([2, 1, 0], table, out=table).tolist() == [[4, 5], [2, 3], [0, 1]]
    assert len(seen) == 5
    assert_same_bits(seen[0].rows.numpy(), np.int64([2, plugin.NO_ROW]))


def test_a_plan_that_is_declined_falls_back(register):
    register("never", module(lambda plan: NotImplemented))
    x, out = np.ones((3, 2), np.float16), np.zeros(2, np.float16)
    with ro.use(backend="never", fallback="error"), pytest.raises(ro.UnsupportedError, match="declined"):
        ro.sum(x, 0, out=out)
    assert not out.any()
    with ro.use(backend="never"), pytest.warns(ro.FallbackWarning, match="never .* sum of float16") as caught:
        assert [ro.sum(x, 0).tolist() for _ in range(2)] == [[3, 3]] * 2
    assert [each.filename for each in caught] == [__file__]


@pytest.mark.parametrize("returned", [False, NotImplementedError, np.zeros(2)])
def test_a_kernel_that_returns_something_else_is_no_success(register, returned):
    register("vague", module(lambda plan: returned))
    with ro.use(backend="vague"), pytest.raises(TypeError, match=r"vague .* reduce returned .* None"):
        ro.sum(np.ones(3, np.float16))


def test_a_kernels_error_names_its_plug_in(register):
    register("broken", module(lambda plan: 1 / 0))
    with ro.use(backend="broken"), pytest.raises(ZeroDivisionError, match="the broken back end's reduce"):
        ro.sum(np.ones(3, np.float16))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("import no_such_driver", "No module named 'no_such_driver'"),
        ("raise SystemExit('no [red]card')", r"SystemExit: no \[red\]card"),
        ("def reduce(:", "SyntaxError"),
        (module(PROTOCOL=2), "its PROTOCOL is 2, but this roundonce speaks protocol 1"),
        ("TYPES = {}", "its PROTOCOL is None"),
        ("PROTOCOL = 1", "it needs TYPES"),
        (module(TYPES={"sum": ["float16"]}), "names 'sum', but the primitives are"),
        (module(reduce=None), "names reduce, but there is no function"),
        (module(types=["bf16"]), "the nearest is 'bfloat16'"),
        (module(types="float16"), "must be a list of names"),
        (module(DEVICES="cpu"), "DEVICES must be a list"),
    ],
)
def test_a_plug_in_that_fails_to_load_is_named_and_breaks_nothing(register, content, cause):
    register("broken", content)
    register("sound", module())
    message, x = f"the broken plug-in failed to load .*{cause}", np.ones(3)
    with ro.use(backend="sound", fallback="error"):
        assert ro.sum(x).item() == 3
    with ro.use(backend="broken"), pytest.warns(ro.FallbackWarning, match=message):
        assert ro.sum(x).item() == 3
    with pytest.warns(ro.FallbackWarning, match=message):
        assert not any(ro.supported("broken").values())
    for backend, status in [("cpu", 0), ("sound", 0), ("broken", 1)]:
        result = CliRunner().invoke(app, ["ops", "--backend", backend], catch_exceptions=False)
        assert (result.exit_code, "yes" in result.stdout) == (status, not status)
        assert re.search(message, result.stderr)


def test_names_that_clash(register):
    for name in ("cpu", "twin", "twin"):
        register(name, module(lambda plan: None))
    assert ro.sum(np.ones(3)).item() == 3
    problems = CliRunner().invoke(app, ["ops"]).stderr
    assert "the cpu plug-in is ignored" in problems
    assert "the twin plug-in is registered twice, as plugin_" in problems
    with pytest.raises(ValueError, match=r"unknown backend 'twine'; available: .*'twin'"):
        ro.supported("twine")


class OnChip(np.ndarray):
    """Stands for an array on a plug-in's device."""


@pytest.fixture
def chip(monkeypatch):
    def place(array, device):
        return array.view(np.ndarray if device == "cpu" else OnChip)

    def device(array):
        return "chip:0" if isinstance(array, OnChip) else "cpu"

    def view(array, name):
        return numpy_frontend.view(array, name)._replace(owner=array)

    own = {
        "device": device,
        "view": view,
        "empty": lambda *layout: view(place(numpy_frontend.empty(*layout).owner, layout[-1]), "result"),
        "from_numpy": place,
        "arange": lambda count, to: place(np.arange(count), to),
        "to_device": lambda array, to: array if device(array) == to else place(array.copy(), to),
    }
    monkeypatch.setitem(frontends._by_class, OnChip, SimpleNamespace(**vars(numpy_frontend) | own))


def on_chip(value):
    if isinstance(value, tuple):
        return tuple(map(on_chip, value))
    return value.view(OnChip) if isinstance(value, np.ndarray) else value


@pytest.mark.parametrize("operator", ro.supported())
def test_a_plug_in_is_its_devices_back_end_and_sees_only_that_memory(register, chip, operator):
    declines, seen = itertools.cycle([False, True, True]), []

    def kernel(plan):
        seen.extend(each for each in vars(plan).values() if isinstance(each, plugin.Buffer))
        return NotImplemented if next(declines) else exact(plan)

    register("card", module(kernel, DEVICES=["chip"]))
    for seed in range(15):
        case = RECORDS[operator].draw(OneTypeGenerator(seed, "float32", "normal", 200))
        with ro.use(fallback="silent"):
            result = case.function(*on_chip(case.args), **{k: on_chip(v) for k, v in case.keywords.items()})
        assert {type(each) for each in (result if isinstance(result, tuple) else [result])} == {OnChip}
        assert_same_bits(result, reference(case.run))
    if not ro.supported("card")[operator]:  # no plug-in has its primitive, so it fell back
        assert not seen
        return
    assert {(each.device, type(each.owner)) for each in seen} == {("chip:0", OnChip)}
    with pytest.raises(ValueError, match="on chip:0 cannot be viewed"):
        seen[0].numpy()


def test_a_declined_plan_fills_a_strided_out_on_the_device(register, chip):
    register("card", module(lambda plan: NotImplemented, DEVICES=["chip"]))
    memory = np.arange(8, dtype=np.float32).view(OnChip)
    with ro.use(fallback="silent"):
        ro.index_add(memory[::-2], [0, 0, 3], memory[:3], out=memory[::-2])
    assert memory.tolist() == [0, 3, 2, 3, 4, 5, 6, 8]


def test_a_plug_in_of_the_first_release_meets_nothing_newer(register):
    seen, released = [], [name for name in TYPES if "float8" not in name]
    primitives = ["convert", "gather", "reduce", "scatter"]
    register("old", module(lambda plan: seen.append(plan) or exact(plan), primitives, released))
    x, small = np.float32([[1, np.inf]]), np.ones((1, 2), "float8_e5m2")
    calls = [
        lambda: ro.cast(x, "float16", saturate=True),
        lambda: ro.cast(x, "float8_e4m3fn"),
        lambda: ro.sum(small),
        lambda: ro.index_add(x, [0], small),
        lambda: ro.matmul(x, x.T),
        lambda: ro.vecdot(x, x),
    ]
    for call in calls:
        with ro.use(backend="old", fallback="error"), pytest.raises(ro.UnsupportedError):
            call()
        with ro.use(backend="old", fallback="silent"):
            assert_same_bits(call(), reference(call))

    with ro.use(backend="old", fallback="silent"):
        adapter, _ = support.choose("sum", FLOAT32, "cpu", "NumPy")
        rows, total = np.float32([[2, 3], [5, 7]]), np.zeros((1, 2), np.float32)
        table, out = numpy_frontend.view(rows, "rows"), numpy_frontend.view(total, "total")
        adapter.reduce(plans.Reduce(out.permute([1]), table, 1, factor=table))
        assert total.tolist() == [[13, 74]]
        keys, sources = (plans.Keys(numpy_frontend.view(np.int32([n] * 3), "keys"), n + 1) for n in (0, 1))
        adapter.scatter(plans.Scatter(out, None, table, keys, "sum", source_rows=sources))
        assert total.tolist() == [[15, 21]]
    assert seen == []


def test_a_plug_in_may_supply_products_and_float8(register):
    seen = []
    register("new", module(lambda plan: seen.append(plan) or exact(plan), ["matmul"], ["float8_e5m2"]))
    x = np.ones((2, 3, 5), "float8_e5m2")
    with ro.use(backend="new", fallback="error"):
        assert {name for name, types in ro.supported().items() if types} == {"matmul", "vecdot"}
        assert ro.matmul(x, x[0].T, add=0.5, dtype="float32").tolist() == [[[5.5] * 3] * 3] * 2
    (plan,) = seen
    assert type(plan) is plugin.Matmul
    assert [each.shape for each in vars(plan).values()] == [(6, 3), (6, 5), (3, 5), (6, 3)]
