"""Custom ops with compiled CPU and CUDA kernels. The first call loads or builds the kernels."""

from sensorserve.ops.attention import attention
from sensorserve.ops.backend import use_backend
from sensorserve.ops.elementwise import add, elu, gelu, relu, sigmoid, silu, tanh
from sensorserve.ops.focal import focal_loss, focal_loss_with_logits
from sensorserve.ops.matmul import bmm, linear_act
from sensorserve.ops.mlp.fused import fused_mlp
from sensorserve.ops.normalization import layer_norm, logsumexp, softmax
from sensorserve.ops.plugins import load_extension, register

__all__ = [
    "add",
    "attention",
    "bmm",
    "elu",
    "focal_loss",
    "focal_loss_with_logits",
    "fused_mlp",
    "gelu",
    "layer_norm",
    "linear_act",
    "load_extension",
    "logsumexp",
    "register",
    "relu",
    "sigmoid",
    "silu",
    "softmax",
    "tanh",
    "use_backend",
]
