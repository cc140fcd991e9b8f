"""The layer that turns positions into rotary tables."""

from __future__ import annotations

from collections.abc import Mapping
from numbers import Integral
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from paddle_fusion.core import checks, portable
from paddle_fusion.core.tensors import FLOAT_DTYPES, INDEX_DTYPES, TENSOR_TYPES, count_up, values_are_cheap
from paddle_fusion.rotary.channels import axis_of_pair
from paddle_fusion.rotary.config import read_config, refuse_adjacent_pairs
from paddle_fusion.rotary.scaling import RULES, Spectrum
from paddle_fusion.rotary.settings import Settings
from paddle_fusion.rotary.tables import Pair, Tables

_POSITION_DTYPES = (*INDEX_DTYPES, "float32", "float64")


class RotaryEmbedding(paddle.nn.Layer):
    """Tables for `rope` over the first `dim` channels of each head. It has no parameters or buffers.

    `scaling` is a config's `rope_scaling`: a `rope_type` with that type's fields, and for M-RoPE
    `mrope_section` and `mrope_interleaved`. `interleaved` is the pairing, as in `rope`.

    Dynamic NTK and LongRoPE choose their frequencies from the present call's length. `pinned_length`
    stands in for it, so that cached keys stay valid while a sequence grows.
    """

    def __init__(
        self,
        dim: int,
        base: float = 10000.0,
        *,
        scaling: Mapping[str, object] | None = None,
        max_position_embeddings: int | None = 2048,
        interleaved: bool = False,
        pinned_length: int | None = None,
    ) -> None:
        super().__init__()
        checks.integer("dim", dim, 2)
        if dim % 2:
            raise ValueError(f"dim is {dim}; expected an even number of rotated channels")
        checks.number("base", base, 0, exclusive=True)
        checks.flag("interleaved", interleaved)
        settings = Settings(scaling, max_position_embeddings, RULES)
        fixed = {"rope_theta": base}
        if settings.rope_type != "proportional":
            fixed["partial_rotary_factor"] = 1
        for name, applied in fixed.items():
            if settings.positive(name, applied) != applied:
                raise ValueError(
                    f"scaling holds {name}={settings.fields[name]}; expected {applied}, "
                    "since base and dim are given (from_config derives them)"
                )
        spectrum = RULES[settings.rope_type](dim, base, settings)
        if pinned_length is not None:
            checks.integer("pinned_length", pinned_length, 1)
            chosen = spectrum.at(pinned_length)
            spectrum = Spectrum(chosen.frequencies, chosen.magnitude)

        self.dim, self.base, self.interleaved = int(dim), base, bool(interleaved)
        self.rope_type, self.max_position_embeddings = settings.rope_type, max_position_embeddings
        self.depends_on_length = type(spectrum) is not Spectrum
        self._spectrum = spectrum
        self._axes, axes = axis_of_pair(dim // 2, settings)
        self._tables = Tables(axes, interleaved)

    @classmethod
    def from_config(
        cls,
        config: object,
        *,
        layer_type: str | None = None,
        interleaved: bool | None = None,
        pinned_length: int | None = None,
    ) -> RotaryEmbedding:
        """Reads a Hugging Face or Paddle config, dict or object; of a VLM, its language model's part.

        `layer_type` picks one set of parameters where the config has several. `interleaved` must be given
        for a family that pairs adjacent channels, since `rope` needs the same value.
        """
        arguments = read_config(config, layer_type)
        if interleaved is None:
            refuse_adjacent_pairs(config)
            interleaved = False
        return cls(**arguments, interleaved=interleaved, pinned_length=pinned_length)

    @classmethod
    def for_vision(cls, head_dim: int, base: float = 10000.0) -> RotaryEmbedding:
        """The 2-D RoPE of Qwen2-VL and PaddleOCR-VL: half of the pairs follow the row, half the column."""
        return cls(head_dim, base, scaling={"rope_type": "axial"})

    @property
    def inv_freq(self) -> Tensor:
        """Radians per position for each pair, in float32, within the trained length."""
        return paddle.to_tensor(self._spectrum.frequencies.astype(np.float32))

    def forward(self, x: Tensor, position_ids: Tensor | None = None, seq_len: int | None = None) -> Pair:
        """(cos, sin) with x's dtype and device; x is not otherwise read.

        position_ids [B, S], or [axes, B, S] for M-RoPE and vision     [B, S, R]
        position_ids [S, 2] for vision, as `grid_positions` gives      [S, R]
        seq_len alone                                                  [1, seq_len, 1, R]

        The call's length is `seq_len` if given, else the largest position plus one.
        """
        return self._build(x, position_ids, seq_len)

    @paddle.jit.not_to_static
    def _build(self, x: Tensor, position_ids: Any, seq_len: Any, copy: bool = True) -> Pair:
        checks.tensor("x", x, FLOAT_DTYPES, range(10))
        if seq_len is None and isinstance(position_ids, Integral):  # PaddleNLP's emb(x, n)
            position_ids, seq_len = None, position_ids
        if seq_len is not None and not isinstance(seq_len, paddle.pir.Value):
            seq_len = seq_len.item() if isinstance(seq_len, TENSOR_TYPES) else seq_len
            checks.integer("seq_len", seq_len)
            seq_len = int(seq_len)
        eager = paddle.in_dynamic_mode()
        if position_ids is not None:
            checks.tensor("position_ids", position_ids, _POSITION_DTYPES, (1, 2, 3))
            if not (eager and values_are_cheap(position_ids)):
                return self._tables.on_device(x, self._spectrum, self._axes_first(position_ids), seq_len)
            positions = self._axes_first(position_ids.numpy())
            if seq_len is None:
                seq_len = positions.max(initial=0).item() + 1 if self.depends_on_length else 0
            return self._tables.on_host(x, self._spectrum.at(seq_len), positions)
        if seq_len is None or self.rope_type == "axial":
            expected = "rows and columns" if self.rope_type == "axial" else "positions, or a seq_len"
            raise ValueError(f"position_ids is None; expected {expected}")
        if eager:
            cos, sin = self._tables.first_rows(x, self._spectrum.at(seq_len), seq_len)
            return (portable.copy(cos), portable.copy(sin)) if copy else (cos, sin)
        return self._tables.on_device(x, self._spectrum, count_up(seq_len, x).unsqueeze([0, 1, 3]), seq_len)

    def _axes_first(self, ids: Any) -> Any:
        """Positions, as a tensor or an array, with a leading axis of 1 or one entry per position axis."""
        shape = list(ids.shape)
        if len(shape) == 3 and self._axes > 1 and shape[0] in (1, self._axes):
            return ids
        if self.rope_type == "axial":
            if len(shape) == 2 and shape[1] == 2:
                return ids.transpose([1, 0])
            expected = "[S, 2] or [2, B, S], rows then columns"
        elif len(shape) < 3:
            return ids[None] if len(shape) == 2 else ids[None, None]
        elif self._axes > 1:
            expected = f"[B, S] or [{self._axes}, B, S]"
        else:
            expected = "[B, S], since there is no mrope_section"
        raise ValueError(f"position_ids has shape {shape}; expected {expected}")

    def extra_repr(self) -> str:
        return f"dim={self.dim}, base={self.base}, rope_type={self.rope_type}, interleaved={self.interleaved}"


def position_axes(embedding: RotaryEmbedding) -> int:
    return embedding._axes


def read_only_tables(embedding: RotaryEmbedding, x: Tensor, ids: Tensor | None, length: int | Tensor) -> Pair:
    """As `embedding(x, ids, length)`, without copying cached rows, for a caller that only reads them."""
    if type(embedding) is not RotaryEmbedding:  # a subclass may have its own forward
        return embedding(x, seq_len=length) if ids is None else embedding(x, ids, seq_len=length)
    return embedding._build(x, ids, length, False)


def tables_at(embedding: RotaryEmbedding, x: Tensor, positions: np.ndarray, length: int) -> Pair:
    """[tokens, R] tables beside `x`, computed on the host for positions [axes, tokens]."""
    return embedding._tables.on_host(x, embedding._spectrum.at(length), positions)
