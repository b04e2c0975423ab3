"""What becomes of a call that its back end or its profile does not take."""

from roundonce._core.places import Place, users_place, warn_at
from roundonce._dispatch.settings import thread_state
from roundonce.errors import FallbackWarning, UnsupportedError

_warned: set[str] = set()


def warn_once(subject: str, message: str, place: Place | None) -> None:
    if subject not in _warned:
        _warned.add(subject)
        warn_at(users_place() if place is None else place, message, FallbackWarning)


def fall_back(reason: str, place: Place | None = None) -> None:
    """Warn or raise, as the settings say. The warning points at `place`, or else at the user's line."""
    fallback = thread_state.settings.fallback
    if fallback == "error":
        raise UnsupportedError(f'{reason}, and fallback="error" forbids computing it on the CPU')
    if fallback == "warn":
        warn_once(reason, f"{reason}; computing it on the CPU", place)
