"""A decoder's weights, and `bind`, which combines them with a spec and a KV cache into a `BoundDecoder`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

from paddle import Tensor

from paddle_fusion.core import checks
from paddle_fusion.core.tensors import UNKNOWN
from paddle_fusion.engine.spec import DecoderSpec
from paddle_fusion.nn.linear import FusedLinear
from paddle_fusion.nn.moe import FusedMoE
from paddle_fusion.nn.paged_cache import PagedKVCache
from paddle_fusion.ops.decoder import BoundDecoder, Layer, Mixture, Options
from paddle_fusion.ops.linear import GATED, Operands


@dataclass(frozen=True)
class LayerWeights:
    """The norms are RMSNorm weights. `qkv` gives q, k and v, and `gate_up` applies "swiglu" or "geglu".

    `moe` takes the place of `gate_up` and `down`, and tokens of type 1 go through `image_moe` if there is
    one. `q_norm` and `k_norm` are for each head. The `out` norms act on a branch before it is added.
    """

    attention_norm: Tensor
    qkv: FusedLinear
    out: FusedLinear
    mlp_norm: Tensor
    gate_up: FusedLinear | None = None
    down: FusedLinear | None = None
    _: KW_ONLY
    moe: FusedMoE | Mixture | None = None
    image_moe: FusedMoE | None = None
    q_norm: Tensor | None = None
    k_norm: Tensor | None = None
    attention_out_norm: Tensor | None = None
    mlp_out_norm: Tensor | None = None


@dataclass(frozen=True)
class DecoderWeights:
    """`embedding` is [vocabulary, hidden], in any float dtype. `norm` comes before `head`."""

    embedding: Tensor
    layers: Sequence[LayerWeights]
    norm: Tensor
    head: FusedLinear

    def __post_init__(self) -> None:
        checks.tensor("embedding", self.embedding, ranks=(2,))
        if not self.layers:
            raise ValueError("layers is empty; expected at least one")


def compute_dtype_of(weights: DecoderWeights) -> str | None:
    """What attention and the cache may round to: what every layer's projection of q, k and v may."""
    permitted = {getattr(layer.qkv, "compute_dtype", None) for layer in weights.layers}
    return permitted.pop() if len(permitted) == 1 else None


def bind(spec: DecoderSpec, weights: DecoderWeights, cache: PagedKVCache) -> BoundDecoder:
    hidden, attended = spec.hidden_size, spec.num_heads * spec.head_dim
    projected = attended + 2 * spec.num_kv_heads * spec.head_dim
    windows = spec.windows or [None] * len(weights.layers)
    if len(windows) != len(weights.layers):
        raise ValueError(f"windows has {len(windows)} entries; expected {len(weights.layers)}, one a layer")
    checks.shape("embedding", weights.embedding, [UNKNOWN, hidden], "with the spec's hidden_size")

    layers = []
    for index, (layer, window) in enumerate(zip(weights.layers, windows, strict=True)):
        name = f"layers[{index}]"
        widths = dict.fromkeys(("attention_norm", "mlp_norm"), hidden)
        optional = {"q_norm": spec.head_dim, "k_norm": spec.head_dim}
        optional |= {"attention_out_norm": hidden, "mlp_out_norm": hidden}
        norms = {
            key: _norm(f"{name}.{key}", getattr(layer, key), n, key in optional)
            for key, n in (widths | optional).items()
        }
        mixtures = [_mixture(f"{name}.moe", x, hidden) for x in (layer.moe, layer.image_moe) if x is not None]
        bound = Layer(
            **norms,
            qkv=_operands(f"{name}.qkv", layer.qkv, hidden, projected),
            out=_operands(f"{name}.out", layer.out, attended, hidden),
            **_dense_mlp(name, layer, hidden),
            k_pages=cache.k_pages[index],
            v_pages=cache.v_pages[index],
            window=None if window is None else min(int(window), spec.max_length),
            mixtures=mixtures,
        )
        layers.append(bound)

    norm, head = _norm("norm", weights.norm, hidden), _operands("head", weights.head, hidden, None)
    if weights.head.out_features > len(weights.embedding):
        raise ValueError(
            f"head gives {weights.head.out_features} logits; "
            f"expected at most the {len(weights.embedding)} tokens that have an embedding"
        )
    options = Options(
        int(spec.num_heads),
        int(spec.num_kv_heads),
        int(spec.head_dim),
        float(spec.norm_eps),
        float(spec.norm_eps if spec.last_norm_eps is None else spec.last_norm_eps),
        float(spec.weight_offset),
        float(spec.head_dim**-0.5 if spec.scale is None else spec.scale),
        float(spec.softcap or 0),
        float(spec.embedding_scale),
        float(spec.logit_softcap or 0),
        bool(spec.rope.get("interleaved")),
        bool(spec.grouped_qkv),
        -1 if spec.padding_id is None else int(spec.padding_id),
        compute_dtype_of(weights),
    )
    return BoundDecoder(options, weights.embedding, layers, norm, head)


def _dense_mlp(name: str, layer: LayerWeights, hidden: int) -> dict[str, Any]:
    """The layer's own, or else its shared experts."""
    shared = [x.shared for x in (layer.moe, layer.image_moe) if isinstance(x, FusedMoE) and len(x.shared)]
    has_own = layer.gate_up is not None or layer.down is not None or layer.moe is None
    if has_own + len(shared) > 1 or (layer.moe is None and layer.image_moe is not None):
        raise ValueError(
            f"{name} has too many MLPs; expected one dense or shared one, and image_moe only beside moe"
        )
    if not has_own and not shared:
        return {"gate_up": None, "down": None, "activation": "identity"}
    gate_up, down = (layer.gate_up, layer.down) if has_own else shared[0]
    activation = found if (found := getattr(gate_up, "activation", None)) in GATED else "swiglu"
    return {
        "gate_up": _operands(f"{name}.gate_up", gate_up, hidden, None, activation),
        "down": _operands(f"{name}.down", down, gate_up.out_features, hidden),  # type: ignore[union-attr]
        "activation": activation,
    }


def _mixture(name: str, moe: FusedMoE | Mixture, hidden: int) -> Mixture:
    if isinstance(moe, Mixture):
        return moe
    if not isinstance(moe, FusedMoE):
        raise TypeError(f"{name} is a {type(moe).__name__}; expected a FusedMoE")
    experts = [moe._expert(index) for index in range(len(moe.down))]
    return Mixture(
        _operands(f"{name}.router", moe.router, hidden, None), moe.bias, moe.routing, experts, moe.activation
    )


def _norm(name: str, weight: Tensor, hidden: int, optional: bool = False) -> Tensor:
    if not optional:
        checks.tensor(name, weight)
    checks.per_channel(name, weight, hidden)
    return weight


def _operands(
    name: str, layer: FusedLinear | None, inputs: int, outputs: int | None, activation: str | None = None
) -> Operands:
    if not isinstance(layer, FusedLinear):
        raise TypeError(f"{name} is a {type(layer).__name__}; expected a FusedLinear")
    found = layer.in_features, layer.out_features, layer.activation
    expected = inputs, outputs or layer.out_features, activation
    if found != expected:
        raise ValueError(f"{name} has (in_features, out_features, activation) {found}; expected {expected}")
    return layer.operands()
