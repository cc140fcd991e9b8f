"""A decoder's whole forward pass over a paged KV cache, as one operator: token ids in, logits out."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import paddle
from paddle import Tensor

from paddle_fusion.core import checks
from paddle_fusion.core.device import device_of
from paddle_fusion.core.dispatch import Operator
from paddle_fusion.core.kernel import require
from paddle_fusion.core.portable import flatten, masked_fill, take
from paddle_fusion.core.precision import narrow, widen
from paddle_fusion.core.tensors import KERNEL_DTYPES, dtype_name, moved_to_device_of, to_device_of
from paddle_fusion.native.loader import kernels
from paddle_fusion.ops.attention_options import MAX_NATIVE_HEAD_DIM, ScoreOptions
from paddle_fusion.ops.compute import COMPUTE
from paddle_fusion.ops.linear import Norm, Operands, epilogue, linear, mlp, normalised
from paddle_fusion.ops.moe import Expert, Experts, MoeExperts, Routing, route
from paddle_fusion.ops.native import NativeOp, Run
from paddle_fusion.ops.paged import PagedAttention, PagedWrite, check_rows
from paddle_fusion.ops.rope import rope_qkv


class Options(NamedTuple):
    """DecoderSpec in custom_ops/api/decoder.h."""

    num_heads: int
    num_kv_heads: int
    head_dim: int
    norm_eps: float
    last_norm_eps: float
    weight_offset: float
    scale: float
    softcap: float  # 0 for none, as is the logits'
    embedding_scale: float
    logit_softcap: float
    interleaved: bool
    grouped_qkv: bool
    padding_id: int  # -1 for none
    compute_dtype: str | None


class Mixture(NamedTuple):
    """DecoderMixture in custom_ops/api/decoder.h."""

    router: Operands
    bias: Tensor | None
    routing: Routing
    experts: Sequence[Expert]
    activation: str


class Layer(NamedTuple):
    """DecoderLayer in custom_ops/api/decoder.h."""

    attention_norm: Tensor
    mlp_norm: Tensor
    q_norm: Tensor | None
    k_norm: Tensor | None
    attention_out_norm: Tensor | None
    mlp_out_norm: Tensor | None
    qkv: Operands
    out: Operands
    gate_up: Operands | None
    down: Operands | None
    k_pages: Tensor
    v_pages: Tensor
    window: int | None  # the keys seen before a query's own
    activation: str
    mixtures: Sequence[Mixture]  # by the type of token; a lone one takes every type

    def native(self) -> tuple[tuple[Any, ...], ...]:
        linears = [part for x in (self.qkv, self.out, self.gate_up, self.down) for part in x or (None, None)]
        inputs = *self[:6], *linears, self.k_pages, self.v_pages
        mixtures = [
            ((*x.router, x.bias, *zip(*x.experts, strict=True)), (*x.routing.native(), x.activation))
            for x in self.mixtures
        ]
        return (inputs, (-1 if self.window is None else self.window, self.activation)), *mixtures


class BoundDecoder:
    """A model's operands and its cache, whose shapes the caller has checked.

    It holds their memory through tensors of its own, so nothing can free what the kernels point to.
    """

    def __init__(
        self, options: Options, embedding: Tensor, layers: Sequence[Layer], norm: Tensor, head: Operands
    ) -> None:
        self.options = options
        self._dtypes: set[str] = set()
        self.embedding, self.layers, self.norm, self.head = paddle.utils.map_structure(
            self._held, (embedding, tuple(layers), norm, head)
        )
        self.is_native = options.head_dim <= MAX_NATIVE_HEAD_DIM and self._dtypes <= {*KERNEL_DTYPES, "int8"}
        self.signature = self.is_native  # all that dispatch reads of it

    def _held(self, x: Any) -> Any:
        if not isinstance(x, Tensor):
            return x
        self._dtypes.add(dtype_name(x))
        alias = Tensor()
        alias.get_tensor()._share_data_with(x.contiguous().get_tensor())
        return alias

    @cached_property
    def bound(self) -> Any:
        *options, compute_dtype = self.options
        ends = (self.embedding, self.norm, *self.head), (*options, COMPUTE[compute_dtype])
        return kernels.bind_decoder(ends, tuple([layer.native() for layer in self.layers]))


class DecoderStep(Operator, name="decoder_step"):
    """Appends T tokens to the cache. -> (the logits [R, V] after the R tokens in `wanted`,), or ()

    The activations take the dtype and device of `cos`.
    """

    ids: Tensor  # [T]; -1 - i stands for row i of `embeddings`
    embeddings: Tensor | None  # [n, 1 + d, hidden]; deepstack features 1 to d follow the first d layers
    token_types: Tensor | None  # [T]
    cos: Tensor  # [T, rotary width]
    sin: Tensor
    window_cos: Tensor | None  # for layers with a window
    window_sin: Tensor | None
    slots: Tensor
    page_table: Tensor
    kv_lengths: Tensor
    cu_seqlens_q: Tensor | None
    wanted: Tensor | None
    decoder: BoundDecoder

    native_constraints = (
        require(
            lambda call: call.decoder.is_native, "the kernels do not take the model's head size or dtypes"
        ),
    )
    native_is_direct = False
    host_fields = ("ids", "token_types", "wanted", *PagedWrite.host_fields, *PagedAttention.host_fields)

    @property
    def device(self) -> str:
        return device_of(self.cos)

    def check(self) -> None:
        checks.tensor("cos", self.cos, ranks=(2,))
        check_rows(self.ids.shape[0], self.page_table, self.kv_lengths, self.cu_seqlens_q)

    def native(self, run: Run) -> Sequence[Tensor]:
        *inputs, decoder = self.arguments(self)
        return run(_DECODER_STEP, tuple(inputs), (decoder.bound,), 1)

    @paddle.no_grad()
    def compose(self) -> Sequence[Tensor]:
        decoder, x = self.decoder, self._embed()
        for depth, layer in enumerate(decoder.layers, 1):
            x = self._add(x, layer.attention_out_norm, partial(self._attend, layer))
            x = self._add(x, layer.mlp_out_norm, partial(self._feed_forward, layer))
            if self.embeddings is not None and depth < self.embeddings.shape[1]:
                x = narrow(widen(x) + widen(self._with_given(paddle.zeros_like(x), depth)), x)
        if self.wanted is None:
            return ()
        norm = self._norm(decoder.norm)._replace(eps=decoder.options.last_norm_eps)
        logits = linear(take(x, moved_to_device_of(x, self.wanted)), decoder.head, norm=norm)
        if cap := decoder.options.logit_softcap:
            logits = narrow((widen(logits) / cap).tanh() * cap, logits)
        return (logits,)

    def _embed(self) -> Tensor:
        ids, options, table = self.ids.numpy(), self.decoder.options, self.decoder.embedding
        x = widen(take(table, to_device_of(table, ids.clip(min=0))), self.cos) * options.embedding_scale
        if options.padding_id >= 0:
            x = x * to_device_of(x, ids[:, None] != options.padding_id).astype(x.dtype)
        return self._with_given(narrow(x, self.cos), 0)

    def _with_given(self, x: Tensor, depth: int) -> Tensor:
        """x, with `embeddings[:, depth]` in the rows of their tokens."""
        if self.embeddings is None:
            return x
        ids = self.ids.numpy()
        rows = to_device_of(x, np.where(ids < 0, len(ids) - 1 - ids, np.arange(len(ids))))
        return take(paddle.concat([x, self.embeddings[:, depth].astype(x.dtype)]), rows)

    def _norm(self, weight: Tensor) -> Norm:
        return Norm(weight, self.decoder.options.norm_eps, weight_offset=self.decoder.options.weight_offset)

    def _add(
        self, x: Tensor, norm: Tensor | None, branch: Callable[[Tensor, Tensor | None], Tensor]
    ) -> Tensor:
        """x + norm(branch(x)). A branch's second argument is a residual."""
        if norm is None:
            return branch(x, x)
        return epilogue([normalised(branch(x, None), self._norm(norm))], None, x)

    def _feed_forward(self, layer: Layer, x: Tensor, y: Tensor | None) -> Tensor:
        norm = self._norm(layer.mlp_norm)
        if layer.gate_up and layer.down:
            y = mlp(x, layer.gate_up, layer.down, y, layer.activation, norm)
        x = normalised(x, norm) if layer.mixtures else x
        for kind, (router, bias, routing, experts, activation) in enumerate(layer.mixtures):
            weights, chosen = route(linear(widen(x), router), bias, routing)
            if len(layer.mixtures) > 1:
                types = np.zeros(len(x)) if self.token_types is None else self.token_types.numpy()
                chosen = masked_fill(chosen, to_device_of(x, types[:, None] != kind), -1)
            y = MoeExperts.run(x, weights, chosen, y, Experts(experts, activation))
        return y

    def _attend(self, layer: Layer, x: Tensor, residual: Tensor | None) -> Tensor:
        o, pages = self.decoder.options, (layer.k_pages, layer.v_pages)
        qkv = linear(x, layer.qkv, norm=self._norm(layer.attention_norm)).unsqueeze(0)
        own_tables = layer.window is not None and self.window_cos is not None
        heads = rope_qkv(
            qkv,
            self.window_cos if own_tables else self.cos,
            self.window_sin if own_tables else self.sin,
            num_heads=o.num_heads,
            num_kv_heads=o.num_kv_heads,
            groups=o.num_kv_heads if o.grouped_qkv else 1,
            interleaved=o.interleaved,
            q_norm=layer.q_norm,
            k_norm=layer.k_norm,
            eps=o.norm_eps,
            weight_offset=o.weight_offset,
        )
        q, k, v = (part.squeeze(0) for part in heads)
        PagedWrite.run(k, v, *pages, self.slots)
        scores = ScoreOptions(True, o.scale, (layer.window, 0), o.softcap or None, o.compute_dtype)
        attended = PagedAttention.run(q, *pages, self.page_table, self.kv_lengths, self.cu_seqlens_q, scores)
        return linear(flatten(attended, 1), layer.out, residual)


_DECODER_STEP = NativeOp(kernels.decoder_step)
