"""A patched model's decoder as a `DecoderSpec` and weights, which stay the model's own."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from paddle.nn import Layer

from paddle_fusion.core.tensors import dtype_name
from paddle_fusion.engine import DecoderSpec, DecoderWeights, Engine, LayerWeights
from paddle_fusion.integrations.forms.block import FusedBlock
from paddle_fusion.integrations.forms.experts import FusedExperts
from paddle_fusion.integrations.forms.form import Declined
from paddle_fusion.integrations.forms.linears import FusedHead
from paddle_fusion.integrations.forms.norms import FusedNorm
from paddle_fusion.integrations.generation.rehearsal import MAX_TOKENS, Rehearsal
from paddle_fusion.integrations.generation.stack import embedding_table, stack_path, sublayer
from paddle_fusion.integrations.overrides import is_hooked
from paddle_fusion.integrations.serving import FusedForward, fused_forward
from paddle_fusion.integrations.verify.case import Verified
from paddle_fusion.nn import FusedLinear
from paddle_fusion.nn.frozen import FrozenWeight
from paddle_fusion.nn.model_linears import merged_operands, why_not_plain
from paddle_fusion.nn.packed import weight_of
from paddle_fusion.ops.linear import GATED
from paddle_fusion.rotary.config import read_config


@dataclass(frozen=True)
class ModelDecoder:
    """It is read anew for each call, so it is never stale."""

    model: Layer
    path: str  # of the stack
    spec: DecoderSpec
    blocks: list[FusedBlock]
    norm: FusedNorm
    head: FusedHead | None  # None for a Linear

    @classmethod
    def read(
        cls,
        model: Layer,
        head: FusedHead | None,
        use_cache: bool = True,
        fused: Callable[[Layer], FusedForward | None] = fused_forward,
    ) -> ModelDecoder:
        """Raises `Declined` if the engine would not give the model's own answer."""
        path = stack_path(model)
        stack = sublayer(model, path)
        _require_plain_layers(model, path, head)
        *blocks, norm = (_fused_part(path, *part, fused) for part in _parts(stack))
        if not isinstance(norm.form, FusedNorm) or not all(isinstance(x.form, FusedBlock) for x in blocks):
            raise Declined(f"{path} is not pre-norm blocks and then a norm")
        try:
            rope = read_config(stack.config, "full_attention")
        except (AttributeError, TypeError, ValueError) as error:
            raise Declined(f"its rotary settings cannot be read: {error}") from error
        rehearsal = Rehearsal(model, path, blocks, rope)
        forms, windows = zip(*rehearsal.run(use_cache), strict=True)
        settings = [_settings_of(form, norm.form) for form in forms]
        if settings.count(settings[0]) != len(settings):
            raise Declined("its blocks differ from each other")
        spec = DecoderSpec(
            hidden_size=rehearsal.table.shape[1],
            max_length=rehearsal.max_length,
            rope=rope | {"interleaved": settings[0].pop("interleaved")},
            windows=windows,
            padding_id=rehearsal.padding_id,
            embedding_scale=rehearsal.embedding_scale,
            logit_softcap=rehearsal.logit_softcap,
            **settings[0],
        )
        return cls(model, path, spec, list(forms), norm.form, head)

    def engine(self, batch_size: int, cache_tokens: int = MAX_TOKENS) -> Engine:
        stack = sublayer(self.model, self.path)
        table = embedding_table(stack)
        layers = [_layer_weights(*block) for block in zip(stack.layers, self.blocks, strict=True)]
        head = self._head()
        if head.out_features > len(table):
            raise Declined("its head has more tokens than its embedding")
        weights = DecoderWeights(table, layers, self.norm.operands(stack.norm)[0], head)
        return Engine(self.spec, weights, batch_size=batch_size, cache_tokens=cache_tokens, dtype=table.dtype)

    def _head(self) -> FusedLinear:
        head = self.model.lm_head
        weight, bias = weight_of(head), head._parameters.get("bias")
        if self.head and self.head.transposed and not isinstance(weight, FrozenWeight):
            return FusedLinear(
                weight.detach().T, bias, weight_dtype=dtype_name(weight)
            )  # quicker than a copy
        return FusedLinear(weight, bias)


def _parts(stack: Layer) -> list[tuple[str, Layer]]:
    return [
        *((f"layers.{name}", block) for name, block in stack.layers.named_children()),
        ("norm", stack.norm),
    ]


def _fused_part(path: str, name: str, layer: Layer, fused: Callable[[Layer], Any]) -> Verified:
    if (forward := fused(layer)) is None or (verified := forward.verified(layer)) is None:
        raise Declined(f"{path}.{name} is not fused")
    return verified


def _require_plain_layers(model: Layer, path: str, head: FusedHead | None) -> None:
    """The engine would skip their hooks and adapters."""
    for name, layer in model.named_sublayers(include_self=True):
        inside = name == "lm_head" or f"{name}.".startswith(f"{path}.")
        if (inside or not name or path.startswith(f"{name}.")) and is_hooked(layer):
            raise Declined(f"{name or 'the model'} has a hook or a forward of its own")
        if inside and any("lora" in key for key in (*layer._parameters, type(layer).__name__.lower())):
            raise Declined(f"{name} has a LoRA adapter")
    if head is None and (reason := why_not_plain(model.lm_head)):
        raise Declined(f"lm_head is not fused: {reason}")


def _settings_of(block: FusedBlock, last_norm: FusedNorm) -> dict[str, Any]:
    attention = block.attention
    norms = *(x.form for x in block.norms.values()), attention.norm or block.attention_norm.form
    if len({x.eps for x in norms}) > 1 or {(x.centred, x.offset) for x in (*norms, last_norm)} != {
        (False, last_norm.offset)
    }:
        raise Declined("its norms are not RMSNorms of one kind")
    if block.mlp.activation not in GATED or attention.groups not in (1, attention.kv_heads):
        raise Declined("its blocks are of a kind that the engine lacks")
    return {
        "num_heads": attention.heads,
        "num_kv_heads": attention.kv_heads,
        "head_dim": attention.head_dim,
        "norm_eps": norms[0].eps,
        "last_norm_eps": last_norm.eps,
        "weight_offset": last_norm.offset,
        "scale": attention.scale,
        "grouped_qkv": attention.groups > 1,
        "interleaved": attention.rule.interleaved,
    }


def _layer_weights(block: Layer, form: FusedBlock) -> LayerWeights:
    attention, mlp = block._sub_layers[form.attention_name], block._sub_layers[form.mlp_name]
    projections, output = form.attention.inputs, form.attention.output
    parts: dict[str, Any] = {name: norm.operands(block).weight for name, norm in form.norms.items()}
    head_norms = form.attention.head_norms(attention)
    parts |= {name: head_norms.get(name) for name in ("q_norm", "k_norm")}
    dense: Any = form.mlp
    if isinstance(dense, FusedExperts):
        parts["moe"] = dense.mixture(mlp)
        mlp, dense = mlp._sub_layers.get(dense.shared_name), dense.shared
    if dense:
        gate_up, down = dense.linears(mlp)
        parts |= {"gate_up": _sharing(gate_up, dense.activation), "down": _sharing(down)}
    qkv, out = (_sharing([attention._sub_layers[x] for x in names]) for names in (projections, [output]))
    return LayerWeights(qkv=qkv, out=out, **parts)


def _sharing(linears: list[Layer], activation: str | None = None) -> FusedLinear:
    if merged_operands(linears, activation) is None:
        raise Declined("one of its projections is not a plain Linear")
    return FusedLinear.from_linear(*linears, activation=activation)
