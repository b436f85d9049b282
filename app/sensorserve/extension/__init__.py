"""Finds, builds, caches and loads the kernel libraries. Importing this compiles nothing."""

from sensorserve.extension.builder.toolchain import BuildError, Kind
from sensorserve.extension.loader import Extension, adopt, load

__all__ = ["BuildError", "Extension", "Kind", "adopt", "load"]
