"""MetaX. Its attention is a closed library that may not broadcast a mask, so it gets one for each head."""

from paddle_fusion.backends.vendor.gpu_ops import gpu_kernels
from paddle_fusion.core.kernel import Backend

BACKEND = Backend("metax_gpu", ("metax_gpu",), gpu_kernels(mask_heads="all"))
