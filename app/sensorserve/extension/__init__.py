"""Finds, builds, caches and loads the kernel libraries. Importing this compiles nothing."""

from sensorserve.extension.loader import Extension, adopt, load
from sensorserve.extension.toolchain import BuildError, Kind

__all__ = ["BuildError", "Extension", "Kind", "adopt", "load"]
