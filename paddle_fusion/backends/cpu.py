"""Our own vectorised, threaded CPU kernels."""

from __future__ import annotations

import warnings

from paddle_fusion.backends.native import native_kernel, needs_custom_op
from paddle_fusion.core.dispatch import Operator
from paddle_fusion.core.kernel import Backend
from paddle_fusion.native import custom_ops, loader
from paddle_fusion.ops import ALL


def _missing_library(call: Operator) -> str | None:
    if reason := loader.failure():
        return reason
    if (reason := custom_ops.failure()) and needs_custom_op(call):
        warnings.warn(f"paddle_fusion puts slower, pure-Paddle ops in this graph: {reason}", stacklevel=1)
        return reason
    return None


BACKEND = Backend(
    "cpu", ("cpu",), {op: native_kernel(op, _missing_library) for op in ALL if hasattr(op, "native")}
)
