"""Timing several contenders fairly."""

import statistics
import time
from collections.abc import Callable, Mapping

_SHORTEST_SAMPLE = 0.005  # seconds; a quicker call is repeated to fill it
_PAUSE = 0.02  # lets the last contender's threads stop spinning


def _seconds_per_call(function: Callable[[], object], calls: int) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        function()
    return (time.perf_counter() - start) / calls


def median_seconds(contenders: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """Time functions that are already warm, taking turns so that a slow spell hits them all."""
    calls = {
        name: int(_SHORTEST_SAMPLE / _seconds_per_call(each, 1)) + 1 for name, each in contenders.items()
    }
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, function in contenders.items():
            time.sleep(_PAUSE)
            if calls[name] > 1:
                function()  # waking its threads would be a large part of a short sample
            samples[name].append(_seconds_per_call(function, calls[name]))
    return {name: statistics.median(each) for name, each in samples.items()}
