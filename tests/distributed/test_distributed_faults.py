"""An error on one rank is raised on all, and a rank that is lost leaves nobody waiting."""

import os
import re
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from on_ranks import on_ranks, place, small_pieces

import roundonce as ro
import roundonce.distributed as rod
from roundonce._cli.bench import ranks


def ones(*shape, dtype=torch.bfloat16, **keywords):
    return torch.ones(shape, dtype=dtype, **keywords)


def good_arguments(function, size):
    return {
        rod.all_reduce: {"tensor": ones(2, 3)},
        rod.reduce_scatter: {"output": ones(2), "input": ones(2 * size)},
        rod.sum: {"shard": ones(20, 3), "axis": 0},
        rod.mean: {"shard": ones(20, 3), "axis": 0},
        rod.embedding_grad: {"grad": ones(2, 3), "ids": [0, 4], "num_embeddings": 5},
    }[function]


def mistakes():
    """Give a function, what the last of three ranks passes instead, and the error that all must raise."""
    for tensor, error, message in [
        (ones(3, 2), ValueError, "tensor's shape is (3, 2) on rank 2, but (2, 3) on rank 0"),
        (ones(2, 3).half(), TypeError, "tensor's type is float16 on rank 2, but bfloat16 on rank 0"),
        ([1.0], TypeError, "on rank 2: tensor must be a PyTorch tensor, not list"),
        (ones(2, 3, requires_grad=True), TypeError, "on rank 2: tensor tracks gradients"),
        (ones(3).expand(2, 3), ValueError, "on rank 2: tensor overlaps itself"),
        (ones(2, 3, device="meta"), TypeError, "on rank 2: tensor has no memory"),
        (ones(2, 3).to_sparse(), TypeError, "on rank 2: tensor must be a dense tensor"),
        (ones(2, 3, dtype=torch.complex64), TypeError, "on rank 2: tensor: type torch.complex64 is not"),
    ]:
        yield rod.all_reduce, {"tensor": tensor}, error, message
    yield rod.all_reduce, {"op": "mean"}, ValueError, "op is mean on rank 2, but sum on rank 0"
    yield rod.all_reduce, {"op": dist.ReduceOp.SUM}, ValueError, 'on rank 2: op must be "sum" or "mean"'
    yield rod.all_reduce, {"tensor": ones(2, 3).int(), "op": "mean"}, TypeError, "needs a float result"
    yield rod.reduce_scatter, {"input": ones(7)}, ValueError, "input has shape (7,), but an output of"
    yield rod.reduce_scatter, {"input": [ones(2)]}, ValueError, "input has 1 tensors, but the group has 3"
    yield rod.reduce_scatter, {"input": [ones(2), ones(2), ones(3)]}, ValueError, "input[2] has shape (3,)"
    yield rod.reduce_scatter, {"input": [ones(2), ones(2).half(), 0]}, TypeError, "input[1] has type"
    yield rod.reduce_scatter, {"output": ones(2).float()}, TypeError, "output's type is float32 on rank 2"
    yield rod.reduce_scatter, {"output": ones(2).int()}, TypeError, "needs a float result"
    yield rod.sum, {"shard": ones(0, 4)}, ValueError, "after its first axis is (4,) on rank 2, but (3,)"
    yield rod.sum, {"shard": ones()}, ValueError, "on rank 2: shard has no first axis"
    yield rod.sum, {"axis": 2}, ValueError, "on rank 2: axis 2 is out of range"
    yield rod.mean, {"axis": None}, ValueError, "axis is (0, 1) on rank 2, but (0,) on rank 0"
    yield rod.mean, {"dtype": "float32"}, TypeError, "the result's type is float32 on rank 2"
    for change, error, message in [
        ({"ids": [0, 5]}, IndexError, "on rank 2: ids: index 5 is outside the valid range [0, 5)"),
        ({"ids": [0]}, ValueError, "on rank 2: grad has shape (2, 3), but needs that of ids"),
        ({"ids": ones(2)}, TypeError, "on rank 2: ids must hold integers"),
        ({"grad": ones(2, 4)}, ValueError, "grad's width is 4 on rank 2, but 3 on rank 0"),
        ({"num_embeddings": 6}, ValueError, "num_embeddings is 6 on rank 2, but 5 on rank 0"),
        ({"padding_idx": -1}, ValueError, "padding_idx is 4 on rank 2, but None on rank 0"),
    ]:
        yield rod.embedding_grad, change, error, message


