"""Telling the calls that the plan cache replays from those that are planned."""

import contextlib
import copy
from unittest import mock

import numpy as np
import torch
from support import assert_same_bits, reference

from roundonce._arrays import frontend_of
from roundonce._dispatch import support as support_table

# A framework's very first call has no pattern, and would add one to a test's count.
for array in (np.ones(1), torch.ones(1)):
    frontend_of(array)


@contextlib.contextmanager
def planned_calls():
    """Give a list that grows with each call that is planned, and so has its back end chosen."""
    with mock.patch.object(support_table, "choose", wraps=support_table.choose) as choose:
        yield choose.call_args_list


def loop(function, calls):
    """Compare each call with the reference, and return the numbers of those that were planned."""
    numbers = []
    for number, args in enumerate(calls):
        expected = reference(function, *copy.deepcopy(args))
        with planned_calls() as planned:
            assert_same_bits(function(*args), expected)
        numbers += [number] * len(planned)
    return numbers


def warm(function, *args, **keywords):
    """Make a call until it is replayed."""
    for _ in range(3):
        expected = copy.deepcopy(function(*args, **keywords))
    with planned_calls() as planned:
        assert_same_bits(function(*args, **keywords), expected)
    assert not planned
