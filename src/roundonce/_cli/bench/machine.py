"""What the benchmark ran on."""

import importlib.metadata
import os
import platform
from pathlib import Path

import torch

import roundonce as ro
from roundonce._cli.bench import remotes
from roundonce._cli.display import Json

_CPU_INFO = Path("/proc/cpuinfo")
_BFLOAT16_FLAGS = {"avx512_bf16", "amx_bf16", "bf16"}  # the last is Arm's
# Variables that take a library off its default threads or instructions.
_SETTINGS = ("OMP_", "MKL_", "OPENBLAS_", "ONEDNN_", "XLA_FLAGS", "ATEN_CPU_CAPABILITY", "ROUNDONCE_CPU")


def _processor() -> Json:
    """Only Linux tells us whether there are bfloat16 instructions, so elsewhere that is None."""
    from roundonce._backends.cpu import target

    lines = _CPU_INFO.read_text().splitlines() if _CPU_INFO.exists() else []
    facts = {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in lines)}
    flags = facts.get("flags", facts.get("Features", "")).split()
    return {
        "name": f"{facts.get('model name', platform.machine())} ({target.CPU})",
        "has_bfloat16": not _BFLOAT16_FLAGS.isdisjoint(flags) if flags else None,
    }


def describe(device: str) -> Json:
    packages = ["numpy", *remotes.installed()] if device == "cpu" else ["numpy", "torch"]
    versions = {each: importlib.metadata.version(each.replace("paddle", "paddlepaddle")) for each in packages}
    if device != "cpu":
        return {
            "hardware": str(torch.get_device_module(device).get_device_name(device)),
            "versions": versions,
        }
    processor = _processor()
    return {
        "hardware": f"{processor['name']}, {ro.get_num_threads()} threads",
        "versions": versions,
        "processor": processor,
        "threads": {"roundonce": ro.get_num_threads(), "torch": torch.get_num_threads()},
        "environment": {name: value for name, value in os.environ.items() if name.startswith(_SETTINGS)},
    }
