"""Proves that all which lies between a model's blocks is what the engine does there.

The library's own loop generates two tokens with a copy of the model. Its blocks, last norm and head, each of
which has a proof of its own, only record what they are given. So a rehearsal reads no weight matrix, and is
quick enough to precede every call.
"""

from __future__ import annotations

import contextvars
import inspect
import math
import re
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import paddle
from paddle import Tensor
from paddle.nn import Layer

from paddle_fusion.core.dispatch import in_scope
from paddle_fusion.core.layouts import relayout
from paddle_fusion.core.portable import take
from paddle_fusion.core.precision import widen
from paddle_fusion.core.tensors import to_device_of
from paddle_fusion.integrations.forms.attention import returned_cache
from paddle_fusion.integrations.forms.form import Declined
from paddle_fusion.integrations.forms.masks import AttentionMask
from paddle_fusion.integrations.generation.stack import (
    DEEP_FEATURES,
    DEEP_MASK,
    Prompt,
    arguments_of,
    embedding_table,
    prompts_in,
    sublayer,
)
from paddle_fusion.integrations.overrides import Override, shallow_copy, with_forward, with_replaced
from paddle_fusion.integrations.serving import FusedForward
from paddle_fusion.integrations.verify.probes import noise
from paddle_fusion.rotary.embedding import RotaryEmbedding, position_axes, tables_at

MAX_TOKENS = 32768  # in a prompt and its answer, and in the cache
_LENGTH, _PADDING = 14, 2
_LOGIT = 96.0  # large enough to show a cap
_WINDOW = re.compile("(window|chunk|span)(_size)?$")
_NO_PATTERN = -1
_SMALL_WINDOWS = (3, 6, 9)  # each setting is shrunk to its own, so that a mask shows which one it follows


def is_config(x: Any) -> bool:
    return type(x).__name__.endswith("Config")


class Observed(NamedTuple):
    form: Any  # the `FusedBlock` that serves the library's calls
    window: int | None  # the keys seen before a query's own


