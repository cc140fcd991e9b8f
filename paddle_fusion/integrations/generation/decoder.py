"""Builds a `DecoderSpec` and `DecoderWeights` from a known library model, sharing the model's weights.

The assumptions made here about the libraries come from reading the classes that verify/known.json records.
Each setting is read from where their code reads it, which is often the layer and not its config.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np
import paddle
from paddle import Tensor, nn
from paddle.base.framework import EagerParamBase

from paddle_fusion.core.origins import package_of
from paddle_fusion.core.stock_layers import Embedding, Linear
from paddle_fusion.core.tensors import dtype_name
from paddle_fusion.engine import DecoderSpec, DecoderWeights, LayerWeights
from paddle_fusion.integrations.forms import tables
from paddle_fusion.integrations.forms.block import FusedBlock
from paddle_fusion.integrations.forms.experts import ROUTERS, FusedExperts
from paddle_fusion.integrations.forms.form import Declined
from paddle_fusion.integrations.forms.mlp import FusedMLP
from paddle_fusion.integrations.forms.norms import FusedNorm
from paddle_fusion.integrations.generation.path import Path
from paddle_fusion.integrations.overrides import is_hooked
from paddle_fusion.integrations.plan import decline_if_parallel
from paddle_fusion.integrations.serving import FusedForward, fused_forward
from paddle_fusion.integrations.verify.case import Proof
from paddle_fusion.integrations.verify.probes import Tokens
from paddle_fusion.native.framework import ONLY_CPU_EXISTS
from paddle_fusion.nn import FusedLinear
from paddle_fusion.nn.conversions import paddle_would_convert
from paddle_fusion.nn.frozen import FrozenWeight
from paddle_fusion.nn.model_linears import bias_promotes, merged_operands, mixes_dtypes, why_not_plain
from paddle_fusion.nn.packed import bias_of, frozen_weights, weight_of, weights_in
from paddle_fusion.ops.linear import GATED
from paddle_fusion.rotary.config import read_config
from paddle_fusion.rotary.embedding import RotaryEmbedding

T = TypeVar("T")

MAX_TOKENS = 32768  # in a prompt and its answer, and in the cache
Fused = Callable[[nn.Layer], FusedForward | None]


class _Shape(NamedTuple):
    """What all blocks must share, on every kind of call."""

    num_heads: int
    num_kv_heads: int
    head_dim: int
    norm_eps: float
    scale: float
    grouped_qkv: bool
    interleaved: bool


@dataclass(frozen=True)
class ModelDecoder:
    """It is read for each call, since weights, hooks and the values in buffers have no guards."""

    path: Path
    spec: DecoderSpec
    blocks: list[FusedBlock]
    norm: FusedNorm

    @classmethod
    def read(cls, path: Path, length: int, fused: Fused = fused_forward) -> ModelDecoder:
        """Raises `Declined` if the engine would not give the model's own answer, up to `length` tokens."""
        model, stack, table = path.outer[""], path.stack, _embedding_table(path.stack)
        _require_plain_layers(path)
        _require_plain_settings(path)
        proofs, norm = block_proofs(path, fused), known_proof(f"{path.name}.norm", stack.norm, fused).form
        if not isinstance(norm, FusedNorm):
            raise Declined(f"{path.name} does not end in a norm")
        if (gain := norm.operands(stack.norm).weight).shape != table.shape[1:]:
            raise Declined(f"{path.name}.norm does not have a weight for each channel")
        if gain.dtype != table.dtype:  # the engine computes in the table's
            raise Declined("its embedding and its norms differ in dtype")
        if not ONLY_CPU_EXISTS and paddle_would_convert(table, _weights(path)):
            raise Declined("its weights are on several devices, or auto_cast changes its dtypes")
        if not ONLY_CPU_EXISTS and any(mixes_dtypes(x, table) for x in _projections(path)):
            raise Declined("its embedding and its projections differ in dtype")
        distinct = {id(proof): proof for proof in proofs}.values()
        shapes = {shape for proof in distinct for shape in _shapes(stack, proof, norm)}
        if len(shapes) != 1:
            raise Declined("its blocks differ from each other, or from call to call")
        slots = [
            getattr(x._sub_layers[y.form.attention_name], "layer_idx", None)
            for x, y in zip(stack.layers, proofs, strict=True)
        ]
        if package_of(type(stack)) == "paddleformers" and set(slots) != set(range(len(slots))):
            raise Declined("its blocks do not each have their own entry in the library's cache")
        for block, form in zip(stack.layers, (proof.form for proof in proofs), strict=True):
            mlp = block._sub_layers[form.mlp_name]
            if isinstance(form.mlp, FusedExperts) and not form.mlp.routes_to_every_expert(mlp):
                raise Declined("its router does not have one output for each expert")
        shape = shapes.pop()._asdict()
        rope = _rope(path, proofs, length) | {"interleaved": shape.pop("interleaved")}
        is_scaled = type(stack.embed_tokens).__name__ == "Gemma3TextScaledWordEmbedding"
        scale = stack.embed_tokens.embed_scale if is_scaled else None
        padding_id = stack.embed_tokens._padding_idx
        is_gemma = type(model).__name__ == "Gemma3ForCausalLM"
        try:
            spec = DecoderSpec(
                hidden_size=table.shape[1],
                max_length=MAX_TOKENS,
                rope=rope,
                windows=[_window(path, block) for block in stack.layers],
                padding_id=None if padding_id is None else padding_id % len(table),
                embedding_scale=1.0 if scale is None else scale.astype(table.dtype).astype("float32").item(),
                logit_softcap=model.config.final_logit_softcapping if is_gemma else None,
                last_norm_eps=norm.eps,
                weight_offset=norm.offset,
                **shape,
            )
        except ValueError as error:
            raise Declined(str(error)) from error
        return cls(path, spec, [proof.form for proof in proofs], norm)

    def parameters(self) -> list[Tensor | FrozenWeight]:
        """The model's own objects, to tell later whether one has been replaced."""
        return _weights(self.path)

    def weights(self) -> DecoderWeights:
        stack, layer = self.path.stack, self.path.outer["lm_head"]
        table, weight, bias = _embedding_table(stack), _detached(weight_of(layer)), _detached(bias_of(layer))
        layers = [_layer_weights(*block) for block in zip(stack.layers, self.blocks, strict=True)]
        is_transposed = self.path.setting(layer, "transpose_y", type(layer).__name__ == "LMHead")
        if not is_transposed or isinstance(weight, FrozenWeight):
            head = FusedLinear(weight, bias)
        elif weight.dtype == paddle.float64:  # which has no packed form
            head = FusedLinear(weight.detach().T.contiguous(), bias)
        else:  # packing is quicker than a copy
            head = FusedLinear(weight.detach().T, bias, weight_dtype=dtype_name(weight))
        if head.out_features > len(table):
            raise Declined("its head has more tokens than its embedding")
        return DecoderWeights(table, layers, self.norm.operands(stack.norm).weight, head)


