"""Chooses among the CPU library's instruction sets."""

import ctypes

from sensorserve.errors import SensorserveError
from sensorserve.extension.builder.recipe import VARIANT_FLAGS

_NAMES = list(VARIANT_FLAGS)


class CpuVariants:
    """Reads and sets the instruction set that the CPU library uses, at first the best supported."""

    def __init__(self, library_path: str) -> None:
        self._library = ctypes.CDLL(library_path)

    def supported(self) -> list[str]:
        """Returns the variants that this CPU can run, from the plainest to the best."""
        return _NAMES[: self._library.sensorserve_best_variant() + 1]

    def current(self) -> str:
        """Returns the variant in use."""
        return _NAMES[int(self._library.sensorserve_current_variant())]

    def select(self, name: str) -> None:
        """Switches the whole process to this variant."""
        if name not in self.supported():
            raise SensorserveError(
                f"The CPU variant {name!r} does not run here. "
                f"Set SENSORSERVE_CPU_VARIANT to one of {', '.join(self.supported())}, or unset it."
            )
        self._library.sensorserve_select_variant(_NAMES.index(name))
