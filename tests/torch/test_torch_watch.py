"""`roundonce.torch.watch`: what it measures, where it says that was, and that it changes nothing."""

import inspect
import math
import pickle
import threading

import pytest
import torch
from support import assert_same_bits
from torch import nn
from torch.utils.checkpoint import checkpoint

import roundonce as ro
from roundonce.torch import patch, watch

BF16 = torch.bfloat16
IDS = torch.zeros(5000, dtype=torch.int64)
ONES = torch.ones(5000, dtype=BF16)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.parts = nn.ModuleDict({"table": nn.Embedding(3, 4), "head": nn.Linear(4, 2)})
        self.offsets = nn.Parameter(torch.randn(3, 4))

    def forward(self, ids):
        hidden = self.parts.table(ids) + self.offsets[ids].mean(0).repeat(2, len(ids), 1)
        return {"scores": self.parts.head(torch.dropout(hidden, 0.1, True))}


def step(wrap=lambda model, ids: model(ids)):
    torch.manual_seed(0)
    model = Model().to(BF16)
    scores = wrap(model, torch.randint(3, (2000,)))["scores"]
    scores.backward(torch.ones_like(scores))
    return scores.detach(), *(each.grad for each in model.parameters())


def accumulate(dtype=BF16, value=1):
    return torch.zeros(1, dtype=dtype).index_put_((IDS,), value * ONES.to(dtype), accumulate=True).item()


def test_no_result_changes():
    stock = step()
    with patch():
        patched = step()
    with watch():
        assert_same_bits(step(), stock)
    for outer, inner in [(watch, patch), (patch, watch)]:
        with outer() as first, inner() as second:
            assert_same_bits(step(), patched)
        assert {row.error - row.one_rounding for row in (first or second).rows} == {0}


@pytest.mark.parametrize("checkpointed", [False, True])
def test_calls_are_traced_to_their_modules_worst_first(checkpointed):
    with watch() as report:
        step(lambda model, ids: checkpoint(model, ids, use_reentrant=False) if checkpointed else model(ids))
    assert {(row.operator, row.module, row.node) for row in report.rows} >= {
        ("embedding backward", "Model.parts.table", "EmbeddingBackward0"),
        ("index_put", "Model", "IndexBackward0"),
        ("mean", "Model", ""),
        ("sum", "Model", "RepeatBackward0"),
        ("sum", "Model.parts.head", "AddmmBackward0"),
    }
    errors = [row.error for row in report.rows]
    assert errors == sorted(errors, reverse=True)
    assert errors[0] > 0.1 > errors[-1]


def test_the_printed_report():
    table, wide = torch.ones(2, dtype=BF16, requires_grad=True), torch.tensor([2.0**40, 1, -(2.0**40)])
    with watch() as report:
        line = inspect.currentframe().f_lineno
        table[IDS].backward(ONES)
        assert (wide.sum(), (wide / 3).shape) == (0, (3,))
        torch.rand(1)
    here = "test_torch_watch.py"
    assert str(report).splitlines() == [
        "patch() takes over:",
        "Error  One rounding  Calls  Against  Operator   Type      Shapes     Where",
        f"94.9%         0.16%      1  exact    index_put  bfloat16  5000 -> 2  {here}:{line + 1}, "
        "IndexBackward0",
        "",
        "patch() does not mend:",
        "Error  One rounding  Calls  Against  Operator  Type     Shapes       Where",
        f" 100%            0%      1  float64  sum       float32  3 -> scalar  {here}:{line + 2}",
        "1 more in report.unmended; the worst is 2.98e-06% off, in div.",
        "",
        "Not checked:",
        f"uniform_ (1 call, at {here}:{line + 3}): It is random.",
    ]


@pytest.mark.parametrize(
    ("dtype", "value", "error", "one_rounding"),
    [
        (BF16, 1, 4744 / 5000, 8 / 5000),
        (BF16, 0, 0, 0),
        (BF16, math.inf, 0, 0),
        (BF16, math.nan, 0, 0),
        (torch.float16, 1, 2952 / 5000, 0),
        (torch.float16, 60000, math.inf, math.inf),
    ],
)
def test_the_errors_of_a_call_in_place(dtype, value, error, one_rounding):
    with watch() as report:
        accumulate(dtype, value)
    assert [(row.error, row.one_rounding, row.calls) for row in report.rows] == [(error, one_rounding, 1)]


def test_a_row_keeps_its_worst_call():
    with watch() as report:
        for value in (0, 1, 0):
            accumulate(value=value)
    assert [(row.error, row.calls) for row in report.rows] == [(4744 / 5000, 3)]


def test_moves_integers_and_failed_calls_are_not_listed():
    with watch() as report:
        assert (IDS + 1).sum() == len(torch.cat([ONES[IDS].float()]).to("meta").exp())
        with pytest.raises(IndexError, match="Dimension out of range"):
            ONES.sum(1)
        with pytest.raises(RuntimeError, match="must match the size"):
            ONES * ONES[:2]
    assert str(report) == "No arithmetic on floats ran."


@pytest.mark.parametrize(
    ("flags", "mended"),
    [({}, set()), ({"float32": True}, {"sum"}), ({"matmul": True}, {"mm", "attention"})],
    ids=["default", "float32", "matmul"],
)
def test_the_flags_name_the_patch_that_is_assumed(flags, mended):
    x = torch.randn(1, 1, 3, 3)
    with watch(**flags) as report, ro.use(backend="reference"):
        (
            (x[0, 0].to(BF16) @ x[0, 0].to(BF16)).exp(),
            x.sum(),
            nn.functional.scaled_dot_product_attention(x, x, x),
        )
    found = [
        {"attention" if "attention" in row.operator else row.operator for row in rows}
        for rows in (report.rows, report.unmended)
    ]
    assert found == [mended, {"sum", "mm", "attention", "exp"} - mended]
    assert {row.operator for row in report.rows + report.unmended if row.against == "exact"} <= {"sum"}


