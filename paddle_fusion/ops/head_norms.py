"""QK norm: RMSNorm of each query and key head, which the merged-QKV operators apply before RoPE."""

from __future__ import annotations

from typing import Any, NamedTuple

from paddle import Tensor

from paddle_fusion.core import checks
from paddle_fusion.core.kernel import require
from paddle_fusion.core.tensors import needs_gradient
from paddle_fusion.ops.native import Inputs, NativeOp, Options, Run
from paddle_fusion.ops.norm import rms_norm


class HeadNorms(NamedTuple):
    """HeadNorms in custom_ops/api/rotation.h."""

    q: Tensor | None
    k: Tensor | None
    eps: float = 1e-6
    weight_offset: float = 0.0

    def check(self, head_dim: int) -> None:
        for name, weight in (("q_norm", self.q), ("k_norm", self.k)):
            if weight is not None:
                checks.tensor(name, weight)
                checks.shape(name, weight, [head_dim], "one weight for each channel of a head")
        checks.number("eps", self.eps, 0)
        checks.number("weight_offset", self.weight_offset)

    def applied_to(self, q: Tensor, k: Tensor) -> list[Tensor]:
        return [
            x if weight is None else rms_norm(x, weight, self.eps, weight_offset=self.weight_offset)
            for x, weight in ((q, self.q), (k, self.k))
        ]


def head_norms(call: Any) -> HeadNorms | None:
    """An operator has them as four fields, since only a flat call can be repeated without Python."""
    absent = call.q_norm is None and call.k_norm is None
    return None if absent else HeadNorms(call.q_norm, call.k_norm, call.eps, call.weight_offset)


def run_with_norms(
    run: Run, ops: tuple[NativeOp, NativeOp], inputs: Inputs, options: Options, norms: HeadNorms | None
) -> Any:
    """`ops` are the plain kernel, and the one that also normalises."""
    if norms is None:
        return run(ops[0], inputs, options)
    return run(ops[1], (*inputs, norms.q, norms.k), (*options, float(norms.eps), float(norms.weight_offset)))


# Otherwise the norms and the rotation each run their own kernel, which has a gradient.
NORMS_FOR_INFERENCE = require(
    lambda call: (
        call.norms is None or (call.is_eager() and not needs_gradient(*[x for _, x in call.tensors()]))
    ),
    "only eager calls with no gradient have q_norm and k_norm in this kernel",
)
