"""Captures a prompt's input embeddings and positions by running the model up to its decoder blocks."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import paddle
from paddle import Tensor
from paddle.nn import Layer

from paddle_fusion.core.portable import take
from paddle_fusion.core.tensors import moved_to_device_of, to_device_of
from paddle_fusion.integrations.forms.form import Declined
from paddle_fusion.integrations.generation.path import Path
from paddle_fusion.integrations.overrides import with_forward, with_replaced

Inputs = Mapping[str, Any]

_DEEPSTACK_MASK, _DEEPSTACK = "visual_pos_masks", "deepstack_visual_embeds"
_READ = {"input_ids", "inputs_embeds", "position_ids", "attention_mask", _DEEPSTACK_MASK, _DEEPSTACK}
_WITHOUT_EFFECT = {"use_cache", "return_dict", "past_key_values", "cache_position"}
_MAX_POSITION = 2**23  # with room to decode below 2**24, where the libraries' float32 begins to round


class Prompt(NamedTuple):
    """One row."""

    embeddings: Tensor | None  # [S, hidden] or [S, 1 + deepstack, hidden]; None if the stack looks the ids up
    positions: np.ndarray  # [axes, S]
    kept: np.ndarray  # [S], bool

    @property
    def rope_delta(self) -> int:
        """The next token's position, less the length."""
        return self.positions.max() + 1 - len(self.kept)


Check = Callable[[], None]  # it runs after the tower, and may raise `Declined`
# A prompt for each row of each batch of inputs, made as it is needed.
PromptReader = Callable[[Path, Iterable[Inputs], Check], Iterator[Prompt]]


def batch_by_batch(path: Path, batches: Iterable[Inputs], check: Check) -> Iterator[Prompt]:
    for inputs in batches:
        yield from prompts_of(path.outer[""], path, inputs, check)


class DeclinedAfterStep(Declined):
    """The engine was declined after the tower had run, so the forward ran to its end.

    The library's loop goes on from its outputs: a tower's hooks and random numbers would show a second run.
    """

    def __init__(self, inputs: Inputs, outputs: object) -> None:
        self.inputs, self.outputs = inputs, outputs


class _Reached(Exception):
    pass


def prompts_of(model: Layer, path: Path, inputs: Inputs, check: Check | None = None) -> list[Prompt]:
    """Runs the model's forward, its tower included, as far as the stack. No method of it ends there."""

    def stop(*args: object, **kwargs: object) -> object:
        _, *names = inspect.signature(type(path.stack).forward).parameters
        with suppress(Declined):
            prompts = _prompts_in(dict(zip(names, args, strict=False), **kwargs), path.stack.norm.weight)
            _require_usual_deltas(prompts, prepared.get("rope_deltas"))
            if check:
                check()
            raise _Reached(prompts)
        return path.stack(*args, **kwargs)

    front = with_replaced(
        model, {path.name: with_forward(path.stack, stop), "lm_head": path.last_position_head()}
    )
    prepared = front.prepare_inputs_for_generation(**inputs)
    try:
        raise DeclinedAfterStep(inputs, front(**prepared))
    except _Reached as reached:
        return reached.args[0]
    finally:
        for name, layer in front.named_sublayers(include_self=True):  # the next call goes on from it
            if name in path.outer and "rope_deltas" in (*vars(layer), *layer._buffers):
                path.outer[name].rope_deltas = layer.rope_deltas


def _require_usual_deltas(prompts: Sequence[Prompt], deltas: Tensor | None) -> None:
    """The library goes on from length + delta. PaddleX gives all rows of a text batch the first row's."""
    if deltas is not None and (deltas.numpy().ravel() != [x.rope_delta for x in prompts]).any():
        raise Declined("its rope_deltas do not go on from each row's last position")


def _kept(mask: Tensor | None, shape: Sequence[int]) -> np.ndarray:
    values = np.ones(shape) if mask is None else mask.astype("float32").numpy()
    kept = values != 0
    if kept.shape != tuple(shape) or (values != kept).any() or not is_padded_on_the_left(kept):
        raise Declined("its mask is not padding on the left")
    return kept


def _prompts_in(arguments: Inputs, like: Tensor) -> list[Prompt]:
    """On the device of `like`."""
    for name in arguments.keys() - _READ - _WITHOUT_EFFECT:
        if arguments[name] is not None and arguments[name] is not False:
            raise Declined(f"its decoder is given {name}")
    embeddings, positions, mask = map(arguments.get, ("inputs_embeds", "position_ids", "attention_mask"))
    batch, length = (arguments["input_ids"] if embeddings is None else embeddings).shape[:2]
    kept = _kept(mask, [batch, length])
    axes = np.arange(length) if positions is None else positions.numpy()
    # Of four axes, the first only counts the text.
    axes = axes[-3:] if axes.ndim == 3 else np.broadcast_to(axes, (1, batch, length))
    # With M-RoPE, decoding goes on from a row's largest position, even if that is its padding's.
    are_counts = not (axes % 1).any() and 0 <= axes.min() <= axes.max() < _MAX_POSITION
    if not are_counts or (axes.max((0, 2)) > (axes * kept).max((0, 2))).any():
        raise Declined("its positions are not counts that the engine can go on from")
    if arguments.get(_DEEPSTACK) is not None:
        embeddings = _with_deepstack(embeddings, arguments[_DEEPSTACK_MASK], arguments[_DEEPSTACK])
    rows = [None] * batch if embeddings is None else moved_to_device_of(like, embeddings)
    return [Prompt(rows[i], axes[:, i].astype("int64"), kept[i]) for i in range(batch)]


def _with_deepstack(embeddings: Tensor, mask: Tensor, features: Sequence[Tensor]) -> Tensor:
    """[B, S, 1 + len(features), hidden]. Each of `features` has a row for each token that `mask` marks."""
    marked = mask.numpy().reshape(embeddings.shape[:2])
    rows = to_device_of(embeddings, marked.cumsum().reshape(marked.shape) * marked)
    spread = [take(paddle.concat([paddle.zeros_like(x[:1]), x]), rows) for x in features]
    return paddle.stack([embeddings, *(x.astype(embeddings.dtype) for x in spread)], axis=2)


def is_padded_on_the_left(kept: np.ndarray) -> bool:
    return bool(kept.size and kept[:, -1].all() and (kept[:, 1:] >= kept[:, :-1]).all())
