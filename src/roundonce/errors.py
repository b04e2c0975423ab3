"""The package's own warning and error."""


class FallbackWarning(UserWarning):
    """A call was computed on the CPU because its back end, the profile or the blocklist leaves it out."""


class UnsupportedError(RuntimeError):
    """A call would fall back to the CPU, which `fallback="error"` forbids."""
