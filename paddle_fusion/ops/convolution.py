"""`causal_conv1d`: the short depthwise causal convolution that precedes linear attention."""

from __future__ import annotations

from collections.abc import Sequence

import paddle
import paddle.nn.functional as F
from paddle import Tensor

from paddle_fusion.core import checks
from paddle_fusion.core.dispatch import Operator
from paddle_fusion.core.kernel import require
from paddle_fusion.core.precision import narrow, widen
from paddle_fusion.core.tensors import UNKNOWN, is_empty, untraced
from paddle_fusion.native.loader import kernels
from paddle_fusion.ops.native import NativeOp, Run, needs_constants, or_constant
from paddle_fusion.ops.sequences import check_state, scan_sequences, zero_state


@untraced
def causal_conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    state: Tensor | None = None,
    *,
    activation: str | None = "silu",
    cu_seqlens: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """activation(bias + each channel's last `width` inputs times its weights). Returns (out, the next state).

    `x` is [B, S, C], `weight` [C, width] with the newest token last, and `state` the [B, width - 1, C] inputs
    before `x`, zeros if absent. With `cu_seqlens`, B is 1 and each sequence has its state.
    """
    return CausalConv1d.run(x, weight, bias, state, cu_seqlens, checks.lowered(activation))


class CausalConv1d(Operator, name="causal_conv1d"):
    x: Tensor
    weight: Tensor
    bias: Tensor | None
    state: Tensor | None
    cu_seqlens: Tensor | None
    activation: str | None

    native_constraints = (require(lambda call: call.weight.shape[1] > 1, "the width is 1"),)

    def check(self) -> None:
        x, weight = self.x, self.weight
        checks.tensor("x", x, ranks=(3,))
        checks.tensor("weight", weight)
        checks.shape("weight", weight, [x.shape[2], UNKNOWN], "[channels, width]")
        if min(weight.shape) < 1:
            raise ValueError(f"weight has shape {list(weight.shape)}; expected sizes of at least 1")
        checks.per_channel("bias", self.bias, x.shape[2])
        check_state(self.state, x, self.cu_seqlens, self._state_row)
        checks.choice("activation", self.activation, ("silu", None))

    def native(self, run: Run) -> tuple[Tensor, ...]:
        state = self._state() if needs_constants(self.x) else self.state
        inputs = self.x, self.weight, or_constant(self.bias, 0.0, self.x), state, self.cu_seqlens
        return tuple(run(_CONVOLUTION, inputs, (self.activation == "silu",), 2)[:2])

    def fallback(self) -> tuple[Tensor, Tensor]:
        x, offsets = self.x, self.cu_seqlens
        has_history = self.weight.shape[1] > 1  # if not, a stand-in: Paddle cannot split an empty tensor
        state = self._state() if has_history else zero_state(x, offsets, [1, 1], x.dtype)
        out, state = scan_sequences(self._scan, [widen(x)], widen(state, x), offsets, self.weight, self.bias)
        out, state = (y.astype(x.dtype) if is_empty(y) else narrow(y, x) for y in (out, state))
        return out, state if has_history else zero_state(x, offsets, self._state_row, x.dtype)

    @property
    def _state_row(self) -> list[int]:
        return [self.weight.shape[1] - 1, self.weight.shape[0]]

    def _state(self) -> Tensor:
        if self.state is not None:
            return self.state
        return zero_state(self.x, self.cu_seqlens, self._state_row, self.x.dtype)

    def _scan(self, tensors: Sequence[Tensor], state: Tensor) -> tuple[Tensor, Tensor]:
        (x,), weight, past = tensors, widen(self.weight, self.x), self.weight.shape[1] - 1
        out = x * weight[:, past]
        if past:
            extended = paddle.concat([state, x], 1)
            for tap in range(past):
                out = out + extended[:, tap : tap - past] * weight[:, tap]
            state = extended[:, -past:] * 1  # a copy, which lets the rest go
        if self.bias is not None:
            out = out + widen(self.bias, x)
        return out * F.sigmoid(out) if self.activation else out, state


_CONVOLUTION = NativeOp(kernels.causal_conv1d, kernels.causal_conv1d_grad)
