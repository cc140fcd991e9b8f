"""Rules for a text decoder's blocks, and for the stack of them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from paddle import Tensor
from paddle.nn import Layer

from paddle_fusion.integrations.decoder import FusedAttention, decline_if_parallel
from paddle_fusion.integrations.layers import FusedMLP, join_norm, present
from paddle_fusion.integrations.masks import PaddingMask
from paddle_fusion.integrations.overrides import named, unhooked
from paddle_fusion.integrations.plan import Declined, Plan
from paddle_fusion.integrations.scope import in_forward_scope
from paddle_fusion.nn.model_linears import FusedView
from paddle_fusion.ops.linear import linear

_PARTS = ("input_layernorm", "self_attn", "post_attention_layernorm", "mlp")


@dataclass(frozen=True)
class DecoderBlock:
    """For x += self_attn(input_layernorm(x)); x += mlp(post_attention_layernorm(x)).

    The block hands its other arguments to `self_attn` under the same names. It returns (x, the attention's
    cache) if `use_cache` and `returns_cache`; otherwise x, or (x,) if `in_tuple`. In training, which may
    add dropout or recomputation, the stock block calls the patched parts.
    """

    returns_cache: bool = True
    in_tuple: bool = False

    def plan(self, layer: Layer, plan: Plan) -> str:
        decline_if_parallel(layer)
        present(layer, _PARTS)
        plan.replace(layer, forward=self.forward)
        return "norms and residual adds inside the linears"

    def forward(self, layer: Layer, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        first_norm, attention, second_norm, mlp = [layer._sub_layers[name] for name in _PARTS]
        attend, transform, call = unhooked(attention), unhooked(mlp), named(layer, args, kwargs)
        fused = type(attend) is FusedAttention and type(transform) is FusedMLP
        if layer.training or not fused or attend.rule.needs_stock(call):
            return original(*args, **kwargs)
        x = call["hidden_states"]
        attended = attend.rule.run(attend, attention, call, _after_norm(first_norm, x, attend.project), x)
        x = attended[0] if type(attended) is tuple else attended
        x = transform.run(x, x, second_norm)
        if self.returns_cache and call.get("use_cache"):
            return x, attended[-1]
        return (x,) if self.in_tuple else x


def _after_norm(norm: Layer, x: Tensor, view: FusedView) -> Tensor:
    """view(norm(x)), in one call if both are plain."""
    operands = view.operands()
    x, joined_norm = join_norm(norm, x, operands)
    return view(x) if operands is None else linear(x, operands, None, None, joined_norm)


@dataclass(frozen=True)
class Decoder:
    """For the stack of `layers`, whose method `make_mask` turns a padding mask into a dense causal one."""

    make_mask: str = "_prepare_decoder_attention_mask"

    def plan(self, layer: Layer, plan: Plan) -> str:
        decline_if_parallel(layer)
        present(layer, ("layers",))
        if not hasattr(layer, self.make_mask):
            raise Declined(f"it has no {self.make_mask}")
        plan.replace(layer, forward=in_forward_scope, **{self.make_mask: _mask})
        return "rotary tables once per pass, no dense causal mask"


def _mask(
    stack: Layer, original: Callable[..., Tensor], /, attention_mask: Any, *args: Any, **kwargs: Any
) -> Any:
    build = partial(original, attention_mask, *args, **kwargs)
    only_causal = not (kwargs.get("sliding_window_size") or kwargs.get("or_mask_function"))
    only_padding = attention_mask is not None and attention_mask.ndim == 2
    if only_causal and only_padding and all(map(_takes_padding_mask, stack.layers)):
        return PaddingMask(attention_mask, build)
    return build()


def _takes_padding_mask(block: Layer) -> bool:
    return unhooked(block) is not None and type(unhooked(block._sub_layers["self_attn"])) is FusedAttention
