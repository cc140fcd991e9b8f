"""RMSNorm from PaddleNLP's separately built `fused_ln` package, if it is installed."""

from paddle_fusion.backends.vendor.norm import extension_norm
from paddle_fusion.core.kernel import Backend

BACKEND = Backend("fused_ln", ("gpu", "rocm"), extension_norm("fused_ln.fused_rms_norm"))
