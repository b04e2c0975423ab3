"""The measurements that a recorded run adds to those of `roundonce bench`."""

import costs
import pytest
import record
from costs import HardData
from support import counting_tiers

from roundonce._backends.cpu import jobs
from roundonce._cli import timing
from roundonce._cli.bench import compare, rows
from roundonce._cli.bench.sizes import SHAPES, Size

SMALL = SHAPES[Size.SMALL]


@pytest.mark.slow
def test_every_cost_is_measured_and_has_a_table(monkeypatch):
    for module, name, value in [
        (compare, "ROUNDS", 1),
        (timing, "_PAUSE", 0),
        (timing, "_SHORTEST_SAMPLE", 0),
    ]:
        monkeypatch.setattr(module, name, value)
    monkeypatch.setattr(record, "DTYPES", ["bfloat16"])
    monkeypatch.setattr(costs, "_START", "print(1, 2)")  # the real one compiles into an empty cache
    figures = record.further_figures(SMALL)
    assert figures.pop("start_up") == {"importing": 1, "cold_call": 2, "warm_call": 2}
    assert record.further_sheets(figures).keys() == figures.keys()


def test_working_memory_counts_what_is_kept_between_calls():
    strain = costs.strain("sum axis 0", SMALL)
    assert strain.extra_bytes >= jobs.SCRATCH_BYTES


@pytest.mark.parametrize(
    "name", [name for name in rows.MAIN_ROWS if name.startswith(("sum", "mean", "seg", "tile_"))]
)
def test_the_benchmarks_hard_data_reaches_the_last_tier(name):
    row = rows.MAIN_ROWS[name](HardData(SHAPES[Size.MEDIUM], "bfloat16"))
    with counting_tiers() as counts:
        assert not row.ours(*row.inputs).any()
    assert sum(counts[2:]) > 0.9 * sum(counts)