def assert_still_works(group):
    assert rod.all_reduce(ones(1), group=group).item() == place(group)[1]


@on_ranks(3)
def test_one_ranks_mistake_is_raised_on_all_before_anything_is_written(group):
    rank, size = place(group)
    for function, change, error, message in mistakes():
        good = good_arguments(function, size)
        with pytest.raises(error, match=re.escape(message)):
            function(**good | (change if rank == 2 else {}), group=group)
        assert all((each == 1).all() for each in good.values() if isinstance(each, torch.Tensor))
    assert_still_works(group)


@on_ranks(2)
def test_ranks_in_different_functions(group):
    function = [rod.all_reduce, rod.sum][place(group)[0]]
    with pytest.raises(ValueError, match="the function is sum on rank 1, but all_reduce on rank 0"):
        function(ones(3), group=group)


@on_ranks(2)
def test_a_result_that_cannot_be_allocated(group):
    for rows in (2**45, 2**60):
        with pytest.raises(MemoryError, match="on rank 0"):
            rod.embedding_grad(ones(1, 2), [0], rows, group=group)
    assert_still_works(group)


@on_ranks(3)
@pytest.mark.parametrize("name", ["all_reduce", "reduce_scatter", "sum", "mean", "embedding_grad"])
def test_a_failure_at_any_step_is_raised_on_all(group, name):
    """Each allocation and each sum of one rank fails in turn, until the call has none left."""
    (rank, size), function = place(group), getattr(rod, name)
    for target, attribute in [(torch, "empty_strided"), (ro._dispatch.support, "choose")]:
        original, step, failed = getattr(target, attribute), 0, True
        while failed:
            arguments, turns = good_arguments(function, size), iter(range(10**6))

            def flaky(*args, is_due=lambda: rank == 1 and next(turns) == step, real=original, **keywords):
                if is_due():
                    raise OSError("no luck")
                return real(*args, **keywords)

            with mock.patch.object(target, attribute, flaky), small_pieces(), ro.use(backend="reference"):
                try:
                    function(**arguments, group=group)
                    failed = False
                except RuntimeError as error:
                    assert str(error) == "on rank 1: OSError: no luck"  # noqa: PT017
                    step += 1
        assert step > 0
    assert_still_works(group)


@on_ranks(2)
def test_groups_that_cannot_be_used(group):
    with pytest.raises(ValueError, match="group does not include this rank"):
        rod.sum(ones(1), group=dist.GroupMember.NON_GROUP_MEMBER)
    with pytest.raises(TypeError, match="group must be a process group or None, not list"):
        rod.sum(ones(1), group=[0, 1])


def test_without_a_process_group():
    with pytest.raises(ValueError, match="init_process_group"):
        rod.sum(ones(1))


@on_ranks(4)
def test_a_silent_rank_times_the_others_out(group):
    hasty = dist.new_group()
    hasty.set_timeout(timedelta(seconds=1))
    if dist.get_rank() != 3:
        with pytest.raises(RuntimeError, match=r"(?i)timed out|timeout|closed|reset"):
            rod.all_reduce(ones(8), group=hasty)
    dist.barrier()
    dist.destroy_process_group(hasty)


def _lose_a_rank_between_pieces(survivor):
    rod.all_reduce(ones(1))
    if dist.get_rank() == 1:
        calls = iter(range(10**6))
        ro.index_add = lambda *args, **keywords: next(calls) == 3 and os._exit(1)
    with small_pieces(), pytest.raises(RuntimeError, match=r"(?i)closed|reset|pipe"):
        rod.all_reduce(ones(1000))
    survivor.send("raised")


@pytest.mark.slow
def test_a_rank_that_dies_gives_the_other_an_error():
    ours, theirs = torch.multiprocessing.Pipe()
    with ours, theirs, ranks.started(2, threads=1) as pair:
        with pytest.raises(ranks.RankError, match="rank 1 ended unexpectedly"):
            pair.run(_lose_a_rank_between_pieces, theirs)
        assert ours.poll(300)
        assert ours.recv() == "raised"
