"""Iluvatar. Its attention is a closed library that may not broadcast a mask, so it gets one for each head."""

from paddle_fusion.backends.vendor.constraints import head_dim
from paddle_fusion.backends.vendor.gpu_ops import gpu_kernels
from paddle_fusion.core.kernel import Backend

BACKEND = Backend("iluvatar_gpu", ("iluvatar_gpu",), gpu_kernels(head_dim(1, at_most=512), mask_heads="all"))