def test_layer_norms_stalled_gradient_is_the_worst():
    layer = nn.LayerNorm(2, dtype=BF16)
    with watch() as report:
        layer(torch.randn(2000, 2).to(BF16)).backward(ONES[:4000].view(-1, 2))
    (row,) = [row for row in report.rows if row.operator == "layer_norm backward (bias)"]
    assert (row.module, row.against, row.one_rounding) == ("LayerNorm", "float64", 0)
    assert round(row.error, 12) == round(1 - layer.bias.grad[0].item() / 2000, 12) > 0.4


def test_kernels_that_write_in_place_or_return_nothing():
    def run():
        x = torch.full((2,), 256, dtype=BF16)
        torch._foreach_add_([x], 1)
        return x.mul_(1 + 2**-10), torch.exp(x / 256, out=x.new_empty(2))

    with watch() as report:
        found = run()
    assert_same_bits(found, run())
    errors = {row.operator: row.error for row in report.unmended}
    assert errors.keys() == {"_foreach_add_", "mul_", "div", "exp"}
    assert (errors["_foreach_add_"], errors["mul_"]) == pytest.approx((1 / 257, 1 / 1025))


def test_the_random_stream_is_unchanged():
    def draw():
        torch.manual_seed(0)
        x = torch.randn(1, 2, 4, 4, dtype=BF16)
        return (
            nn.functional.scaled_dot_product_attention(x, x, x, dropout_p=0.5),
            torch.rrelu(x, training=True),
            torch.rand(2),
        )

    with watch() as report:
        found = draw()
    assert_same_bits(found, draw())
    assert {each.operator for each in report.unchecked} == {
        "normal_",
        "bernoulli_",
        "rrelu_with_noise",
        "uniform_",
    }


def test_what_cannot_be_measured_is_listed():
    compiled, calls = torch.compile(lambda x: x.neg(), backend="eager"), []
    compiled(ONES)
    with watch() as report:

        @torch.library.custom_op("watched::noted", mutates_args=())
        def noted(x: torch.Tensor) -> torch.Tensor:
            calls.append(x)
            return x.clone()

        ONES.double().exp(), noted(ONES), compiled(ONES), torch.linalg.eigh(torch.eye(2))
    assert len(calls) == 1
    assert {each.operator for each in report.unchecked} >= {
        "exp",
        "watched::noted",
        "compiled code",
        "_linalg_eigh",
    }
    assert all(each.line.startswith("test_torch_watch.py") for each in report.unchecked)


@pytest.mark.parametrize("wide", [False, True])
def test_gradients_added_over_micro_batches(wide):
    layer = nn.Linear(1, 1, bias=False, dtype=BF16)
    layer.weight.grad_dtype = torch.float32 if wide else BF16
    with watch() as report:
        for keep in (False, True):  # each total starts afresh
            for value in (256, *[1] * 10):
                layer(value * ONES[:1]).backward()
            total = layer.weight.grad.item()
            layer.zero_grad(set_to_none=not keep)
        layer(ONES[:1]).backward()
    rows = [(row.module, row.error, row.calls) for row in report.unmended if row.operator == ".grad +="]
    assert (total, rows) == ((266, []) if wide else (256, [("Linear", 10 / 266, 20), ("Linear", 0, 1)]))
    assert ("grad_dtype = torch.float32" in str(report)) != wide


def test_gradients_added_over_a_parameters_uses():
    bias = torch.zeros(1, dtype=BF16, requires_grad=True)
    with watch() as report:
        torch.cat([bias.neg() for _ in range(300)]).backward(ONES[:300])
    worst = report.unmended[0]
    assert (bias.grad.item(), worst.operator, worst.error) == (-256, "sum over uses", 44 / 300)
    assert "grad_dtype" in str(report)


def test_a_sum_that_overflows_either_way_is_not_mended():
    with watch() as report:
        torch.full((2,), 60000, dtype=torch.float16).sum()
    assert report.rows == report.unmended != []


def test_a_kernels_own_threads_are_part_of_it():
    table, threads = nn.Embedding(4000, 2, dtype=BF16), torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        with watch() as report:
            table(torch.arange(4000)).backward(ONES[:2].expand(4000, 2))
    finally:
        torch.set_num_threads(threads)
    assert ([row.operator for row in report.rows], report.unmended) == (["embedding backward"], [])


def test_each_report_sees_every_thread_while_its_block_lasts():
    with watch() as outer:
        with watch() as inner:
            thread = threading.Thread(target=accumulate)
            thread.start()
            thread.join()
        accumulate()
    accumulate()
    assert [[row.calls for row in report.rows] for report in (outer, inner)] == [[2], [1]]


def test_an_error_in_a_module_leaves_nothing_behind():
    table = nn.Embedding(1, 1, dtype=BF16)
    with watch() as report:
        with pytest.raises(IndexError):
            table(IDS + 1)
        accumulate()
    assert report.rows[0].module == ""
    assert not torch.is_anomaly_enabled()
    assert not nn.modules.module._has_any_global_hook()


@pytest.mark.parametrize("name", ["Row", "Float64Row", "Unchecked"])
def test_a_pickle_finds_a_rows_class_where_it_was_first_released(name):
    kind = pickle.loads(f"croundonce.torch.report\n{name}\n.".encode())
    row = kind(*range(len(kind._fields)))
    assert (type(copy := pickle.loads(pickle.dumps(row))).__name__, copy) == (name, row)
