"""MetaX and Iluvatar. Their closed attention libraries may not broadcast a mask, so each head gets one."""

from paddle_fusion.backends.vendor.constraints import head_dim
from paddle_fusion.backends.vendor.gpu_ops import gpu_kernels
from paddle_fusion.core.kernel import Backend, require

_NOT_DECODING = require(
    lambda call: call.layout == "shd" or call.k.shape[(axis := call.layout.index("s"))] <= call.q.shape[axis],
    "there are cached keys, and the kernel would leak a cuDNN handle and stall at every step",
)

METAX = Backend("metax_gpu", ("metax_gpu",), gpu_kernels(mask_heads="all"))
ILUVATAR = Backend(
    "iluvatar_gpu", ("iluvatar_gpu",), gpu_kernels(head_dim(1, at_most=512), _NOT_DECODING, mask_heads="all")
)
