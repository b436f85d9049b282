"""Sensor models on compiled, self-checked kernels.

The public Python interface is `sensorserve.model` and `sensorserve.ops`.
"""

__version__ = "0.1.0"
