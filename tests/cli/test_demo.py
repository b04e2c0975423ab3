"""`roundonce demo`."""

import re

import numpy as np
import pytest
from commands import invoke
from support import assert_same_bits, reference, run_python

from roundonce._cli.demo import layer, words
from roundonce._cli.workload import as_float64, rounded_once
from roundonce._core.dtypes import as_dtype

TEXT = "The cat sat on the mat.\nThe café's cat saw the [bold]dog[/bold], and the dog saw the cat.\n" * 3
STEPS = [
    *[
        "cast",
        "embedding",
        "tile",
        "index_put",
        "mean",
        "matmul x @ w.T",
        "sum",
        "sum_grad",
        "matmul grad @ w",
    ],
    *["matmul grad.T @ x", "mean_grad", "index_put_grad", "tile_grad", "embedding_grad", "cast back"],
]


@pytest.fixture
def text_file(tmp_path):
    path = tmp_path / "[red]text.txt"
    path.write_text(TEXT, encoding="utf-8")
    return path


def test_the_demo_shows_every_step_in_both_types(text_file):
    result = invoke("demo", text_file)
    assert result.exit_code == 0
    assert "[red]text.txt':63words" in re.sub(r"\s", "", result.stdout)
    for name in STEPS:
        assert len(re.findall(rf"^ *{name}( +[\d.e-]+%?){{6}} *$", result.stdout, re.MULTILINE)) == 2
    assert result.stderr == "Compiling the kernels that are new, then timing...\n"


def test_one_word_that_the_terminal_cannot_show(tmp_path):
    (tmp_path / "word").write_text("café", encoding="utf-8")
    program = f"""
        import sys
        sys.modules["torch"] = None
        from roundonce._cli import app, timing
        timing._PAUSE = 0
        app(["demo", {str(tmp_path / "word")!r}])
    """
    assert "'caf\\xe9'" in run_python(program, PYTHONIOENCODING="ascii")


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_the_demos_exact_answers_agree_with_the_reference(text_file, dtype):
    steps = layer.steps(words.read(text_file), dtype)
    result = None
    for name in STEPS:
        step = steps.send(result)
        assert step.operator == name
        result = step.ours(*step.inputs)
        assert_same_bits(result, reference(step.ours, *step.inputs))
        assert np.array_equal(as_float64(result), rounded_once(step.exact(), as_dtype(result.dtype)))


@pytest.mark.parametrize("saved", ["\ufeff" + TEXT, TEXT.replace("\n", "\r\n"), TEXT.replace("é", "e\u0301")])
def test_text_as_people_save_it_gives_the_same_words(text_file, saved):
    clean = words.read(text_file)
    text_file.write_bytes(saved.encode())
    assert words.read(text_file).vocabulary == clean.vocabulary
    assert np.array_equal(words.read(text_file).ids, clean.ids)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "cannot read"),
        (b"", "has no words"),
        (TEXT.encode("cp1252"), "not UTF-8"),
        (TEXT.encode("utf-16"), "not UTF-8"),
        ("plain".encode("utf-16-le"), "not UTF-8"),
    ],
)
def test_a_file_that_cannot_be_used(tmp_path, content, message):
    if content is not None:
        (tmp_path / "text").write_bytes(content)
    result = invoke("demo", tmp_path / "text")
    assert result.exit_code == 1
    assert message in result.stderr
