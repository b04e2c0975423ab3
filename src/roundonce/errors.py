"""The package's own warning and error."""


class FallbackWarning(UserWarning):
    """A call was computed on the CPU because its back end does not take it."""


class UnsupportedError(RuntimeError):
    """A call's back end does not take it, and `fallback="error"` forbids the CPU."""
