"""The `paddle` backend: each operator's pure-Paddle fallback, which runs on any device."""

from paddle_fusion.core.amp import without_amp
from paddle_fusion.core.kernel import Backend, Kernel
from paddle_fusion.ops import ALL

KERNELS = {
    operator: Kernel(without_amp(operator.fallback)) for operator in ALL if hasattr(operator, "fallback")
}
BACKEND = Backend("paddle", None, KERNELS)
