"""`ctc_loss`. It is met before PyTorch chooses between its own kernel and cuDNN's."""

import torch
from torch import Tensor

from roundonce._ops.ctc import CtcLoss
from roundonce.torch._table.entries import whole
from roundonce.torch._table.operands import INTEGERS, Sizes, float_name, insist
from roundonce.torch._table.routing import composed
from roundonce.torch._whole import applied


def _listed(lengths: Tensor | Sizes, rows: int) -> list[int]:
    insist(
        not isinstance(lengths, Tensor) or lengths.dtype in INTEGERS, "ctc_loss: the lengths are no integers"
    )
    found = lengths.flatten().tolist() if isinstance(lengths, Tensor) else list(lengths)
    insist(len(found) == rows and min(found) >= 0, "ctc_loss: the lengths do not fit the batch")
    return found


def _states(targets: Tensor, counts: list[int], blank: int) -> Tensor:
    """Put blanks around each row's labels. Those may be padded, or lie end to end."""
    if targets.ndim == 1:
        insist(len(targets) == sum(counts), "ctc_loss: the lengths do not add up to the targets")
    else:
        insist(
            targets.ndim == 2 and len(targets) == len(counts), "ctc_loss: the targets do not fit the batch"
        )
        insist(max(counts) <= targets.shape[1], "ctc_loss: the targets are too short")
    places = torch.arange(max(counts), device=targets.device)
    is_label = places < places.new_tensor(counts)[:, None]
    states = places.new_full((len(counts), 2 * len(places) + 1), blank)
    states[:, 1::2][is_label] = (targets if targets.ndim == 1 else targets[:, : len(places)][is_label]).long()
    return states


@composed
def _ctc_loss(
    scores: Tensor,
    targets: Tensor,
    input_lengths: Tensor | Sizes,
    target_lengths: Tensor | Sizes,
    blank: int = 0,
    reduction: int = 1,
    zero_infinity: bool = False,
) -> Tensor:
    float_name(scores.dtype)
    insist(scores.ndim in (2, 3) and scores.numel(), "ctc_loss: the input is no batch of sequences")
    batch = scores if scores.ndim == 3 else scores.unsqueeze(1)
    times, rows, classes = batch.shape
    lengths, counts = _listed(input_lengths, rows), _listed(target_lengths, rows)
    insist(max(lengths) <= times, f"ctc_loss: input_lengths must be at most {times}, not {max(lengths)}")
    insist(0 <= blank < classes, f"ctc_loss: blank is not among the {classes} classes")
    states = _states(targets, counts, blank).to(scores.device)
    insist(
        ((states >= 0) & (states < classes)).all(), f"ctc_loss: a target is not among the {classes} classes"
    )
    sizes = states.new_tensor(counts)
    losses: Tensor = applied(CtcLoss(batch, states, states.new_tensor(lengths), 2 * sizes, zero_infinity))
    if reduction == 1:
        return (losses / sizes.clamp(min=1).to(losses.dtype)).mean()
    return losses.sum() if reduction == 2 else losses if scores.ndim == 3 else losses.squeeze(0)


TABLE = whole({"ctc_loss": _ctc_loss})
