"""TF32, in which a GPU's tensor cores multiply float32 numbers with ten bits of each."""

import torch


def has_tf32(device: torch.device) -> bool:
    """Returns whether the GPU has it, as those from sm_80 on do."""
    return torch.cuda.get_device_capability(device) >= (8, 0)


def turn_tf32_off() -> None:
    """Keeps cuBLAS and cuDNN to float32, in the whole process.

    cuDNN's default would fail any check of a convolution or a recurrent layer. These are the older
    switches, since torch.export reads them, and raises if the newer ones disagree.
    """
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
