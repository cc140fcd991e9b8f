"""Rules for linears: plain ones, those with LoRA, and LM heads that are no Linear."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from dataclasses import dataclass, replace

from paddle import Tensor, nn

from paddle_fusion.core.tensors import needs_gradient
from paddle_fusion.integrations.form import Call, Declined, Form, Signature
from paddle_fusion.integrations.plan import Plan, decline_if_parallel
from paddle_fusion.integrations.probes import Probe, Rows
from paddle_fusion.nn import watched
from paddle_fusion.nn.model_linears import packed_weight, why_not_plain
from paddle_fusion.nn.packed import PackedLayer, operands_of
from paddle_fusion.ops.linear import Operands, linear
from paddle_fusion.ops.weight import row_major


def present(layer: nn.Layer, *choices: tuple[str, ...]) -> tuple[str, ...]:
    """The first choice of sublayer names that `layer` has."""
    for names in choices:
        if all(layer._sub_layers.get(name) is not None for name in names):
            return names
    raise Declined(f"it has no {' or '.join(', '.join(names) for names in choices)}")


def shape_of(layer: nn.Layer, projection: str) -> list[int]:
    """[in, out], which under an adapter is that of the largest weight."""
    shapes = [list(x.shape) for x in layer._sub_layers[projection].parameters() if x.ndim == 2]
    if not shapes:
        raise Declined(f"its {projection} has no matrix of weights")
    return max(shapes, key=lambda shape: shape[0] * shape[1])


@dataclass(frozen=True)
class Linear:
    gated: bool = False

    def plan(self, layer: nn.Layer, plan: Plan) -> str:
        weight, packed = layer._parameters["weight"], packed_weight(layer)
        weight_dtype = plan.weight_dtype or (packed and packed.weight_dtype)
        if weight not in plan.tied and "lora_A" in layer._parameters:
            description = plan.fuse(layer, [FusedLoRA()])
        elif reason := why_not_plain(layer):
            raise Declined(reason)
        else:
            description = "fused linear"
        plan.pack(layer, weight not in plan.tied, self.gated and not why_not_plain(layer))
        if weight in plan.tied:
            return f"{description}, on a shared weight that is not narrowed"
        return f"{description}, {weight_dtype} weights" if weight_dtype else description


@dataclass(frozen=True)
class FusedLoRA(Form):
    """x @ weight + bias + dropout(x) @ A @ B * scaling, whose last term may be merged or switched off."""

    description = "fused linear under LoRA"
    weights = ("weight", "bias", "lora_A", "lora_B")
    follows = ("merged", "disable_lora", "scaling", "lora_dropout", "name", "_packed", "operands", "settle")

    def probes(self, layer: nn.Layer, signature: Signature) -> Iterable[Probe]:
        rows = Rows((2, 3), layer._parameters["weight"].shape[0])
        off = [replace(rows, settings={(name,): True}) for name in self.follows[:2] if hasattr(layer, name)]
        return [replace(rows, settings={(name,): False for x in off for (name,) in x.settings}), *off]

    def kind(self, layer: nn.Layer, call: Call) -> Hashable:
        return vars(layer).get("merged", False), vars(layer).get("disable_lora", False)

    def run(self, layer: nn.Layer, call: Call) -> Tensor:
        x, adapted = call.x, None
        if self.kind(layer, call) == (False, False):
            dropped = layer.lora_dropout(x) if hasattr(layer, "lora_dropout") else x
            adapted = dropped @ layer.lora_A @ layer.lora_B * layer.scaling
        return linear(x, PackedLayer.operands(layer, "weight", "bias"), adapted)


@dataclass(frozen=True)
class FusedHead(Form):
    """x @ weight + bias, with the weight as [vocabulary, hidden] if `transposed`."""

    transposed: bool
    description = "fused linear"
    weights = ("weight", "bias")

    def probes(self, layer: nn.Layer, signature: Signature) -> Iterable[Probe]:
        return [Rows(shape, layer.weight.shape[self.transposed]) for shape in ((1, 4), (4,))]

    def operands(self, layer: nn.Layer) -> Operands:
        weight, bias = layer._parameters["weight"], layer._parameters.get("bias")
        if isinstance(weight, watched.WatchedParameter) and not needs_gradient(weight):
            watched.follow_writes(weight)
            return operands_of(weight.packed, bias)
        return (row_major(weight.T if self.transposed else weight),), (bias,)

    def accepts(self, layer: nn.Layer, call: Call) -> bool:
        return not (self.transposed and needs_gradient(layer.weight))

    def run(self, layer: nn.Layer, call: Call) -> Tensor:
        weight = layer._parameters["weight"]
        if self.transposed and not isinstance(weight, watched.WatchedParameter):
            y = call.x.matmul(weight, transpose_y=True)  # in a proof: turning the weight would take a second
            return y if (bias := layer._parameters.get("bias")) is None else y + bias
        return linear(call.x, self.operands(layer))


@dataclass(frozen=True)
class Head:
    """Its weight has to stay, since an embedding may share it, so a narrow one is a copy."""

    transposed: bool = False  # for a layer with no `transpose_y`

    def form(self, layer: nn.Layer) -> FusedHead:
        return FusedHead(bool(getattr(layer, "transpose_y", self.transposed)))

    def plan(self, layer: nn.Layer, plan: Plan) -> str:
        decline_if_parallel(layer)
        weight, transposed = layer.weight, self.form(layer).transposed
        packed = vars(weight).get("packed")
        if transposed and not (packed or plan.weight_dtype):
            raise Declined(
                "Paddle's matmul reads a [vocabulary, hidden] weight in place; ours needs a weight_dtype"
            )
        description = plan.fuse(layer, [FusedHead(transposed)])
        if plan.weight_dtype:
            values = watched.values_of(weight)
            packed = watched.PackedCopy(
                values.t() if transposed else values, plan.weight_dtype, plan.compute_dtype
            )
            packed.replaces_source, packed.transposed = False, transposed
            plan.copies.append((weight, packed))
        return f"{description}, on a {packed.weight_dtype} copy of the weight" if packed else description
