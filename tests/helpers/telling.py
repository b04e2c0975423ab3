"""Telling whether a call is in a block of `reproducible`."""

import torch

TERMS = torch.tensor([2.0**40, 1, -(2.0**40)])  # whose stock sum is 0


def is_stock():
    return TERMS.sum().item() == 0


class Telling:
    """A data set that tells whether it is read by stock calls, and was made or unpickled by them."""

    def __init__(self):
        self.was_stock = is_stock()

    def __reduce__(self):
        return Telling, ()

    def __len__(self):
        return 2

    def __getitem__(self, _):
        return [is_stock(), self.was_stock]
