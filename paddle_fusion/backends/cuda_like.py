"""MetaX and Iluvatar, whose plugins register Paddle's GPU ops over attention libraries of their own."""

from paddle_fusion.backends.vendor.constraints import head_dim
from paddle_fusion.backends.vendor.gpu_ops import gpu_kernels, unpadded_gpu_kernels
from paddle_fusion.core.kernel import Backend

# Its closed library may not broadcast a mask, so each head gets one.
METAX = Backend("metax_gpu", ("metax_gpu",), gpu_kernels(mask_heads="all"))
# In some releases, its `flash_attn` leaks a cuDNN handle and synchronises the card on every call.
# `flash_attn_unpadded` does neither under the plugin's default, FLAGS_enable_ixattnbkd=1.
ILUVATAR = Backend("iluvatar_gpu", ("iluvatar_gpu",), unpadded_gpu_kernels(head_dim(1, at_most=512)))
