"""Paddle's layer classes, from the modules that define them.

A program may rebind the public name, as in `nn.Linear = paddle.compat.nn.Linear`, whose weight is transposed.
"""

from paddle.nn.layer.activation import GELU, ReLU, Sigmoid, Silu, Softmax, Swish, Tanh
from paddle.nn.layer.common import Dropout, Embedding, Identity, Linear
from paddle.nn.layer.container import LayerDict, LayerList, Sequential
from paddle.nn.layer.conv import Conv1D, Conv2D, Conv3D
from paddle.nn.layer.loss import CrossEntropyLoss
from paddle.nn.layer.norm import LayerNorm

__all__ = [
    "GELU",
    "Conv1D",
    "Conv2D",
    "Conv3D",
    "CrossEntropyLoss",
    "Dropout",
    "Embedding",
    "Identity",
    "LayerDict",
    "LayerList",
    "LayerNorm",
    "Linear",
    "ReLU",
    "Sequential",
    "Sigmoid",
    "Silu",
    "Softmax",
    "Swish",
    "Tanh",
]
