"""Measuring one call of a kernel, beside which it runs unchanged."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from roundonce._arrays.torch_private import current_node, tree_leaves
from roundonce._modes.lowering import DECLINED
from roundonce._modes.watch import Pieces, add, row, skip
from roundonce.errors import UnsupportedError
from roundonce.torch import _operators, _origins
from roundonce.torch._patch.answering import takes
from roundonce.torch._table import summing_of
from roundonce.torch._table.entries import Summing
from roundonce.torch._table.operands import NARROW
from roundonce.torch._watch import accumulation, float64
from roundonce.torch.report import ACCUMULATION, USES, Float64Row, Report, Row

Args: TypeAlias = tuple[Any, ...]
Keywords: TypeAlias = dict[str, Any]

# `patch(matmul=True)` takes the composite operators that lead to these.
_ATTENTION = (
    "aten::_scaled_dot_product",
    "aten::_native_multi_head_attention",
    "aten::_transformer_encoder_layer",
)
_CHUNK = 2**20  # elements compared at a time, which bounds the float64 temporaries


def _beside(exact: Tensor, result: Tensor) -> Pieces:
    """A sparse result's duplicates are added as PyTorch will add them."""
    if result.is_sparse and exact.is_sparse:
        result, exact = result.coalesce(), exact.coalesce()
        if torch.equal(result.indices(), exact.indices()):
            result, exact = result.values(), exact.values()
    dense = result.to_dense(), exact.to_dense()
    pair = [torch.view_as_real(each.resolve_conj()) if each.is_complex() else each for each in dense]
    for found, wanted in zip(*(torch.split(each.reshape(-1), _CHUNK) for each in pair), strict=True):
        yield found.double(), wanted.double()


def _is_narrow(value: object) -> bool:
    return isinstance(value, Tensor) and float64.is_narrow(value.dtype)


def _rows(
    kind: type[Row], operators: Sequence[str], terms: Tensor, found: Any, exact: Any, rounded: Any = None
) -> Iterator[Row]:
    """Give a row for each result. Without `rounded`, the best that a kernel could do is to round `exact`."""
    origin = _origins.current()
    for place, (operator, result, wanted) in enumerate(zip(operators, found, exact, strict=True)):
        if isinstance(result, Tensor) and float64.is_inexact(result.dtype) and result.numel():
            if wanted is None or wanted.shape != result.shape:  # a kernel's working memory
                continue
            best = (
                rounded[place]
                if rounded
                else (wanted.coalesce() if wanted.is_sparse else wanted).to(result.dtype)
            )
            yield row(kind, operator, origin, terms, result, best, functools.partial(_beside, wanted))


def _named(operator: str, results: list[Any], parts: Sequence[str] = (), is_list: bool = False) -> list[str]:
    if not parts and not is_list and sum(map(_is_narrow, results)) > 1:
        parts = ["", *[f"result {place + 1}" for place in range(1, len(results))]]
    return [f"{operator} ({part})" if part else operator for part in parts] or [operator] * len(results)


def _against_ours(
    summing: Summing, run: Callable[[], Any], args: Args, keywords: Keywords
) -> tuple[Any, list[Row]] | None:
    try:  # before an input is overwritten
        if (rounded := summing.results(args, keywords)) is None:
            return None
        exact = summing.results(args, keywords, to=torch.float64)
    except UnsupportedError:
        raise
    except (*DECLINED, RuntimeError):
        return None
    results, terms = tree_leaves(returned := run()), summing.terms_in(args)
    kind, names = (
        Row if summing.against == "exact" else Float64Row,
        _named(summing.operator, results, summing.parts),
    )
    return returned, [*_rows(kind, names, terms, results, tree_leaves(exact), tree_leaves(rounded))]


def _against_float64(
    reports: Sequence[Report],
    name: str,
    summing: Summing | None,
    run: Callable[[], Any],
    args: Args,
    keywords: Keywords,
) -> tuple[Any, list[Row]]:
    operator, reference = summing.operator if summing else _operators.label(name), None
    if not (reason := float64.obstacle(name, args, keywords)):
        reason = "It has no float64 form"
        with contextlib.suppress(RuntimeError):
            reference = float64.prepared(name, args, keywords)
    returned = run()
    results = float64.outputs(name, returned, args, keywords)
    inputs = [each for each in tree_leaves((args, keywords)) if isinstance(each, Tensor)]
    floats = [
        each for each in [*inputs, *results] if isinstance(each, Tensor) and float64.is_inexact(each.dtype)
    ]
    if not floats:
        return returned, []
    if not any(map(_is_narrow, floats)):
        reason = "It is in float64, and we have nothing wider"
    elif reference:
        # A kernel may refuse float64 with any error, and a nested tensor has no shape.
        with contextlib.suppress(Exception):
            names = _named(operator, results, summing.parts if summing else (), isinstance(args[0], list))
            return returned, [
                *_rows(
                    Float64Row, names, summing.terms_in(args) if summing else floats[0], results, reference()
                )
            ]
    skip(reports, operator, reason, _origins.current())
    return returned, []


def _accumulated(name: str, run: Callable[[], Any], *terms: Tensor) -> tuple[Any, list[Row]]:
    continues = any(accumulation.total_of(each) is not None for each in terms)
    is_kept = hasattr(current_node(), "variable")
    operator = ACCUMULATION if is_kept else USES if continues else _operators.label(name)
    total = accumulation.exact_sum(*terms)
    accumulation.note(name, gradient := run(), total)
    return gradient, [*_rows(Float64Row, [operator], terms[1], [gradient], [total])]


def measured(
    reports: Sequence[Report], name: str, run: Callable[[], Any], args: Args, keywords: Keywords
) -> Any:
    summing = summing_of(name, args)
    is_attention = name.startswith(_ATTENTION) and args[0].dtype in NARROW
    mending = [
        report
        for report in reports
        if (
            takes(report._coverage, summing, args, keywords)
            if summing
            else is_attention and report._coverage.matmul
        )
    ]
    outcome = _against_ours(summing, run, args, keywords) if summing and mending else None
    if outcome is None:
        mending = mending if is_attention else []
        if accumulation.is_addition(name, args, keywords):
            outcome = _accumulated(name, run, *args)
        elif _operators.is_composite(name):  # its parts are measured
            outcome = run(), []
        else:
            outcome = _against_float64(reports, name, summing, run, args, keywords)
    returned, rows = outcome
    add(reports, rows, mending)
    return returned
