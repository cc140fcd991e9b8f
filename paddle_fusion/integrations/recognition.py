"""Picks a layer's patching rule from its structure. The rule only selects which fused forms to verify."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from paddle import Tensor, nn
from paddle.nn.functional import embedding

from paddle_fusion.core.stock_layers import Conv2D, Conv3D, LayerNorm
from paddle_fusion.integrations.forms import tables
from paddle_fusion.integrations.forms.attention_rules import PROJECTIONS, DecoderAttention, fuse_attention
from paddle_fusion.integrations.forms.block import DecoderBlock
from paddle_fusion.integrations.forms.experts import AnyExperts, is_mixture
from paddle_fusion.integrations.forms.form import Call, Declined, Form, forwards_parameters, setting
from paddle_fusion.integrations.forms.masks import Decoder
from paddle_fusion.integrations.forms.mlp import activation_forms, mlp_forms
from paddle_fusion.integrations.forms.norms import norm_forms
from paddle_fusion.integrations.forms.vision import PatchConvolution
from paddle_fusion.integrations.plan import Plan, Rule
from paddle_fusion.nn.instance_method import models_code

_POSITIONS = ("position_embeddings", "rope_emb", "rotary_pos_emb", "rotary_emb", "rope", "cos_sin")
_MASK_MAKERS = (
    "_prepare_decoder_attention_mask",
    "_update_causal_mask",
    "_prepare_4d_causal_attention_mask_with_cache_position",
)


def _readers(layer: nn.Layer) -> list[tuple[tables.TableReader, bool]]:
    """Each reader of tables, and whether it is for adjacent pairs."""
    halves: list[tables.TableReader] = [tables.as_given, tables.unchanged]
    halves += [*tables.by_section(layer), tables.from_angles]
    pairs = tables.for_adjacent_pairs, tables.unchanged, tables.for_some_adjacent_pairs
    return [*((x, False) for x in halves), *((x, True) for x in pairs)]


@dataclass(frozen=True)
class AnyOf:
    forms: Sequence[Form]

    def plan(self, layer: nn.Layer, plan: Plan) -> str:
        return plan.fuse(layer, self.forms)


class _OwnTables(DecoderAttention):
    """The layer's `rotary_emb(x, position_ids)` gives its tables."""

    def own_tables(self, layer: nn.Layer, call: Call, qkv: Tensor) -> tables.Tables:
        return models_code(layer.rotary_emb)(qkv, call["position_ids"])


class _OwnRows(DecoderAttention):
    """Its `rotary_emb(x, seq_len)` gives a row for each key."""

    caches = (None,)

    def _keys(self, layer: nn.Layer, call: Call) -> int:
        past = self.past(layer, call)
        return call.x.shape[-2] + (0 if past is None else past[0].shape[self.cache_layout.index("s")])

    def accepts(self, layer: nn.Layer, call: Call) -> bool:
        if not isinstance(ids := call.get("position_ids"), Tensor):
            return ids is None
        # A negative id counts from the end of the table, which plain code may have cut short first.
        return int(ids.max()) < self._keys(layer, call) and (call.is_known or int(ids.min()) >= 0)

    def own_tables(self, layer: nn.Layer, call: Call, qkv: Tensor) -> tables.Tables:
        return layer.rotary_emb(qkv, seq_len=self._keys(layer, call))

    def at_positions(self, tables: tables.Source, call: Call) -> list[Tensor]:
        rows = [x.flatten(0, -2) for x in tables]
        ids = call["position_ids"] % len(rows[0])  # -1, for padding, is the last row
        return [embedding(ids, x) for x in rows]


@dataclass(frozen=True)
class AnyAttention:
    base: type[DecoderAttention] = DecoderAttention

    def plan(self, layer: nn.Layer, plan: Plan) -> str:
        taken = [x.name for x in forwards_parameters(layer)]
        positions, bases = next((x for x in _POSITIONS if x in taken), _POSITIONS[0]), [self.base]
        if positions not in taken and "rotary_emb" in layer._sub_layers:
            positions, bases = "position_ids", [_OwnTables, _OwnRows]
        rules = [
            base(positions, *x, layout)
            for base in bases
            for x in _readers(layer)
            for layout in ("bhsd", "bshd")
        ]
        cached = ", in-place KV cache" * any("past" in name or "cache" in name for name in taken)
        return fuse_attention(layer, plan, [form for rule in rules for form in rule.forms(layer)]) + cached


def is_attention(layer: nn.Layer) -> bool:
    return any(layer._sub_layers.keys() >= set(names) for names in PROJECTIONS)


def recognise(layer: nn.Layer, attention: AnyAttention) -> Rule | None:
    """Paddle's own layers are taken up only inside one that is recognised: see `recognise_part`."""
    if type(layer).__module__.startswith("paddle.nn.") or not callable(type(layer).forward):
        return None
    if is_attention(layer):
        return attention
    if is_mixture(layer):
        return AnyExperts()
    attentions = [
        x
        for x in nn.Layer.children(layer)
        if is_attention(x) and not any(p is not None for p in x._parameters.values())
    ]
    if attentions and sum(bool(norm_forms(x)) for x in nn.Layer.children(layer)) > 1:
        return DecoderBlock()
    if "layers" in layer._sub_layers and (name := next((x for x in _MASK_MAKERS if setting(layer, x)), None)):
        return Decoder(name)
    try:
        forms = norm_forms(layer) or mlp_forms(layer)
    except Declined:
        return None
    return AnyOf(forms) if forms else None


def recognise_part(layer: nn.Layer) -> Rule | None:
    forms = norm_forms(layer) if type(layer) is LayerNorm else activation_forms(layer)
    if type(layer) in (Conv2D, Conv3D) and list(layer._stride) == list(layer._kernel_size) != [1, 1]:
        forms = [PatchConvolution()]
    return AnyOf(forms) if forms else None
