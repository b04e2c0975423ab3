"""Sums in flight. Each element's terms travel unrounded to one rank, its owner, which rounds their sum."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from roundonce.distributed.team import Team, wait
from roundonce.distributed.tensors import empty

MESSAGE_BYTES = 4 << 20


class Piece(NamedTuple):
    """A run of elements, of which each rank owns a share."""

    outgoing: Sequence[Tensor]  # our terms, by owner
    result: Tensor  # our share
    shares: Sequence[Tensor] | None = None  # everyone's, if each rank is to get them all


def message_length(tensor: Tensor) -> int:
    return MESSAGE_BYTES // tensor.element_size()


def pieces_in_place(team: Team, flat: Tensor) -> Iterator[Piece]:
    for run in torch.split(flat, team.size * message_length(flat)):
        shares = run.tensor_split(team.size)
        yield Piece(shares, shares[team.rank], shares)


def space_for(piece: Piece) -> Tensor:
    """Allocate for the terms that we own, of this piece or a later one."""
    return empty((len(piece.outgoing) * len(piece.result),), piece.outgoing[0])


class Relay:
    """Pieces travel while earlier ones are summed. Every rank must start and settle them in the same order.

    `reduce` is called as `ro.sum` would be.
    """

    def __init__(self, team: Team, reduce: Callable[..., object]) -> None:
        self.team = team
        self._reduce = reduce
        self._arriving: deque[tuple[Piece, Tensor, list[dist.Work]]] = deque()
        self._returning: list[dist.Work] = []

    def start(self, piece: Piece, space: Tensor) -> None:
        """Send a piece's terms to their owners. Ours will arrive in `space`."""
        inbox = space[: self.team.size * len(piece.result)].view(self.team.size, len(piece.result))
        self._arriving.append((piece, inbox, self.team.exchange(piece.outgoing, inbox.unbind())))

    def settle(self, leaving: int) -> None:
        """Sum and send back all pieces but the latest few."""
        while len(self._arriving) > leaving:
            piece, inbox, transfers = self._arriving.popleft()
            wait(transfers)
            with self.team.deferring():
                self._reduce(inbox, 0, out=piece.result)
            if piece.shares is not None:
                self._returning += self.team.share(piece.shares)

    def finish(self) -> None:
        self.settle(leaving=0)
        wait(self._returning)
