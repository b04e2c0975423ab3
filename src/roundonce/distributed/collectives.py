"""all_reduce and reduce_scatter."""

from collections.abc import Sequence

import torch
from torch import Tensor

from roundonce.distributed.relay import Op, Piece, Relay, combine, message_length, pieces_in_place, space_for
from roundonce.distributed.team import Group, Team
from roundonce.distributed.tensors import describe, empty, is_plain, plain
from roundonce.views import View


def _check_writable(team: Team, tensor: Tensor, name: str) -> View:
    view = team.check(tensor, name)
    if view.overlaps_itself():
        raise ValueError(f"{name} overlaps itself: several of its elements share memory")
    return view


def _relay(team: Team, op: Op, terms: Tensor, result: Tensor, name: str) -> Relay:
    if not (isinstance(op, str) and op in ("sum", "mean")):
        raise ValueError(f'op must be "sum" or "mean", not {op!r}')
    if not result.is_floating_point() and (op == "mean" or terms.is_floating_point()):
        raise TypeError(f"{name} has type {result.dtype}, but a {op} of {terms.dtype} needs a float result")
    # A back end that refuses these types must do so before anything is written.
    combine(op, terms.new_empty(0), terms.new_empty(team.size, 0), result.new_empty(0))
    return Relay(team, op)


def _run(relay: Relay, pieces: Sequence[Piece], spaces: Sequence[Tensor]) -> None:
    """Sum each piece in one space, while the next arrives in the other."""
    for number, piece in enumerate(pieces):
        relay.start(piece, spaces[number % 2])
        relay.settle(leaving=1)
    relay.finish()
    relay.team.raise_deferred()


def _deliver(result: Tensor, target: Tensor) -> Tensor:
    if result is not target:
        with torch.inference_mode():  # or an inference tensor would raise here, on this rank alone
            target.copy_(result)
    torch.autograd.graph.increment_version(target)  # lets autograd notice that a tensor it saved has changed
    return target


def all_reduce(tensor: Tensor, op: Op = "sum", *, group: Group = None) -> Tensor:
    """Replace `tensor` with its exact sum or mean over the ranks, rounded once, and return it.

    >>> rod.all_reduce(torch.tensor([1.5, 2.0], dtype=torch.bfloat16), "mean").tolist()
    [1.5, 2.0]
    """
    team = Team("all_reduce", group, tensor)
    with team.together() as report:
        view = _check_writable(team, tensor, "tensor")
        relay = _relay(team, op, tensor, tensor, "tensor")
        report.common |= {"op": op, "tensor's shape": view.shape, **describe(tensor, "tensor")}
        result = plain(tensor)
        pieces = list(pieces_in_place(team, result.detach().view(-1)))
        spaces = [space_for(piece) for piece in pieces[:2]]
    _run(relay, pieces, spaces)
    return _deliver(result, tensor)


def _blocks(team: Team, input: Tensor | Sequence[Tensor], output: Tensor) -> Sequence[Tensor]:
    """Return the part of the input that is meant for each rank."""
    shape = tuple(output.shape)
    if not isinstance(input, list | tuple):
        found = team.check(input, "input").shape
        assert isinstance(input, Tensor)
        stacked = (team.size, *shape)
        joined = (team.size * shape[0], *shape[1:]) if shape else stacked
        if found not in (stacked, joined):
            raise ValueError(
                f"input has shape {found}, but an output of shape {shape} on each of {team.size} ranks "
                f"needs {joined}"
            )
        return input.view(stacked).unbind()
    if len(input) != team.size:
        raise ValueError(f"input has {len(input)} tensors, but the group has {team.size} ranks")
    for rank, block in enumerate(input):
        if (found := team.check(block, f"input[{rank}]").shape) != shape:
            raise ValueError(f"input[{rank}] has shape {found}, but output has shape {shape}")
        if block.dtype != input[0].dtype:
            raise TypeError(f"input[{rank}] has type {block.dtype}, but input[0] has type {input[0].dtype}")
    return input


def reduce_scatter(
    output: Tensor, input: Tensor | Sequence[Tensor], op: Op = "sum", *, group: Group = None
) -> Tensor:
    """Fill rank `r`'s `output` with the exact sum or mean of every rank's block `r`, and return it.

    `input` has a block for each rank: in a list, stacked, or joined along the first axis. The result is
    rounded once, to `output`'s type.

    >>> rod.reduce_scatter(torch.empty(2), torch.tensor([1.5, 2.0], dtype=torch.bfloat16)).tolist()
    [1.5, 2.0]
    """
    team = Team("reduce_scatter", group, output)
    with team.together() as report:
        view = _check_writable(team, output, "output")
        blocks = [plain(block.detach()).view(-1) for block in _blocks(team, input, output)]
        if strays := [block.device for block in blocks if block.device != output.device]:
            raise TypeError(f"input is on {strays[0]}, but output is on {output.device}")
        relay = _relay(team, op, blocks[0], output, "output")
        report.common |= {"op": op, "output's shape": view.shape}
        report.common |= describe(blocks[0], "input") | describe(output, "output")
        is_apart = not any(view.may_overlap(team.check(block, "input")) for block in blocks)
        result = output if is_apart and is_plain(output) else empty(view.shape, output)
        runs = (torch.split(each, message_length(blocks[0])) for each in (result.detach().view(-1), *blocks))
        pieces = [Piece(outgoing, share) for share, *outgoing in zip(*runs, strict=True)]
        spaces = [space_for(piece) for piece in pieces[:2]]
    _run(relay, pieces, spaces)
    return _deliver(result, output)
