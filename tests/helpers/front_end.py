"""Puts the launches of the harness's cases through Triton's front end, for a GPU that need not be there.

The interpreter skips all of this. Triton specialises every launch, and each specialisation is held to the
rules in `jobs.py`. They are thousands, so by default only some are lowered to IR, which together have every
trait that any has: each type of each field, each field as a constant and as a variable, each mode and so on.

    python tests/helpers/front_end.py [--depth 2] [OPERATOR ...]
"""

import argparse
import heapq
import itertools
import math
import sys
from unittest import mock

import stub_driver
import torch
import triton
from triton._C.libtriton import ir
from triton.compiler.compiler import make_backend

from roundonce._backends import reference
from roundonce._backends import triton as backend
from roundonce._backends.triton import indices, launch
from roundonce._dispatch import plan_cache
from roundonce.testing import backend_suite
from roundonce.testing._trial import Trial, takes_out


def compute_indices_on_the_host():
    """Later launches depend on a mask's and the keys' values, which idle kernels would leave unwritten."""
    locate, convert, evaluate = backend.locate, indices.convert, backend.evaluate

    def locate_twice(plan):
        keys = locate(plan)
        # Pivots follow from floats, which stay unwritten, and so may be out of range.
        keys.rows.owner[:] = torch.from_numpy(reference.locate(plan._replace(check=False)).rows.owner)
        return keys

    def convert_twice(plan):
        convert(plan)
        reference.convert(plan)

    def evaluate_twice(plan):
        evaluate(plan)
        if not plan.outs[0].dtype.is_float:  # labels
            reference.evaluate(plan)

    backend.locate, indices.convert, backend.evaluate = locate_twice, convert_twice, evaluate_twice


def only_launch(trial, case, about, check_indices=True):
    plan_cache.clear()  # a replay would leave out what the host computes
    loaded = trial._loaded(case)
    with trial._running(case, about, check_indices):
        result = loaded.run()
        if takes_out(case) and trial.computed % 2:
            loaded.run(out=result.new_empty((*result.shape, 2))[..., 0])
    trial.computed += 1


def run_harness(operators, **options):
    suite = backend_suite("triton", framework="torch", **options)
    with mock.patch.multiple(Trial, check=only_launch, check_error=mock.DEFAULT):
        for test in vars(suite).values():
            for mark in getattr(test, "pytestmark", ()):
                for operator, dtype in mark.args[1]:
                    if operator in operators or not operators:
                        test(suite(), operator, dtype)


def traits(source):
    """Describe a specialisation by all that the front end can tell apart."""

    def of(name, path, kind):
        if isinstance(kind, tuple):
            yield f"{name}: {len(kind)} fields"
            for i, field in enumerate(getattr(kind, "_fields", range(len(kind)))):
                yield from of(f"{name}.{field}", (*path, i), kind[i])
        elif kind != "constexpr":
            yield f"{name}: {kind}"
        else:
            value = getattr(source.constants[path], "value", source.constants[path])
            is_tile_size = name.isupper() and type(value) is int and value > 4
            yield f"{name} = {'large' if is_tile_size else value}"

    fields = enumerate(source.signature.items())
    return frozenset(each for i, (name, kind) in fields for each in of(f"{source.name}.{name}", (i,), kind))


def unsafe_structs(kinds):
    """Find the tuples whose inner constants Triton 3.6 may lose, on any version and for any values."""
    for kind in kinds:
        if isinstance(kind, tuple):
            if len({isinstance(each, tuple) for each in kind}) == 2 and kind[-1] != "constexpr":
                yield type(kind).__name__
            yield from unsafe_structs(kind)


def covering_set(descriptions, depth):
    """Choose few of some sets of traits, so that every `depth` traits that occur together still do."""
    covered = set()

    # Greedily, by what each adds. That only shrinks, so most of the scores can stay stale.
    queue = [(-math.comb(len(each), depth), i, each) for i, each in enumerate(descriptions)]
    heapq.heapify(queue)
    while queue:
        _, i, each = heapq.heappop(queue)
        added = set(itertools.combinations(sorted(each), depth)) - covered
        if added and queue and len(added) < -queue[0][0] / 2:
            heapq.heappush(queue, (-len(added), i, each))
        elif added:
            covered |= added
            yield each


def lower(source, target, options):
    """Take the first step of `triton.compile`: from the kernel's syntax tree to verified IR."""
    compiler, context = make_backend(target), ir.context()
    options = compiler.parse_options(options)
    ir.load_dialects(context)
    compiler.load_dialects(context)
    functions = compiler.get_codegen_implementation(options)
    source.make_ir(target, options, functions, compiler.get_module_map(), context)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("operators", nargs="*")
    parser.add_argument("--depth", type=int, default=1, help="1 covers traits, 2 their pairs; 0 lowers all")
    arguments = parser.parse_args()

    found = {}
    stub_driver.install("sm_80", lambda *kernel: found.setdefault(traits(kernel[0]), kernel))
    compute_indices_on_the_host()
    with mock.patch.object(launch, "SMALL_CALL", 0):  # small cases stand for large ones, of every tile
        run_harness(arguments.operators, examples=18)
    with mock.patch.object(launch, "NARROW_LIMIT", 0):
        run_harness(arguments.operators, examples=1)

    signatures = [source.signature.values() for source, *_ in found.values()]
    faults = [f"{name} must end with a constant" for name in set().union(*map(unsafe_structs, signatures))]
    chosen = list(covering_set(found, arguments.depth) if arguments.depth else found)
    for each in chosen:
        try:
            lower(*found[each])
        except triton.CompilationError as error:
            while error.__cause__:
                error = error.__cause__
            faults.append(f"{error}\n  with {sorted(each)}")
            break
    kernels = ", ".join(sorted({found[each][0].name for each in chosen}))
    print(f"Triton {triton.__version__}: lowered {len(chosen)} of {len(found)} specialisations of {kernels}")
    sys.exit("\n\n".join(faults) or None)


if __name__ == "__main__":
    main()