def _weights(path: Path) -> list[Tensor | FrozenWeight]:
    return [x for layer in (path.stack, path.outer["lm_head"]) for x in weights_in(layer).values()]


def _projections(path: Path) -> list[nn.Layer]:
    """Without the routers, which are computed in float32 whatever their dtype."""
    linears = ((name, x) for name, x in path.stack.named_sublayers() if isinstance(x, Linear))
    return [path.outer["lm_head"], *(x for name, x in linears if name.rpartition(".")[2] not in ROUTERS)]


def block_proofs(path: Path, fused: Fused = fused_forward) -> list[Proof]:
    blocks = enumerate(path.stack.layers)
    proofs = [known_proof(f"{path.name}.layers.{index}", block, fused) for index, block in blocks]
    if not proofs or not all(isinstance(x.form, FusedBlock) for x in proofs):
        raise Declined(f"{path.name}.layers are not pre-norm blocks")
    return proofs


def known_proof(name: str, layer: nn.Layer, fused: Fused = fused_forward) -> Proof:
    if (forward := fused(layer)) is None or (verified := forward.verified(layer)) is None:
        raise Declined(f"{name} is not fused")
    if not verified.proof.is_known:
        raise Declined(f"{name} is not known code")
    return verified.proof


def _embedding_table(stack: nn.Layer) -> Tensor:
    if not isinstance(stack.embed_tokens, Embedding):
        raise Declined("its embed_tokens is not an Embedding")
    tied = frozen_weights(stack.embed_tokens).get("weight")
    return stack.embed_tokens.weight.detach() if tied is None else tied.for_reading()


def has_plain_head(path: Path) -> bool:
    head = path.outer["lm_head"]
    if isinstance(head, Linear):
        return not why_not_plain(head)
    if type(head).__name__ == "LMHead":  # PaddleFormers', which may leave the product to the loss
        return _has_a_plain_bias(head) and not head.config.get("use_fused_head_and_loss_fn", False)
    return type(head).__name__ == "Qwen2LMHead" and bias_of(head) is None  # its forward would add none


