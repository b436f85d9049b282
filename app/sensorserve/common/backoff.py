"""Exponential back-off, for everything that retries."""


def backoff_seconds(retries: int, first: float, longest: float) -> float:
    """Returns the wait before the next try, which doubles with each retry already made."""
    return min(first * 2.0 ** min(retries, 60), longest)
