"""One row of the benchmark: checking our result, and then timing it against the others."""

import functools
import math
import time
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

import roundonce as ro
from roundonce._cli.bench import checking, peers
from roundonce._cli.bench.data import Data
from roundonce._cli.bench.remotes import HUGE_PAGES, Remote
from roundonce._cli.bench.rows import FLOAT8_ROWS, OTHER_ROWS, ROWS
from roundonce._cli.timing import Sampler, median_seconds, sampler
from roundonce._cli.workload import Workload
from roundonce.testing._arrays import to_numpy

ROUNDS = 5
_SLOW_PRODUCT = 0.2  # seconds; neither huge pages nor `out=` can help a product that takes this long


class Result(NamedTuple):
    """Times are in seconds. One that was not measured is None."""

    row: str
    dtype: str
    ours: float
    our_error: float
    stock: float
    stock_error: float
    best_peer: float | None = None
    best_peer_name: str | None = None
    careful: float | None = None
    deterministic: float | None = None
    ours_with_out: float | None = None
    limit: float | None = None
    read_limit: float | None = None  # the same, but with reads no faster than a kernel that only reads
    best_reusing: float | None = None  # the best peer, if it may also write over an earlier result
    best_reusing_name: str | None = None
    float64: float | None = None
    float64_name: str | None = None
    numkong: float | None = None
    ml_dtypes: float | None = None
    flops: int | None = None  # a product's multiplications and additions


def wait_for(device: str) -> None:
    if device != "cpu":
        torch.accelerator.synchronize(device)


def _deterministically(sample: Sampler, calls: int) -> float:
    torch.use_deterministic_algorithms(True)
    try:
        return sample(calls)
    finally:
        torch.use_deterministic_algorithms(False)


def _captured(call: Callable[[], object]) -> Callable[[], None]:
    """Return a warm call as a CUDA graph, which leaves out the host's time."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        call()
    return graph.replay


@functools.lru_cache(maxsize=1)
def _streams(shape: tuple[int, int], device: str) -> dict[str, tuple[Callable[[], object], int]]:
    """Return plain streaming kernels, each with the bytes that it moves."""
    source, target = (torch.ones(shape, device=device) for _ in range(2))
    return {
        "read": (source.sum, source.nbytes),
        "copy": (functools.partial(target.copy_, source), 2 * source.nbytes),
        "our copy": (functools.partial(ro.cast, source, source.dtype, out=target), 2 * source.nbytes),
    }


def _has_limit(row: Workload, result: Tensor, device: str) -> bool:
    """A product waits for memory only if its largest array's elements are each used once."""
    largest = max(result.numel(), *(array.size for array in row.inputs))
    return not row.products or (device == "cpu" and row.products <= largest)


def _groups(name: str, names: Collection[str]) -> dict[str, list[str]]:
    """Return, by the field of `Result` that it fills, each group of peers of which the quickest counts."""
    like_ours = [each for each in names if not each.startswith(peers.FLOAT64)]
    return {
        "stock": ["torch"],
        "best_peer": [each for each in like_ours if not each.startswith(peers.REUSING)],
        "best_reusing": like_ours,
        "careful": [each for each in names if each.startswith(peers.CAREFUL)],
        "float64": [each for each in names if each.startswith(peers.FLOAT64)],
        "numkong": [each for each in names if each.startswith("numkong")],
        "ml_dtypes": ["numpy"] if name in FLOAT8_ROWS and "numpy" in names else [],
    }


def _rivals(
    row: Workload, tensors: list[Tensor], result: Tensor, remotes: Sequence[Remote], wait: Callable[[], None]
) -> dict[str, Sampler]:
    if not remotes:
        calls = peers.torch_calls(row, tensors, torch.empty_like(result))
    else:  # PyTorch's other spellings run with huge pages
        calls = peers.numpy_calls(row, to_numpy(result))
    rivals = {each: sampler(call, wait) for each, call in calls.items()}
    for remote in remotes:
        rivals |= remote.samplers()
    return rivals


def run(name: str, data: Data, device: str, remotes: Sequence[Remote]) -> Result:
    has_peers, on_host = name not in OTHER_ROWS, device == "cpu"
    wait = functools.partial(wait_for, device)
    remotes = [remote for remote in remotes if has_peers and remote.takes(name)]
    for remote in remotes:
        remote.prepare(name, data)
    row = ROWS[name](data)
    tensors = row.tensors(device)
    ours: Callable[..., Tensor] = functools.partial(row.ours, *tensors)
    stock = functools.partial(row.peers["torch"], torch, *tensors)
    result = ours()
    rivals = _rivals(row, tensors, result, remotes, wait) if has_peers else {}
    start = time.perf_counter()  # it may take seconds, so the call that is checked is timed too
    stock_result = stock()
    wait()
    warmed = {"torch": time.perf_counter() - start} if on_host else {}
    our_error, stock_error = checking.errors(f"{name} in {data.dtype}", row, result, stock_result)
    del stock_result
    if row.products and warmed.get("torch", 0) > _SLOW_PRODUCT:
        for way in ("", peers.REUSING):
            rivals.pop(f"{way}torch{HUGE_PAGES}", None)  # not every call takes `out=`
    rivals["torch"] = sampler(stock, wait)

    streams = _streams(data.shapes.matrix, device) if has_peers and _has_limit(row, result, device) else {}
    into_out: peers.Calls = {stream: call for stream, (call, _) in streams.items()}
    if has_peers:
        into_out["out"] = functools.partial(ours, out=result)
    for call in [ours, *into_out.values()] * 2:  # the second call is the one whose plan is kept
        call()
    if streams and device.startswith("cuda"):  # the limit is about kernels, which take less than a launch
        into_out = {each: _captured(call) for each, call in into_out.items()}
    contenders = {"ours": sampler(ours, wait)} | {
        each: sampler(call, wait) for each, call in into_out.items()
    }
    contenders |= rivals
    if not (on_host or row.products):
        contenders["deterministic"] = functools.partial(_deterministically, rivals["torch"])

    groups = _groups(name, rivals)
    seconds = median_seconds(contenders, ROUNDS, list(groups.values()), warmed)
    measured = Result(name, data.dtype, seconds["ours"], our_error, seconds["torch"], stock_error)
    if not has_peers:
        return measured
    fields: dict[str, Any] = {"deterministic": seconds.get("deterministic"), "ours_with_out": seconds["out"]}
    for field, names in groups.items():
        if names and math.isfinite(seconds[best := min(names, key=seconds.__getitem__)]):
            fields |= {field: seconds[best], f"{field}_name": best}
    if streams:
        read_bytes = sum(array.nbytes for array in row.inputs) - row.unread_bytes
        bandwidths = {stream: size / seconds[stream] for stream, (_, size) in streams.items()}
        fields["limit"] = (read_bytes + result.nbytes) / max(bandwidths.values())
        fields["read_limit"] = max(fields["limit"], read_bytes / bandwidths["read"])
    fields["flops"] = 2 * row.products or None
    return measured._replace(**{field: fields[field] for field in fields.keys() & Result._fields})