def _has_a_plain_bias(head: nn.Layer) -> bool:
    """None, or one value for each token. Paddle would also broadcast a bias, or promote to its dtype."""
    weight, bias = weight_of(head), bias_of(head)
    if getattr(head, "bias", None) is not bias:  # such as a number
        return False
    if bias is None:
        return True
    return not bias_promotes(weight, bias) and bias.shape in ([size] for size in weight.shape)


def _require_plain_layers(path: Path) -> None:
    """The engine would skip their hooks and adapters."""
    for name, layer in (*path.outer.items(), *path.stack.named_sublayers(path.name)):
        if is_hooked(layer):
            raise Declined(f"{name or 'the model'} has a hook or a forward of its own")
        if "lora_A" in layer._parameters:
            raise Declined(f"{name} has a LoRA adapter")
    if not has_plain_head(path):
        raise Declined("lm_head is not a plain linear layer")


def _require_plain_settings(path: Path) -> None:
    stack, config = path.stack, path.stack.config
    decline_if_parallel(stack)
    decline_if_parallel(path.outer["lm_head"])
    lacking = {
        "is_encoder_decoder": path.outer[""].config.is_encoder_decoder,
        "an embedding's max_norm": getattr(stack.embed_tokens, "_max_norm", None),
        "a num_hidden_layers that is not its number of blocks": config.num_hidden_layers != len(stack.layers),
        "apply_rope_fusion": getattr(config, "apply_rope_fusion", False),  # the blocks then get no tables
        # With this, PaddleX's Qwen2 unmasks the padding once it decodes.
        "use_flash_attention": type(stack).__name__ == "Qwen2Model"
        and package_of(type(stack)) == "paddlex"
        and config.use_flash_attention,
    }
    for name in filter(lacking.get, lacking):
        raise Declined(f"the engine does not support {name}")


def _shapes(stack: nn.Layer, proof: Proof, last_norm: FusedNorm) -> set[_Shape]:
    """A stack gives its blocks a dense mask. PaddleFormers' gives none if it can, unless it is "eager"."""
    forms = [
        (x.mask, form) for x, form in proof.probes if isinstance(x, Tokens) and isinstance(form, FusedBlock)
    ]
    masked, unmasked = ({id(x): x for mask, x in forms if mask == kind} for kind in ("dense", None))
    if package_of(type(stack)) != "paddleformers" or stack.config._attn_implementation == "eager":
        unmasked = {}
    elif not unmasked or not all(form.attention.causal for form in unmasked.values()):
        raise Declined("its blocks are not fused as causal attention where they get no mask")
    if not masked:
        raise Declined("its blocks are not fused where they get a mask")
    return {_shape(form, last_norm) for form in (masked | unmasked).values()}


def _shape(block: FusedBlock, last_norm: FusedNorm) -> _Shape:
    attention = block.attention
    norms = *(x.form for x in block.norms.values()), attention.norm or block.attention_norm.form
    kinds = {(x.centred, x.offset) for x in (*norms, last_norm)}
    if len({x.eps for x in norms}) > 1 or kinds != {(False, last_norm.offset)}:
        raise Declined("its norms are not RMSNorms of one kind")
    gates_shared = isinstance(block.mlp, FusedExperts) and block.mlp.gates_shared
    if gates_shared or block.mlp.activation not in GATED or attention.groups not in (1, attention.kv_heads):
        raise Declined("its blocks are of a kind that the engine does not support")
    sizes = attention.heads, attention.kv_heads, attention.head_dim
    scale = attention.head_dim**-0.5 if attention.scale is None else attention.scale
    return _Shape(
        *sizes, norms[0].eps, float(np.float32(scale)), attention.groups > 1, attention.rule.interleaved
    )


def _window(path: Path, block: nn.Layer) -> int | None:
    has_one_mask = type(path.stack).__name__ == "Qwen3MoeModel"  # for all its blocks, whatever their type
    slides = path.setting(path.stack, "has_sliding_layers", False) and (
        has_one_mask or getattr(block, "attention_type", None) == "sliding_attention"
    )
    size = (path.stack.config.sliding_window or 0) if slides else 0
    return size - 1 if size > 0 else None


