"""What `watch` has found in a PyTorch program."""

from typing import Any

from roundonce._core.report import Float64Row, Row, Unchecked
from roundonce._modes import report

__all__ = ["ACCUMULATION", "USES", "Float64Row", "Report", "Row", "Unchecked"]  # pickles name the rows here

ACCUMULATION, USES = ".grad +=", "sum over uses"
_ADVICE = "Gradients are added up in 16 bits. To do that in float32: parameter.grad_dtype = torch.float32"


class Report(report.Report):
    """The calls that a `watch` block has seen. Print it, or read its three lists."""

    def _worth_showing(self, unmended: list[Row]) -> list[Row]:
        shown = super()._worth_showing(unmended)
        accumulation = next((row for row in unmended if row.operator == ACCUMULATION), None)
        return [*shown, accumulation] if accumulation and accumulation not in shown else shown

    def _advice(self, shown: list[Row]) -> list[str]:
        return [_ADVICE] * any(row.operator in (ACCUMULATION, USES) for row in shown)

    def _as_json(self) -> dict[str, Any]:
        return {"patch": self._coverage._asdict(), **super()._as_json()}
