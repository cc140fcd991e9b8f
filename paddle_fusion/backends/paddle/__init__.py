"""The fallback: every operator in pure Paddle, differentiable, on any device."""

from paddle_fusion.backends.paddle import activation, attention, linear, loss, norm, penalty, rope, softmax
from paddle_fusion.core.kernel import Kernel
from paddle_fusion.core.precision import without_amp

KERNELS = {
    function.__name__: Kernel(without_amp(function))
    for function in (
        norm.rms_norm,
        norm.add_rms_norm,
        norm.layer_norm,
        norm.add_layer_norm,
        activation.swiglu,
        activation.geglu,
        activation.bias_act,
        rope.rope,
        attention.attention,
        attention.attention_varlen,
        softmax.masked_softmax,
        softmax.masked_softmax_,
        penalty.repetition_penalty,
        penalty.repetition_penalty_,
        linear.matmul,
        loss.linear_cross_entropy,
    )
}
