"""The cases of an internal gradient, derived from those of its operator."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from roundonce._autograd import DEFINITIONS
from roundonce._core.arguments import Shape
from roundonce._core.shape_dtype import ShapeDtype, is_float, type_name
from roundonce._dispatch.settings import Settings, applying
from roundonce._ops.base.operands import resolve
from roundonce._ops.base.operation import Operation
from roundonce._ops.base.running import plan_and_run
from roundonce.testing._cases.record import Form, Record, internal
from roundonce.testing._data import FLOATS, Array
from roundonce.testing._generator import Case, CaseGenerator


class _Interceptor:
    """Stands in for a framework. It runs the operations that come before the one that is sought."""

    def __init__(self, sought: type[Operation]) -> None:
        self._sought = sought
        self.fields: tuple[Any, ...] = ()

    def apply(self, operation: Operation) -> Any:
        if type(operation) is not self._sought:
            with applying(Settings("reference", "silent", check_indices=False)):
                return plan_and_run(operation)
        self.fields = tuple(vars(operation).values())
        return [None] * operation.result_count

    def zeros(self, like: ShapeDtype) -> Array:
        return np.zeros(like.shape, like.dtype)


def gradient_record(
    rules: type[Operation],
    draw: Callable[[CaseGenerator], Case],
    forms: Sequence[Form],
    changes: dict[str, Any] | None = None,
) -> Record:
    """`changes` are made to the operator's fields."""
    function = internal(rules)

    def fields(
        case: Case, make_grad: Callable[[Shape, str], Array], skips: Callable[[], bool]
    ) -> tuple[Any, ...]:
        forward = resolve(DEFINITIONS[case.function.__name__](*case.args, **case.keywords), None)
        forward, on = forward.replace(**changes or {}), _Interceptor(rules)
        floats = [name for name, array in forward.named_arrays() if is_float(type_name(array))]
        like = forward.results()[0]
        assert like is not None
        grad = make_grad(like.shape, like.dtype)
        forward.vjp(on, [name for name in floats if not skips()] or floats, grad)
        return on.fields

    def draw_gradient(make: CaseGenerator) -> Case:
        while not (found := fields(draw(make), make.data, lambda: make.pick([False, False, True]))):
            pass
        return Case(function, found, {})

    def derived(form: Form) -> Form:
        return Form(
            function, lambda x, ids: fields(form.case(x, ids), np.ones, bool), ids=form.ids, data=form.columns
        )

    return Record(rules.name, draw_gradient, list(map(derived, forms)), only=FLOATS, has_meaning=False)
