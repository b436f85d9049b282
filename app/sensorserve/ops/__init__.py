"""Custom ops with compiled CPU and CUDA kernels. The first call loads or builds the kernels."""

from sensorserve.ops.mlp.fused import fused_mlp

__all__ = ["fused_mlp"]
