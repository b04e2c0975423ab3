"""Compiling, caching and linking kernels."""

import importlib
import inspect
import os
import shutil
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support import run_python

import roundonce as ro
from roundonce._backends.cpu import kernels
from roundonce._backends.cpu.runtime import cache, digests

posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX calls")

CAST = """
    import sys, numpy as np, roundonce as ro
    print(ro.cast(np.array(2049.0), "float16").item(), "roundonce._backends.cpu.compiler" in sys.modules)
"""


def test_a_damaged_cache_is_repaired(tmp_path):
    assert run_python(CAST, ROUNDONCE_CACHE_DIR=str(tmp_path)) == "2048.0 True"
    assert run_python(CAST, ROUNDONCE_CACHE_DIR=str(tmp_path)) == "2048.0 False"
    flipped, cut, misplaced = (path for path in tmp_path.rglob("*") if path.is_file())
    code = flipped.read_bytes()
    misplaced.write_bytes(code)
    flipped.write_bytes(code[:200] + bytes([code[200] ^ 1]) + code[201:])
    cut.write_bytes(cut.read_bytes()[:100])
    assert run_python(CAST, ROUNDONCE_CACHE_DIR=str(tmp_path)) == "2048.0 True"
    assert run_python(CAST, ROUNDONCE_CACHE_DIR=str(tmp_path)) == "2048.0 False"


def test_a_cache_that_cannot_be_written(tmp_path):
    # Permissions do not bind root, but nobody can make a folder inside a file.
    (tmp_path / "file").touch()
    assert run_python(CAST, ROUNDONCE_CACHE_DIR=str(tmp_path / "file" / "cache")) == "2048.0 True"


def test_processes_that_start_together_compile_a_kernel_once(tmp_path):
    program = """
        import os, pathlib, time
        from roundonce._backends.cpu.runtime import cache
        (cache.folder() / str(os.getpid())).touch()
        while len(list(cache.folder().glob("[0-9]*"))) < 3:
            time.sleep(0.01)
        print(cache.fetch("kernels/one", lambda: time.sleep(0.5) or str(os.getpid()).encode()))
    """
    with ThreadPoolExecutor(3) as pool:
        codes = set(pool.map(lambda _: run_python(program, ROUNDONCE_CACHE_DIR=str(tmp_path)), range(3)))
    assert len(codes) == 1


def test_a_process_that_never_finishes_compiling_is_not_waited_for(tmp_path, monkeypatch):
    monkeypatch.setenv("ROUNDONCE_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(cache, "PATIENCE_SECONDS", 0.1)
    assert cache.fetch("kernels/one", lambda: cache.fetch("kernels/one", lambda: b"code")) == b"code"


def test_the_kernels_that_were_used_longest_ago_make_room(tmp_path, monkeypatch):
    monkeypatch.setenv("ROUNDONCE_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(cache, "MOST_BYTES", 2500)
    old, used, new = (f"{digit * 16}/kernel-{'0' * 16}" for digit in "abc")
    (tmp_path / "a users file").write_bytes(bytes(5000))
    for age, key in enumerate([old, used]):
        cache.fetch(key, lambda: bytes(1000))
        os.utime(tmp_path / key, (0, 10 - age))
    cache.read(used)
    cache.fetch(new, lambda: bytes(1000))
    kept = {path.relative_to(tmp_path).as_posix() for path in tmp_path.rglob("*") if path.is_file()}
    assert kept == {"a users file", used, new}


@posix_only
def test_only_a_terminal_is_told_of_compiling_and_only_once(tmp_path):
    terminal, screen = os.openpty()
    for number, (errors, expected) in enumerate([(subprocess.PIPE, b""), (screen, None)]):
        environment = os.environ | {"ROUNDONCE_CACHE_DIR": str(tmp_path / str(number))}
        command = [sys.executable, "-c", textwrap.dedent(CAST)]
        assert subprocess.run(command, env=environment, stderr=errors, check=True).stderr == expected
    assert os.read(terminal, 1000) == b"roundonce: compiling kernels, which later runs will reuse...\r\n"


@posix_only  # tools/crowded.py does this for Windows
def test_kernels_link_among_gigabytes_of_arrays():
    program = """
        import mmap, numpy as np, roundonce as ro
        x = np.ones(100, np.float32)
        ro.cast(x, "float16")
        # Above 8 GB of addresses, leave only holes that fit a kernel's constants and not its code.
        reserve = lambda size: mmap.mmap(-1, size, mmap.MAP_PRIVATE, prot=0)
        arrays = reserve(2**33)
        pages = [reserve(mmap.PAGESIZE) for _ in range(20_000)]
        for page in pages[:200:2]:
            page.close()
        print(ro.sum(x).item(), ro.mean(x).item(), ro.cast(x, "float64")[0])
    """
    run_python(program.replace("2**33", "1"))  # compiling would use up the holes
    assert run_python(program) == "100.0 1.0 1.0"


def test_a_kernels_digest_covers_all_that_compiling_it_imports():
    for file in Path(kernels.__file__).parent.rglob("[!_]*.py"):
        parts = file.relative_to(Path(ro.__file__).parents[1]).with_suffix("").parts
        module = importlib.import_module(".".join(parts))
        homes = {
            each.__name__ if inspect.ismodule(each) else getattr(each, "__module__", None) or ""
            for each in vars(module).values()
        }
        ours = {home for home in homes if home.startswith("roundonce.")}
        assert ours <= {*digests.dependencies(module.__name__)}


def test_an_edit_or_another_llvm_changes_only_the_keys_that_it_should(tmp_path):
    shutil.copytree(Path(ro.__file__).parent, tmp_path / "roundonce", copy_function=shutil.copyfile)
    program = """
        from roundonce._backends.cpu.runtime import cache, digests
        kernels = (f"roundonce._backends.cpu.kernels.{name}" for name in ("conversions.convert", "worker"))
        print(digests.of_toolchain(), *map(digests.of_sources, kernels))
    """
    before = run_python(program, PYTHONPATH=str(tmp_path)).split()
    for change in ("llvmlite.__version__ = '0'", "llvmlite.binding.llvm_version_info = 0, 0, 0"):
        changed = f"\n        import llvmlite.binding; {change}{program}"
        toolchain, *sources = run_python(changed, PYTHONPATH=str(tmp_path)).split()
        assert (toolchain != before[0], sources) == (True, before[1:])
    for file, expected in [
        ("roundonce/_backends/cpu/compiler/arithmetic.py", [False, True, True]),
        ("roundonce/_backends/cpu/kernels/conversions/formats.py", [False, True, False]),
        ("roundonce/_backends/cpu/jobs.py", [False, True, True]),
    ]:
        with (tmp_path / file).open("a") as source:
            source.write("# edited\n")
        after = run_python(program, PYTHONPATH=str(tmp_path)).split()
        assert [old != new for old, new in zip(before, after, strict=True)] == expected
        before = after
