"""`roundonce bench`."""

import json
import re

import numpy as np
import pytest
import torch
from commands import invoke
from support import to_numpy

import roundonce as ro
from roundonce._cli import workloads
from roundonce._cli.bench import (
    benchmark,
    checking,
    compare,
    machine,
    networks,
    peers,
    remotes,
    report,
    rows,
)
from roundonce._cli.bench.data import Data
from roundonce._cli.bench.sizes import SHAPES, Size
from roundonce._cli.workload import as_float64, relative_error

SMALL = SHAPES[Size.SMALL]


@pytest.fixture
def _no_other_processes(monkeypatch):
    monkeypatch.setattr(remotes, "installed", list)


@pytest.mark.slow
def test_the_benchmark_measures_every_row_and_column(monkeypatch):
    monkeypatch.setattr(compare, "ROUNDS", 1)
    monkeypatch.setattr(benchmark, "DTYPES", ["bfloat16"])
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # or the peers' threads would spin while other tests run
    result = invoke("bench", "--size", "small", "--json")
    assert result.exit_code == 0
    figures = json.loads(result.stdout)
    for section, names in [("rows", rows.MAIN_ROWS), ("products", rows.PRODUCT_ROWS)]:
        assert [row["row"] for row in figures[section] if row["dtype"] == "bfloat16"] == list(names)
    assert [row["row"] for row in figures["other_shapes"]] == list(rows.OTHER_ROWS)
    for row in figures["rows"] + figures["products"] + figures["other_data"]:
        assert 0 < row["best_reusing"] <= row["best_peer"] <= row["stock"]
        assert not row["best_peer_name"].startswith((peers.REUSING, peers.FLOAT64))
        assert (row["careful"] is None) == (row["row"] in rows.MOVING_ROWS or row["dtype"] == "float32")
        assert (row["float64"] is None) == (row["row"] not in rows.PRODUCT_ROWS)
        assert (row["limit"] is None) == bool(re.match(r"matmul (\d+ rows|attention)", row["row"]))
    assert all(row["ml_dtypes"] >= row["best_peer"] for row in figures["float8_casts"])
    assert len(report.sheets(figures)) == 8


@pytest.mark.usefixtures("_no_other_processes")
def test_the_benchmark_prints_only_the_operators_asked_for():
    result = invoke("bench", "--size", "small", "--op", "tile", "--op", "vecdot")
    assert result.exit_code == 0
    assert set(re.findall(r"^ (\w+) .*\d\.\d", result.stdout, re.MULTILINE)) == {
        "tile",
        "vecdot",
        "geometric",
    }


@pytest.mark.parametrize(("option", "message"), [("--op", "has no rows"), ("--device", "cannot be used")])
def test_a_bad_benchmark_option(option, message):
    result = invoke("bench", option, "nothing")
    assert result.exit_code == 1
    assert f"{option} nothing {message}" in result.stderr


@pytest.mark.parametrize("name", networks.OPERATOR_ROWS | networks.LAYER_ROWS)
def test_stock_does_a_network_rows_work_and_a_wrong_result_is_refused(name):
    row = (networks.OPERATOR_ROWS | networks.LAYER_ROWS)[name]
    tensors = list(map(torch.from_numpy, row.arrays(Data(SMALL, "float32"))))
    torch.testing.assert_close(row.ours(*tensors), row.stock(*tensors))
    faulty = row._replace(ours=lambda *arrays: row.ours(*arrays) + isinstance(arrays[0], torch.Tensor))
    with pytest.raises(checking.WrongResultError):
        networks._check(name, faulty, tensors)


def test_every_spelling_does_the_rows_work():
    """A peer that raised would drop out unseen, and one that did less would win unfairly."""
    for name, build in (rows.MAIN_ROWS | rows.FLOAT8_ROWS | rows.PRODUCT_ROWS).items():
        row = build(Data(SMALL, "float32"))
        exact, tensors = row.exact(), row.tensors()
        out = row.peers["torch"](torch, *tensors)
        for library, arguments in {"numpy": (np, *row.inputs), "torch": (torch, *tensors)}.items():
            results = {key: each(*arguments) for key, each in row.peers.items() if key.startswith(library)}
            for key, each in row.reusing.items():
                if key.startswith(library):
                    results[f"reusing {key}"] = torch.full_like(out, 7)
                    target = results[f"reusing {key}"]
                    each(arguments[0], to_numpy(target) if library == "numpy" else target, *arguments[1:])
            for key, result in results.items():
                if (name, library) != ("index_put set points", "torch"):  # any of a point's values may win
                    error = relative_error(as_float64(result).reshape(exact.shape), exact)
                    assert error < (0.1 if "to float8" in name else 1e-5), (name, key)


def test_the_exact_answer_keeps_terms_of_any_size_and_infinities():
    x = np.float32([[2.0**100, 1, 2.0**-100, -(2.0**100), -1], [1, 2.0**-60, 0, 0, 0], [1, -np.inf, 0, 0, 0]])
    assert workloads.sum(x, 1).exact().tolist() == [2.0**-100, 1 + 2.0**-52, -np.inf]


@pytest.mark.parametrize(
    "name", ["sum axis 0", "embedding_grad Zipf", "matmul 8 rows, grad @ w", "matmul attention, q @ k.T"]
)
def test_checking_parts_of_a_result_finds_one_wrong_bit_in_its_last_element(monkeypatch, name):
    for budget in ("_TERMS", "_TERMS_IN_REFERENCE"):
        monkeypatch.setattr(checking, budget, 1000)
    row = rows.ROWS[name](Data(SMALL, "bfloat16"))
    result = row.ours(*row.inputs)
    assert max(checking.errors(name, row, result, result)) < 2.0**-8
    result.view(np.uint16).flat[-1] ^= 1
    with pytest.raises(checking.WrongResultError):
        checking.errors(name, row, result, result)


@pytest.mark.usefixtures("_no_other_processes")
def test_the_benchmark_refuses_to_time_a_wrong_result(monkeypatch):
    monkeypatch.setattr(ro, "sum", lambda x, axis: x.sum(axis) * 2)
    result = invoke("bench", "--size", "small", "--op", "sum")
    assert result.exit_code == 1
    assert "sum all in bfloat16 is not the exact answer" in result.stderr


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("flags\t: avx2 f16c", False),
        ("flags\t: avx512_bf16", True),
        ("Features\t: fp bf16", True),
        ("", None),
    ],
)
def test_whether_the_processor_has_bfloat16_instructions(monkeypatch, tmp_path, line, expected):
    (tmp_path / "cpuinfo").write_text(f"model name\t: A chip\n{line}\n")
    monkeypatch.setattr(machine, "_CPU_INFO", tmp_path / "cpuinfo")
    described = machine.describe("cpu")
    assert described["hardware"].startswith("A chip")
    assert described["processor"]["has_bfloat16"] is expected
