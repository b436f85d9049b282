"""Sets how many cores torch gives to the calling thread's work."""

import torch


def use_threads(count: int) -> None:
    torch.get_num_threads()  # A thread's first call resets its count, so that must come before.
    torch.set_num_threads(count)
