"""Sets how many cores torch gives to the calling thread's work."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


def use_threads(count: int) -> None:
    torch.get_num_threads()  # A thread's first call resets its count, so that must come before.
    torch.set_num_threads(count)


@contextmanager
def using_threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    use_threads(count)
    try:
        yield
    finally:
        use_threads(before)
