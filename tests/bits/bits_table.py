"""Compare the operators' bits with `recorded.txt`, or rewrite it."""

import argparse
import contextlib
import fnmatch
import hashlib
import sys
import warnings
from pathlib import Path

import numpy as np
import torch
from bits_cases import CASES
from bits_inputs import KINDS, Inputs, numpy_type
from torch.utils._pytree import tree_leaves

import roundonce as ro
from roundonce.torch import reproducible

TABLE = Path(__file__).with_name("recorded.txt")
HEADER = "# Written by bits_table.py. A case, a type, and for each kind of input: forward/backward.\n"
TYPES = ("bfloat16", "float16", "float32", "float64")
BYTE_TYPES = ("float8_e4m3fn", "float8_e5m2")
REFUSED, NO_GRADIENT = "refused", "-"


def needs_block(name):
    return name.startswith("torch.")


def digest(tensors):
    """It sees types, shapes and every bit, but for a NaN's."""
    total = hashlib.sha256()
    for tensor in tensors:
        tensor = tensor.detach().to_dense().clone(memory_format=torch.contiguous_format)
        name = str(tensor.dtype).removeprefix("torch.")
        data = np.frombuffer(tensor.flatten().view(torch.uint8).numpy().tobytes(), numpy_type(name))
        patterns = data.view(f"u{data.itemsize}").copy()
        patterns[data != data] = np.iinfo(patterns.dtype).max
        total.update(f"{name}{list(tensor.shape)}".encode() + patterns.tobytes())
    return total.hexdigest()[:8]


def _unless_refused(compute):
    try:
        return compute()
    except (ro.UnsupportedError, TypeError, NotImplementedError):
        return None


def outcome(name, type_name, kind):
    """Return the digests of a case's results and of its gradients."""
    inputs = Inputs(type_name, kind)
    torch.default_generator.manual_seed(0)
    with warnings.catch_warnings(action="ignore"):
        if (results := _unless_refused(lambda: tree_leaves(CASES[name](inputs)))) is None:
            return REFUSED, NO_GRADIENT
        if not (outputs := [each for each in results if each.requires_grad]):
            return digest(results), NO_GRADIENT
        seeds = [inputs.gradient_for(each) for each in outputs]
        gradients = _unless_refused(
            lambda: torch.autograd.grad(outputs, inputs.tracked, seeds, materialize_grads=True)
        )
        return digest(results), REFUSED if gradients is None else digest(gradients)


def measure(name):
    """Return a case's digests by type and kind of input. A type that it refuses has none."""
    types = TYPES if needs_block(name) else TYPES + BYTE_TYPES
    rows = {each: {kind: outcome(name, each, kind) for kind in KINDS} for each in types}
    return {each: row for each, row in rows.items() if any(pair[0] != REFUSED for pair in row.values())}


def read():
    table = {}
    for line in TABLE.read_text().splitlines():
        if line and not line.startswith("#"):
            name, type_name, *cells = line.split()
            row = {kind: tuple(pair.split("/")) for kind, pair in (cell.split("=") for cell in cells)}
            table.setdefault(name, {})[type_name] = row
    return table


def write(table):
    """A blank line between cases lets Git merge changes to neighbours."""

    def line(name, type_name, row):
        return " ".join([name, type_name, *(f"{kind}={'/'.join(pair)}" for kind, pair in row.items())]) + "\n"

    cases = ["".join(line(name, *each) for each in table[name].items()) for name in sorted(table)]
    TABLE.write_text("\n".join([HEADER, *cases]), newline="\n")


def differences(name, recorded, found):
    lines = []
    for type_name in recorded | found:
        old, new = (
            each.get(type_name, dict.fromkeys(KINDS, (REFUSED, NO_GRADIENT))) for each in (recorded, found)
        )
        places = [
            f"{kind} {direction}"
            for side, direction in enumerate(["forward", "backward"])
            for kind in KINDS
            if old[kind][side] != new[kind][side]
        ]
        if places:
            change = "new" if type_name not in recorded else ", ".join(places)
            lines.append(f"{name} {type_name}: {change if type_name in found else REFUSED}")
    return lines


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", default=["*"], help="such as torch.cosh or 'torch.conv*'")
    parser.add_argument("--update", action="store_true", help="rewrite those cases' lines")
    arguments = parser.parse_args()
    names = set()
    for pattern in arguments.patterns:
        if not (matches := fnmatch.filter(CASES, pattern) + fnmatch.filter(CASES, f"{pattern}:*")):
            parser.error(f"no case is named {pattern}")
        names.update(matches)
    table, differs = read(), False
    for in_block in sorted({needs_block(name) for name in names}):
        with reproducible() if in_block else contextlib.nullcontext():
            for name in sorted(name for name in names if needs_block(name) == in_block):
                recorded, table[name] = table.get(name, {}), measure(name)
                for line in differences(name, recorded, table[name]):
                    differs = True
                    print(line, flush=True)
    if arguments.update:
        write({name: rows for name, rows in table.items() if name in CASES})
    return int(differs and not arguments.update)


if __name__ == "__main__":
    sys.exit(main())
