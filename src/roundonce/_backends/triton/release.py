"""Triton's release. It is checked before any kernel is defined, which an old one fails at in its own ways."""

import triton

OLDEST = 3, 6
RELEASE = tuple(map(int, triton.__version__.split(".")[:2]))

if RELEASE < OLDEST:
    raise ImportError(f"it needs Triton {OLDEST[0]}.{OLDEST[1]} or later, and finds {triton.__version__}")
