"""A plug-in as a whole back end, for one call. The CPU does the index bookkeeping, and what it declines."""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from roundonce._backends import cpu
from roundonce._core.plans import (
    Bags,
    Convert,
    Evaluate,
    Expand,
    Gather,
    Keys,
    Locate,
    Matmul,
    Reduce,
    Scatter,
)
from roundonce._core.views import View
from roundonce._dispatch.plugins import Plugin, protocol, staging

Plan: TypeAlias = Convert | Gather | Reduce | Scatter | Matmul


def _views(plan: Plan) -> dict[str, View]:
    return {name: each for name, each in plan._asdict().items() if isinstance(each, View)}


def _run_on_host(primitive: str, plan: Plan) -> None:
    views: dict[str, Any] = {name: staging.on_host(each) for name, each in _views(plan).items()}
    getattr(cpu, primitive)(plan._replace(**views))
    staging.write_back(plan.out, views["out"])


class Adapter:
    def __init__(self, plugin: Plugin, device: str, fall_back: Callable[[], None]) -> None:
        self.types, self.runs_on = plugin.types, plugin.runs_on
        self._plugin, self._device, self._fall_back = plugin, device, fall_back

    def _rows(self, plan: Gather | Scatter) -> View:
        return staging.beside(staging.as_numpy(plan.keys.rows).astype(np.int64), plan.out)

    def _offer(self, public: type, plan: Plan, *fields: object, is_expressible: bool = True) -> None:
        """Hand over a plan's `fields`, unless they would mean something else, or hold a type that is news."""
        if plan.out.size == 0:
            return
        primitive = public.__name__.lower()
        if is_expressible and all(view.dtype in self._plugin.known_types for view in _views(plan).values()):
            buffers = [
                staging.as_buffer(each, self._device) if isinstance(each, View) else each for each in fields
            ]
            if self._plugin.run(primitive, public(*buffers)):
                return
        self._fall_back()
        _run_on_host(primitive, plan)

    def convert(self, plan: Convert) -> None:
        is_upload = staging.frontend_on_device(plan.source) is not staging.frontend_on_device(plan.out)
        if plan.source.dtype in self.types("convert") and not is_upload:
            self._offer(protocol.Convert, plan, plan.out, plan.source, is_expressible=not plan.saturate)
        else:  # a plain copy on the side: of row numbers, say, or of an input that overlaps `out`
            _run_on_host("convert", plan)

    def gather(self, plan: Gather) -> None:
        self._offer(protocol.Gather, plan, plan.out, plan.table, self._rows(plan))

    def reduce(self, plan: Reduce) -> None:
        fields = plan.out, plan.source, plan.divisor
        self._offer(protocol.Reduce, plan, *fields, is_expressible=plan.factor is plan.divisors is None)

    def scatter(self, plan: Scatter) -> None:
        fields = plan.out, plan.base, plan.source, self._rows(plan), plan.combine, plan.weights
        self._offer(protocol.Scatter, plan, *fields, is_expressible=plan.source_rows is None)

    def matmul(self, plan: Matmul) -> None:
        self._offer(protocol.Matmul, plan, plan.out, plan.a, plan.b, plan.add)

    def locate(self, plan: Locate) -> Keys:
        indices = tuple([index._replace(values=staging.on_host(index.values)) for index in plan.indices])
        return cpu.locate(plan._replace(indices=indices, device=staging.HOST))

    def bags(self, plan: Bags) -> Keys:
        return cpu.bags(plan._replace(offsets=plan.offsets and staging.on_host(plan.offsets)))

    def evaluate(self, plan: Evaluate) -> None:
        """No plug-in has this. It comes only beside a primitive that one claims, to apply a mask."""
        self._fall_back()
        outs, inputs = (tuple(map(staging.on_host, views)) for views in (plan.outs, plan.inputs))
        cpu.evaluate(plan._replace(outs=outs, inputs=inputs))
        for out, copy in zip(plan.outs, outs, strict=True):
            staging.write_back(out, copy)

    def expand(self, plan: Expand) -> View:
        """No plug-in could claim this, so it is no fallback. Its own `reduce` rounds the parts."""
        source, factor = staging.on_host(plan.source), plan.factor and staging.on_host(plan.factor)
        return cpu.expand(Expand(source, plan.rank, factor))

    def nonzero(self, mask: View) -> View:
        return cpu.nonzero(staging.on_host(mask))

    def unique(self, keys: Keys) -> tuple[View, Keys]:
        return cpu.unique(keys)
