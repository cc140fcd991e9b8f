"""RMSNorm from PaddleNLP's separately built `fused_ln` package, if it is installed."""

from paddle_fusion.backends.vendor.norm import extension_norm

KERNELS = extension_norm("fused_ln.fused_rms_norm")
