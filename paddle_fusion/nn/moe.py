"""`FusedMoE`: a mixture-of-experts layer whose experts are gated MLPs."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

import paddle
from paddle import Tensor

from paddle_fusion.core import checks
from paddle_fusion.core.precision import narrow, widen
from paddle_fusion.core.stock_layers import LayerList
from paddle_fusion.nn.frozen import as_parameter
from paddle_fusion.nn.linear import FusedLinear
from paddle_fusion.nn.packed import dtypes_named
from paddle_fusion.ops.linear import GATED
from paddle_fusion.ops.moe import Expert, Routing, mix_experts, route

GateUp: TypeAlias = Tensor | Sequence[Tensor]  # [hidden, 2 * width], or (gate, up)


class FusedMoE(paddle.nn.Layer):
    """The sum over each token's `top_k` experts of weight * down(activation(gate_up(x))), plus `shared`'s.

    `router` is [hidden, experts]. `gate_up` and `down` have an entry for each expert, as `FusedLinear` takes
    them; they may be stacked tensors, or generators. `shared` is one more (gate_up, down), for every token.
    `bias` and the `routing` options are those of `moe_route`, and the dtypes are `FusedLinear`'s. The router
    is never rounded.
    """

    def __init__(
        self,
        router: Tensor,
        gate_up: Iterable[GateUp],
        down: Iterable[Tensor],
        top_k: int,
        *,
        shared: tuple[GateUp, Tensor] | None = None,
        bias: Tensor | None = None,
        activation: str = "swiglu",
        weight_dtype: str | None = None,
        compute_dtype: str | None = None,
        **routing: object,
    ) -> None:
        super().__init__()
        self.weight_dtype, self.compute_dtype = dtypes_named(weight_dtype, compute_dtype)
        self.activation = checks.lowered(activation)
        checks.choice("activation", self.activation, GATED)
        checks.tensor("router", router, ranks=(2,))
        hidden, count = router.shape
        self.routing = Routing(top_k, **{name: checks.lowered(x) for name, x in routing.items()})
        self.routing.check(count)
        checks.per_channel("bias", bias, count)
        self.register_buffer("bias", None if bias is None else bias.detach())

        def layer(weights: GateUp, activation: str | None = None) -> FusedLinear:
            own = weights if self.weight_dtype else paddle.utils.map_structure(_on_its_memory, weights)
            return FusedLinear(
                own, weight_dtype=weight_dtype, compute_dtype=compute_dtype, activation=activation
            )

        self.router = FusedLinear(router, weight_dtype=self.weight_dtype and "float32")
        self.gate_up = LayerList([layer(x, activation=self.activation) for x in gate_up])
        self.down = LayerList([layer(x) for x in down])
        if not len(self.gate_up) == len(self.down) == count:
            raise ValueError(
                f"gate_up has {len(self.gate_up)} experts and down {len(self.down)}; expected the "
                f"router's {count}"
            )
        self.shared = LayerList(shared and [layer(shared[0], activation=self.activation), layer(shared[1])])
        experts = {f"expert {i}": pair for i, pair in enumerate(zip(self.gate_up, self.down, strict=True))}
        for name, (first, second) in (experts | ({"shared": self.shared} if shared else {})).items():
            widths = first.in_features, first.out_features, second.in_features, second.out_features
            if widths != (hidden, *[first.out_features] * 2, hidden):
                raise ValueError(
                    f"{name} maps {widths[0]} channels to {widths[1]}, and {widths[2]} to {widths[3]}; "
                    f"expected {hidden} at both ends, and one width between"
                )
        self.training = self.weight_dtype is None

    def forward(self, x: Tensor, residual: Tensor | None = None, *, return_logits: bool = False) -> Any:
        """With `return_logits`, also the router's, in float32, from which a balancing loss is made."""
        checks.tensor("x", x)
        wide = widen(x) if x.dtype != paddle.float32 else x
        logits = self.router(wide)
        weights, chosen = route(logits, self.bias, self.routing)
        if len(self.shared):
            residual = self.shared[0](wide, residual, then=self.shared[1])
        trained = len(self.down) if self.weight_dtype is None and paddle.is_grad_enabled() else 0
        y = mix_experts(wide, weights, chosen, self._expert, self.activation, residual, trained)
        y = y if wide is x else narrow(y, x)
        return (y, logits) if return_logits else y

    def _expert(self, index: int) -> Expert:
        layers, name = self._sub_layers, str(index)  # past Layer.__getattr__ and LayerList, which are slow
        return layers["gate_up"]._sub_layers[name].operands(), layers["down"]._sub_layers[name].operands()

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value}" for name, value in self.routing._asdict().items())


def _on_its_memory(x: Tensor) -> Tensor:
    """A slice of a trainable stack becomes a parameter, which trains that slice."""
    is_slice = isinstance(x, Tensor) and not (x.stop_gradient or x.is_leaf)
    return as_parameter(x, True) if is_slice and x.is_contiguous() else x
