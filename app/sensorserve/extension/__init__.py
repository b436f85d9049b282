"""Finds, builds, caches and loads the kernel libraries. Importing this compiles nothing."""

from sensorserve.extension.builder.toolchain import BuildError, DeviceType
from sensorserve.extension.loader import Extension, adopt, load

__all__ = ["BuildError", "DeviceType", "Extension", "adopt", "load"]
