"""Kernels by name: from memory, from disk, or newly compiled. Only the last imports the compiler."""

import contextlib
import functools
import itertools
import sys
import threading
from typing import Any

import llvmlite.binding as llvm

from roundonce._backends.cpu import target
from roundonce._backends.cpu.runtime import cache, digests
from roundonce._core import lazy

ENTRY = "roundonce_kernel"

_libraries: dict[str, Any] = {}  # holding one keeps its code mapped
_library_numbers = itertools.count()  # the linker takes no name twice, even after a failure
_lock = threading.RLock()


@functools.cache
def _linker() -> Any:
    return llvm.create_lljit_compiler(use_jit_link=target.HAS_JITLINK, suppress_errors=True)


@functools.cache
def _explain_the_wait() -> None:
    with contextlib.suppress(AttributeError, OSError, ValueError):  # a program may have no standard error
        if sys.stderr.isatty():
            print("roundonce: compiling kernels, which later runs will reuse...", file=sys.stderr, flush=True)


def _compile(name: str, variant: tuple[object, ...]) -> Any:
    _explain_the_wait()
    lowering = lazy.module("roundonce._backends.cpu.compiler.lowering")
    return lowering.compile_kernel(name, variant, ENTRY, target.machine())


def _link(key: str, name: str, variant: tuple[object, ...]) -> Any:
    code = cache.fetch(key, functools.partial(_compile, name, variant))
    builder = llvm.JITLibraryBuilder().add_object_img(code).add_current_process().export_symbol(ENTRY)
    return builder.link(_linker(), f"{name}-{next(_library_numbers)}")


@lazy.once
def kernel(name: str, *variant: object) -> int:
    """Return the address of `kernels.<module>.<function>`, or of what that function builds for `variant`."""
    with _lock:
        sources = digests.of_sources(f"roundonce._backends.cpu.kernels.{name.rpartition('.')[0]}")
        key = f"{digests.of_toolchain()}/{'-'.join(map(str, (name, *variant, sources)))}"
        if key not in _libraries:
            _libraries[key] = _link(key, name, variant)
        return int(_libraries[key][ENTRY])