class Rehearsal:
    def __init__(self, model: Layer, path: str, fused: Sequence[FusedForward], rope: dict[str, Any]) -> None:
        self.model, self.path, self.stack = model, path, sublayer(model, path)
        self.fused, self.rope = fused, rope
        self.table = embedding_table(self.stack)
        self.padding_id = getattr(self.stack.embed_tokens, "_padding_idx", None)
        if self.padding_id is not None:
            self.padding_id %= len(self.table)
        special = [value for name, value in vars(model.config).items() if "token" in name]
        self.token = next(x for x in range(1, len(self.table)) if x != self.padding_id and x not in special)
        self.ids = np.array([self.token] * (_LENGTH + 1))
        self.ids[_PADDING + 1] = self.token if self.padding_id is None else self.padding_id
        reach = min(700, (rope["max_position_embeddings"] or 700) // 2)  # far enough to show a slow frequency
        self.offsets = np.array([reach, reach // 7, reach // 3])
        self.embedding_scale = 1.0
        self.logit_softcap = getattr(model.config, "final_logit_softcapping", None)
        self.observed: list[Observed] = []
        self.max_length = MAX_TOKENS  # up to which the model agrees with the engine
        self._real_windows: dict[int, int] = {}
        self._prompt: Prompt | None = None
        self._length = _LENGTH - 1  # of the sequence, in the present pass
        self._next = 0  # the block that is due; then the norm, and then the head
        self._handed_on: Any = None
        self._planes: list[Tensor] = []  # that are added after the first blocks
        self._checked: Any = None  # the last block's form and the arguments that it was checked on

    def run(self, use_cache: bool) -> list[Observed]:
        """Raises `Declined` at the first difference."""
        model, ids = self._model(), to_device_of(self.table, self.ids[None, :-1])
        mask = to_device_of(ids, (np.arange(_LENGTH)[None] >= _PADDING).astype("int64"))
        search = partial(type(model).greedy_search, model, ids, None, _LENGTH + 2, 0, None)
        inputs = {"attention_mask": mask, "use_cache": use_cache}
        if type(model).__module__.startswith("paddlex") and hasattr(model, "rope_deltas_var"):
            # This PaddleOCR-VL cannot go on from a prompt with no grid.
            inputs["image_grid_thw"] = to_device_of(ids, np.zeros([0, 3], "int64"))
        try:
            with in_scope((None, ())), paddle.no_grad():
                tokens, score = contextvars.copy_context().run(search, **inputs)
        except Declined:
            raise
        except Exception as error:
            raise Declined(f"its generation refuses a probe: {error!r:.120}") from error
        expected = (
            _LOGIT
            if self.logit_softcap is None
            else self.logit_softcap * math.tanh(_LOGIT / self.logit_softcap)
        )
        tolerance = 1e-5 if score.dtype == paddle.float32 else 1e-2
        if (
            tokens.tolist() != [[self.token] * 2]
            or abs(score.astype("float32").item() / expected - 1) > tolerance
        ):
            raise Declined("it changes the logits after its head")
        return self.observed

    def _model(self) -> Layer:
        parts = {"norm": with_forward(self.stack.norm, self._norm)}
        for index, (name, block) in enumerate(self.stack.layers._sub_layers.items()):
            parts[f"layers.{name}"] = with_forward(block, partial(self._block, index, block))
        stack = self._with_small_windows(with_replaced(self.stack, parts))
        head = with_forward(self.model.lm_head, self._head)
        return with_replaced(
            self.model, {self.path: with_forward(stack, partial(self._pass, stack)), "lm_head": head}
        )

    def _with_small_windows(self, x: Any) -> Any:
        x = shallow_copy(x)
        for name, value in list(vars(x).items()):
            if isinstance(value, Override):  # it would call the original's method
                del vars(x)[name]
            elif is_config(value) and isinstance(x, Layer):
                vars(x)[name] = self._with_small_windows(value)
            elif type(value) is int and value > 0 and _WINDOW.search(name):
                small = next(n for n in _SMALL_WINDOWS if self._real_windows.setdefault(n, value) == value)
                vars(x)[name] = small
        return x

    def _pass(self, stack: Layer, /, *args: Any, **kwargs: Any) -> Any:
        """Text has the same position on every axis, so each is moved by its own offset."""
        arguments = arguments_of(stack, args, kwargs)
        self._prompt = self._prompt or prompts_in(arguments)[0]
        self._length, self._next, self._checked = self._length + 1, 0, None
        if (ids := arguments.get("position_ids")) is None:
            self.offsets[:] = 0
        else:
            offsets = (
                np.array([0, *self.offsets])[-len(ids) :, None, None] if ids.ndim == 3 else self.offsets[:1]
            )
            arguments["position_ids"] = ids + to_device_of(ids, offsets).astype(ids.dtype)
        self._planes = []
        if DEEP_FEATURES in inspect.signature(type(stack).forward).parameters:
            x = arguments["inputs_embeds"]
            self._planes = [
                to_device_of(x, noise(i, *x.shape)).astype(x.dtype) for i in range(len(self.fused) // 2 + 1)
            ]
            arguments[DEEP_MASK] = paddle.ones_like(x[..., 0], "bool")
            arguments[DEEP_FEATURES] = [plane[0] for plane in self._planes]
        return type(stack).forward(stack, **arguments)

    def _hand_on(self, index: int, x: Tensor) -> Tensor:
        if index != self._next:
            raise Declined("it does not run each of its blocks once, and then its norm and its head")
        terms = [self._handed_on, *self._planes[index - 1 : index]]
        if index == 0:
            self._check_embedding(x)
        elif (x is not terms[0] or len(terms) > 1) and not _close(x, sum(map(widen, terms))):
            raise Declined("it changes the hidden states between its parts")
        self._next, self._handed_on = index + 1, to_device_of(x, noise(index, *x.shape)).astype(x.dtype)
        return self._handed_on

    def _check_embedding(self, x: Tensor) -> None:
        ids = self.ids[: self._length][-x.shape[1] :]
        rows = widen(take(self.table, to_device_of(x, ids))) * to_device_of(
            x, (ids != self.padding_id)[:, None].astype("float32")
        )
        root = (
            to_device_of(x, np.array(x.shape[2] ** 0.5, "float32"))
            .astype(self.table.dtype)
            .astype("float32")
            .item()
        )
        for scale in (1.0, root) if self._length == _LENGTH else (self.embedding_scale,):
            if _close(x, rows[None] * scale):
                self.embedding_scale = scale
                return
        raise Declined("it changes the hidden states after the embedding")

    def _norm(self, x: Tensor) -> Tensor:
        return self._hand_on(len(self.fused), x)

    def _head(self, x: Tensor, **_: Any) -> Tensor:
        self._hand_on(len(self.fused) + 1, x)
        logits = np.zeros([*x.shape[:2], self.token + 1], "float32")
        logits[:, -1, self.token] = _LOGIT
        return to_device_of(x, logits)

    def _block(self, index: int, block: Layer, /, *args: Any, **kwargs: Any) -> Any:
        fused = self.fused[index]
        call: Any = fused.signature.bind(args, kwargs)
        case = None if call is None else fused.case_for(block, call, call.x.dtype, False)
        if case is None:
            raise Declined("it calls its blocks in a way that is not fused")
        form: Any = case.form
        attention, layer, x = form.attention, block._sub_layers[form.attention_name], call.x
        rule, call.convention, call.causal = attention.rule, case.convention, attention.causal
        zeros = to_device_of(x, np.zeros([1, x.shape[1], attention.kv_heads, attention.head_dim], "float32"))
        pair = rule.extend(layer, call, *[relayout(zeros.astype(x.dtype), "bshd", rule.cache_layout)] * 2)
        keys = pair[0].shape[rule.cache_layout.index("s")]
        given = [value for name, value in call.items() if "mask" in name or name == rule.positions]
        checked = attention, keys, *map(id, given), layer._sub_layers.get("rotary_emb")
        if self._checked is None or self._checked[0] != checked:
            self._check_tables(rule.interleaved, attention._tables(layer, call, x))
            self._checked = (
                checked,
                given,
                self._window_of(rule.sight(layer, call, x, keys, False), x.shape[1], keys),
            )
        window = self._checked[2]
        if self._length == _LENGTH and window != _NO_PATTERN:
            self.observed.append(Observed(form, window))
        elif self._length == _LENGTH or (window is not None and self.observed[index].window is None):
            raise Declined("its mask is not causal, with at most a window")
        elif window != self.observed[index].window:
            # Once it has dropped a key, PaddleFormers lays the mask's first columns over the last keys.
            self.max_length = min(self.max_length, (self.observed[index].window or 0) + 2)
        return call.result(self._hand_on(index, x), returned_cache(call, pair))

    def _real_tokens(self) -> np.ndarray:
        assert self._prompt is not None
        return np.append(self._prompt.kept, True)[: self._length]

    def _check_tables(self, interleaved: bool, tables: Sequence[Tensor]) -> None:
        assert self._prompt is not None
        rotary, prompt = RotaryEmbedding(**self.rope, interleaved=interleaved), self._prompt.positions
        if rotary.depends_on_length:
            raise Declined("its rotary frequencies depend on the longest row of a batch")
        positions = np.pad(prompt, [(0, 0), (0, 1)], constant_values=prompt[:, self._prompt.kept].max() + 1)
        positions = (positions + self.offsets[: len(prompt), None])[:, : self._length]
        positions = np.broadcast_to(positions, (position_axes(rotary), self._length))
        for found, expected in zip(
            tables, tables_at(rotary, paddle.zeros([1], "float32"), positions, 0), strict=True
        ):
            rows = found.astype("float32").numpy().reshape(-1, found.shape[-1])
            real = self._real_tokens()[-len(rows) :]
            tolerance = 5e-4 if found.dtype == paddle.float32 else 1e-2
            if (
                rows.shape[1] != rotary.dim
                or np.abs(rows - expected.numpy()[-len(rows) :])[real].max() > tolerance
            ):
                raise Declined("its rotary tables are not those that its config describes")

    def _window_of(self, mask: AttentionMask, queries: int, keys: int) -> int | None:
        real, seen = self._real_tokens(), np.zeros([queries, self._length], bool)
        seen[:, -keys:] = _dense(mask, queries, keys)
        count, behind = (
            int(seen[-1].sum()),
            np.arange(self._length)[-queries:, None] - np.arange(self._length),
        )
        if not np.array_equal(*(x[real[-queries:]] for x in (seen, (behind >= 0) & (behind < count) & real))):
            return _NO_PATTERN
        if count == real.sum():
            return None
        for small, window in self._real_windows.items():
            if abs(count - small) <= 1:
                return window + count - small - 1
        return count - 1


def _close(x: Tensor, expected: Tensor) -> bool:
    tolerance = 1e-6 if x.dtype == paddle.float32 else 1e-2
    return x.shape == expected.shape and np.allclose(widen(x).numpy(), expected.numpy(), tolerance, 0)


def _dense(mask: AttentionMask, queries: int, keys: int) -> np.ndarray:
    seen = np.tri(queries, keys, keys - queries if mask.causal else keys, bool)
    if mask.mask is None:
        return seen
    values = mask.mask.astype("float32").numpy()
    if mask.mask.dtype != paddle.bool and ((values != 0) & (values > -1e4)).any():
        raise Declined("its mask adds a bias to the scores")
    return seen & ((values != 0) == (mask.mask.dtype == paddle.bool)).reshape(-1, keys)