def _rope(path: Path, proofs: list[Proof], length: int) -> dict[str, Any]:
    """The config's settings, provided that every rotary layer holds what they describe."""
    try:
        rope = read_config(path.stack.config, "full_attention")
        ours = RotaryEmbedding(**rope)
    except (TypeError, ValueError) as error:
        raise Declined(f"its rotary settings cannot be read: {error}") from error
    axes = {name: x for name, x in rope["scaling"].items() if name.startswith("mrope") and x}
    if len(axes.get("mrope_section", "thw")) != 3:  # the libraries' section i takes axis i % 3
        raise Declined("its mrope_section does not have one entry for each of three axes")
    rotaries = set()
    for block, proof in zip(path.stack.layers, proofs, strict=True):
        attention = block._sub_layers[proof.form.attention_name]
        holder = attention if proof.form.positions == "position_ids" else path.stack
        rotaries.add(rotary := holder._sub_layers.get("rotary_emb"))
        readers = [form.attention.rule.tables for _, form in proof.probes if isinstance(form, FusedBlock)]
        in_attention = (x.sections for x in readers if isinstance(x, tables.BySection))
        sections = next(in_attention, path.setting(rotary, "mrope_section", None))
        held = {
            "mrope_section": list(sections or ()),
            "mrope_interleaved": bool(path.setting(rotary, "apply_interleaved_mrope", None)),
        }
        if {name: x for name, x in held.items() if x} != axes:
            raise Declined("its axes of position are not those that its config describes")
    _require_tables(path, list(rotaries), ours, length)
    return rope


def _require_tables(path: Path, rotaries: list[nn.Layer], ours: RotaryEmbedding, length: int) -> None:
    """Each gives cos and sin of position * inv_freq, times attention_scaling. PaddleX's Qwen2 keeps them."""
    kinds = {getattr(x, "rope_type", "") for x in rotaries}
    if ours.depends_on_length or any("dynamic" in kind or kind == "longrope" for kind in kinds):
        raise Declined("its rotary frequencies depend on the longest sequence of a batch")
    frequencies, magnitude = ours._spectrum.frequencies, ours._spectrum.magnitude
    kept = [x for x in rotaries if type(x).__name__ == "Qwen2RotaryEmbedding" and hasattr(x, "cos_cached")]
    computing = [x for x in rotaries if x not in kept or length > x.max_seq_len_cached]
    same = all(abs(path.setting(x, "attention_scaling", 1.0) / magnitude - 1) < 1e-6 for x in rotaries)
    same &= all(_holds(getattr(x, "inv_freq", None), frequencies, 5e-6 * frequencies) for x in computing)
    if kept:
        count = min(length, *(x.max_seq_len_cached for x in kept))
        angles = np.outer(np.arange(count), np.tile(frequencies, 2))[None, :, None]
        error = (1e-6 * (1 + angles) + paddle.finfo(kept[0].cos_cached.dtype).eps).astype("float32")
        for name, values in (("cos_cached", np.cos(angles)), ("sin_cached", np.sin(angles))):
            values = values.astype("float32")
            same &= all(_holds(getattr(x, name)[:, :count].clone(), values, error) for x in kept)
    if not same:
        raise Declined("its rotary tables are not those that its config describes")


def _holds(x: Tensor | None, values: np.ndarray, error: np.ndarray) -> bool:
    if x is None or tuple(x.shape) != values.shape:
        return False
    return bool((np.abs(x.astype("float32").numpy() - values) <= error).all())


def _layer_weights(block: nn.Layer, form: FusedBlock) -> LayerWeights:
    attention, mlp = block._sub_layers[form.attention_name], block._sub_layers[form.mlp_name]
    projections, output = form.attention.inputs, form.attention.output
    parts: dict[str, Any] = {name: norm.operands(block).weight for name, norm in form.norms.items()}
    head_norms = form.attention.head_norms(attention)
    parts |= {name: head_norms.get(name) for name in ("q_norm", "k_norm")}
    dense: FusedMLP | FusedExperts | None = form.mlp
    if isinstance(dense, FusedExperts):
        parts["moe"] = dense.mixture(mlp)
        mlp, dense = mlp._sub_layers.get(dense.shared_name), dense.shared
    if dense:
        gate_up, down = dense.linears(mlp)
        parts |= {"gate_up": _sharing(gate_up, dense.activation), "down": _sharing(down)}
    qkv, out = (_sharing([attention._sub_layers[x] for x in names]) for names in (projections, [output]))
    return LayerWeights(qkv=qkv, out=out, **parts)


def _sharing(linears: list[nn.Layer], activation: str | None = None) -> FusedLinear:
    if merged_operands(linears, activation) is None:
        raise Declined("one of its projections is not a plain Linear")
    weights, biases = ([_detached(read(x)) for x in linears] for read in (weight_of, bias_of))
    return FusedLinear(weights, biases, activation=activation)


def _detached(weight: T) -> T:
    """A layer may hold a function of a parameter in place of one, as in meta-learning."""
    is_computed = isinstance(weight, Tensor) and not isinstance(weight, EagerParamBase)
    return weight.detach() if is_computed else weight  # type: ignore[attr-defined]
