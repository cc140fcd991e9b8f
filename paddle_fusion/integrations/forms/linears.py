"""Patching rules for linear layers: plain ones, LoRA layers, and LM heads that are not an `nn.Linear`."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, replace

from paddle import Tensor, nn

from paddle_fusion.core.call_graph import has_stock_forward
from paddle_fusion.core.origins import package_of
from paddle_fusion.core.stock_layers import Dropout, Embedding
from paddle_fusion.core.used_operations import replaced_operation
from paddle_fusion.integrations.forms.form import Call, Declined, Form, Signature
from paddle_fusion.integrations.overrides import is_hooked
from paddle_fusion.integrations.plan import Plan, decline_if_parallel
from paddle_fusion.integrations.serving import fused_forward
from paddle_fusion.integrations.verify.probes import Probe, Rows
from paddle_fusion.integrations.verify.twin import matrix_shape
from paddle_fusion.nn.frozen import FrozenWeight
from paddle_fusion.nn.model_linears import mixes_dtypes, why_not_plain, why_unusual
from paddle_fusion.nn.packed import bias_of, frozen_weights, operands_of, thaw, weight_of
from paddle_fusion.ops.linear import linear

_HOLDS_UPDATE = "holds_lora_update"  # marks a parameter into which LoRA was merged after it had been packed


def present(layer: nn.Layer, *choices: tuple[str, ...]) -> tuple[str, ...]:
    """The first choice of sublayer names that `layer` has."""
    for names in choices:
        if all(layer._sub_layers.get(name) is not None for name in names):
            return names
    raise Declined(f"it has no {' or '.join(', '.join(names) for names in choices)}")


def shape_of(layer: nn.Layer, projection: str) -> list[int]:
    (name,) = present(layer, (projection,))
    return matrix_shape(layer._sub_layers[name])


def has_lora(layer: nn.Layer) -> bool:
    return "lora_A" in layer._parameters


def are_accounted_for(layer: nn.Layer, names: Iterable[str], call: Call) -> bool:
    """Whether these projections are plain Linears or known LoRA. Any other may give any shape or dtype."""
    for name in names:
        projection = layer._sub_layers[name]
        if why_unusual(projection):
            call.are_plain, fused = False, fused_forward(projection)
            if fused is None or is_hooked(projection) or fused.verified(projection) is None:
                return False
        if mixes_dtypes(projection, call.x):
            return False
    return True


@dataclass(frozen=True)
class AnyLinear:
    gated: bool = False  # its output is [gate | up]
    is_read: bool = False  # code that is not accounted for reads its weight

    def plan(self, layer: nn.Layer, plan: Plan) -> str:
        is_tied = bool(plan.sharers(layer))
        if not is_tied and has_lora(layer):
            description = plan.fuse(layer, [FusedLoRA()])
            plan.replace(
                layer, **{name: _merge_unrounded for name in ("merge", "unmerge") if hasattr(layer, name)}
            )
        elif reason := why_not_plain(layer):
            raise Declined(reason)
        elif replaced := replaced_operation():
            raise Declined(f"Paddle's {replaced} has been replaced")
        else:
            description = "fused linear"
            plan.linears.append(layer)
        if self.is_read and not frozen_weights(layer):
            return description + ", not packed: its parent reads the weight" * bool(plan.weight_dtype)
        if is_tied:
            return f"{description}, on a shared weight that is not packed"
        if plan.weight_dtype and hasattr(weight_of(layer), _HOLDS_UPDATE):
            return f"{description}, not packed again: rounding would erase the LoRA update merged into it"
        return description + plan.pack(layer, gated=self.gated and not why_not_plain(layer))


def _merge_unrounded(layer: nn.Layer, merge: Callable[[], None]) -> None:
    """An update is mostly below half a step of the packed values, so the sum has to be in full precision."""
    if frozen_weights(layer):
        thaw([layer])
        setattr(layer.weight, _HOLDS_UPDATE, True)
    merge()


@dataclass(frozen=True)
class FusedLoRA(Form):
    """x @ weight + bias + dropout(x) @ A @ B * scaling, whose last term may be merged or switched off."""

    description = "fused linear under LoRA"
    is_projection = True
    members = ("weight", "bias", "lora_A", "lora_B")
    live = ("merged", "disable_lora", "scaling", "lora_dropout", "name")

    def probes(self, layer: nn.Layer, signature: Signature) -> Iterable[Probe]:
        rows = Rows((2, 3), weight_of(layer).shape[0])
        off = [replace(rows, settings={name: True}) for name in self.live[:2] if hasattr(layer, name)]
        return [replace(rows, settings={name: False for x in off for name in x.settings}), *off]

    def kind(self, layer: nn.Layer, call: Call) -> Hashable:
        return None  # every probe must match

    def accepts(self, layer: nn.Layer, call: Call) -> bool:
        return not mixes_dtypes(layer, call.x)

    def run(self, layer: nn.Layer, call: Call) -> Tensor:
        if getattr(layer, "disable_lora", False) or getattr(layer, "merged", False):
            return linear(call.x, operands_of(layer))
        if _may_write_to_its_input(layer.lora_dropout):
            return linear(call.x, operands_of(layer)) + _adapted(layer, call.x)
        return linear(call.x, operands_of(layer), _adapted(layer, call.x))


def _adapted(layer: nn.Layer, x: Tensor) -> Tensor:
    return layer.lora_dropout(x) @ layer.lora_A @ layer.lora_B * layer.scaling


def _may_write_to_its_input(dropout: object) -> bool:
    if type(dropout) is Dropout:
        is_stock = has_stock_forward(Dropout) and not is_hooked(dropout)
        return bool(getattr(dropout, "inplace", False)) or not is_stock
    return isinstance(dropout, nn.Layer) or package_of(dropout) != "paddleformers"  # its `lambda x: x`


@dataclass(frozen=True)
class FusedHead(Form):
    """x @ weight + bias, with the weight as [vocabulary, hidden] if `transposed`."""

    transposed: bool
    description = "fused linear"
    members = ("weight", "bias")
    arguments = ("tensor_parallel_output",)  # a head that is not split has nothing to gather

    def probes(self, layer: nn.Layer, signature: Signature) -> Iterable[Probe]:
        return [Rows(shape, layer.weight.shape[self.transposed]) for shape in ((1, 4), (4,))]

    def accepts(self, layer: nn.Layer, call: Call) -> bool:
        return not mixes_dtypes(layer, call.x)

    def run(self, layer: nn.Layer, call: Call) -> Tensor:
        if self.transposed and not isinstance(layer.weight, FrozenWeight):
            y = call.x.matmul(layer.weight, transpose_y=True)  # transposing the weight would take a second
            return y if (bias := bias_of(layer)) is None else y + bias
        return linear(call.x, operands_of(layer))


@dataclass(frozen=True)
class Head:
    """An embedding that shares its weight is frozen with it, and goes on reading the unrounded values."""

    transposed: bool = False  # for a layer with no `transpose_y`

    def form(self, layer: nn.Layer) -> FusedHead:
        return FusedHead(bool(getattr(layer, "transpose_y", self.transposed)))

    def plan(self, layer: nn.Layer, plan: Plan) -> str:
        decline_if_parallel(layer)
        form = self.form(layer)
        can_pack = all(isinstance(x, Embedding) and not is_hooked(x) for x in plan.sharers(layer))
        if form.transposed and not (frozen_weights(layer) or (can_pack and plan.weight_dtype)):
            raise Declined(
                "Paddle's matmul reads a [vocabulary, hidden] weight in place; ours needs it packed"
            )
        return plan.fuse(layer, [form]) + (plan.pack(layer, transposed=form.transposed) if can_pack else "")
