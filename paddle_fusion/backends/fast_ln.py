"""RMSNorm from PaddleNLP's separately built `fast_ln` package, if it is installed."""

from paddle_fusion.backends.vendor.norm import extension_norm
from paddle_fusion.core.kernel import Backend

BACKEND = Backend("fast_ln", ("gpu", "rocm"), extension_norm("fast_ln.fast_rms_norm"))
