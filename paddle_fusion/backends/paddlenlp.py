"""RMSNorm from PaddleNLP's separately built `fused_ln` and `fast_ln` packages, if they are installed."""

from paddle_fusion.backends.vendor.norm import extension_norm
from paddle_fusion.core.kernel import Backend

FUSED_LN = Backend("fused_ln", ("gpu", "rocm"), extension_norm("fused_ln.fused_rms_norm"))
FAST_LN = Backend("fast_ln", ("gpu", "rocm"), extension_norm("fast_ln.fast_rms_norm"))
