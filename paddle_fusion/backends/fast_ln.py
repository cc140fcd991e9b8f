"""RMSNorm from PaddleNLP's separately built `fast_ln` package, if it is installed."""

from paddle_fusion.backends.vendor.norm import extension_norm

KERNELS = extension_norm("fast_ln.fast_rms_norm")
