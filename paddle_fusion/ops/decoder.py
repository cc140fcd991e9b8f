"""One step of a decoder over a paged cache: from token ids to logits and sampled tokens."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import paddle
from paddle import Tensor

from paddle_fusion.core import checks
from paddle_fusion.core.dispatch import Operator
from paddle_fusion.core.indices import take
from paddle_fusion.core.kernel import require
from paddle_fusion.core.tensors import KERNEL_DTYPES, count_up, dtype_name
from paddle_fusion.native.loader import kernels
from paddle_fusion.ops.attention_options import MAX_NATIVE_HEAD_DIM, ScoreOptions
from paddle_fusion.ops.compute import COMPUTE
from paddle_fusion.ops.linear import Operands, linear, mlp
from paddle_fusion.ops.native import NativeOp, Run
from paddle_fusion.ops.paged import PagedAttention, PagedWrite, check_rows
from paddle_fusion.ops.penalty import repetition_penalty_
from paddle_fusion.ops.rope import rope_qkv
from paddle_fusion.ops.sample import Sample


class Options(NamedTuple):
    """DecoderSpec in custom_ops/api/decoder.h."""

    num_heads: int
    num_kv_heads: int
    head_dim: int
    norm_eps: float
    scale: float
    softcap: float  # 0 for none
    interleaved: bool
    grouped_qkv: bool
    padding_id: int  # -1 for none
    compute_dtype: str | None


class Layer(NamedTuple):
    """DecoderLayer in custom_ops/api/decoder.h."""

    attention_norm: Tensor
    qkv: Operands
    out: Operands
    mlp_norm: Tensor
    gate_up: Operands
    down: Operands
    k_pages: Tensor
    v_pages: Tensor
    window: int | None  # the keys seen before a query's own


class Decoder:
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
        layers = [
            (
                (x.attention_norm, *x.qkv, *x.out, x.mlp_norm, *x.gate_up, *x.down, x.k_pages, x.v_pages),
                (-1 if x.window is None else x.window,),
            )
            for x in self.layers
        ]
        return kernels.bind_decoder(ends, tuple(layers))


class DecoderStep(Operator, name="decoder_step"):
    """Appends T tokens to the cache. -> tokens [R] and penalised logits [R, V], for the R in `sampled`

    The activations take the dtype of `cos`.
    """

    ids: Tensor  # [T]; -1 - i stands for row i of `embeddings`
    embeddings: Tensor | None
    cos: Tensor  # [T, rotary width]
    sin: Tensor
    slots: Tensor
    page_table: Tensor
    kv_lengths: Tensor
    cu_seqlens_q: Tensor | None
    sampled: Tensor | None
    filters: Tensor | None
    draws: Tensor | None
    histories: tuple[Tensor, ...]  # [R, any], one for each penalty; negative ids are padding
    penalties: tuple[float, ...]
    decoder: Decoder

    native_constraints = (
        require(
            lambda call: call.decoder.is_native, "the kernels do not take the model's head size or dtypes"
        ),
    )
    native_is_direct = False

    def check(self) -> None:
        checks.tensor("cos", self.cos, ranks=(2,))
        check_rows(self.ids.shape[0], self.page_table, self.kv_lengths, self.cu_seqlens_q)

    def native(self, run: Run) -> Sequence[Tensor]:
        *inputs, penalties, decoder = self.arguments(self)
        return run(_DECODER_STEP, tuple(inputs), (penalties, decoder.bound), 2)

    @paddle.no_grad()
    def compose(self) -> Sequence[Tensor]:
        decoder, x = self.decoder, self._embed()
        for layer in decoder.layers:
            x = self._run_layer(layer, x)
        if self.sampled is None:
            return ()
        logits = linear(take(x, self.sampled), decoder.head, norm=self._norm(decoder.norm))
        for history, penalty in zip(self.histories, self.penalties, strict=True):
            repetition_penalty_(logits, history, penalty)
        return Sample.run(logits, self.filters, self.draws), logits

    def _embed(self) -> Tensor:
        ids, dtype = self.ids, self.cos.dtype
        x = take(self.decoder.embedding, ids.clip(min=0)).astype(dtype)
        if (padding_id := self.decoder.options.padding_id) >= 0:
            x = x * (ids != padding_id).astype(dtype).unsqueeze(1)
        if self.embeddings is None:
            return x
        rows = paddle.where(ids < 0, len(ids) - 1 - ids, count_up(len(ids), ids))
        return take(paddle.concat([x, self.embeddings.astype(dtype)]), rows)

    def _norm(self, weight: Tensor) -> tuple[Tensor, float, None, bool]:
        return weight, self.decoder.options.norm_eps, None, False

    def _run_layer(self, layer: Layer, x: Tensor) -> Tensor:
        o, pages = self.decoder.options, (layer.k_pages, layer.v_pages)
        qkv = linear(x, layer.qkv, norm=self._norm(layer.attention_norm)).unsqueeze(0)
        heads = rope_qkv(
            qkv,
            self.cos,
            self.sin,
            num_heads=o.num_heads,
            num_kv_heads=o.num_kv_heads,
            groups=o.num_kv_heads if o.grouped_qkv else 1,
            interleaved=o.interleaved,
        )
        q, k, v = (part.squeeze(0) for part in heads)
        PagedWrite.run(k, v, *pages, self.slots)
        scores = ScoreOptions(True, o.scale, (layer.window, 0), o.softcap or None, o.compute_dtype)
        attended = PagedAttention.run(q, *pages, self.page_table, self.kv_lengths, self.cu_seqlens_q, scores)
        x = linear(attended.flatten(1), layer.out, x)
        return mlp(x, layer.gate_up, layer.down, x, "swiglu", self._norm(layer.mlp_norm))


_DECODER_STEP = NativeOp(kernels.decoder_step)
