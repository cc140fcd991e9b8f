"""A model's stack of decoder blocks, and what the model hands to it for a prompt."""

from __future__ import annotations

import contextvars
import inspect
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import paddle
from paddle import Tensor
from paddle.nn import Layer

from paddle_fusion.core.portable import take
from paddle_fusion.core.tensors import to_device_of
from paddle_fusion.integrations.forms.form import Declined
from paddle_fusion.integrations.overrides import with_forward, with_replaced
from paddle_fusion.nn.packed import frozen_weights

_PARTS = {"embed_tokens", "layers", "norm"}
DEEP_MASK, DEEP_FEATURES = "visual_pos_masks", "deepstack_visual_embeds"  # Qwen3-VL adds them after blocks
_READ = {"input_ids", "inputs_embeds", "position_ids", "attention_mask", DEEP_MASK, DEEP_FEATURES}
_WITHOUT_EFFECT = {"use_cache", "return_dict", "past_key_values", "cache_position"}


class Prompt(NamedTuple):
    """One row."""

    embeddings: Tensor | None  # [S, hidden] or [S, planes, hidden]; None if the stack looks the ids up
    positions: np.ndarray  # [axes, S]
    kept: np.ndarray  # [S], bool


def stack_path(model: Layer) -> str:
    paths = [path for path, layer in model.named_sublayers() if layer._sub_layers.keys() >= _PARTS]
    if len(paths) != 1:
        raise Declined("it does not have one layer that holds embed_tokens, layers and norm")
    return paths[0]


def embedding_table(stack: Layer) -> Tensor:
    tied = frozen_weights(stack.embed_tokens).get("weight")
    return stack.embed_tokens.weight.detach() if tied is None else tied.for_reading()


def arguments_of(stack: Layer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    _, *names = inspect.signature(type(stack).forward).parameters
    return dict(zip(names, args, strict=False), **kwargs)


def prompts_in(arguments: Mapping[str, Any]) -> list[Prompt]:
    """From the arguments of the stack's first call."""
    for name in arguments.keys() - _READ - _WITHOUT_EFFECT:
        if arguments[name] is not None and arguments[name] is not False:
            raise Declined(f"its decoder is given {name}")
    embeddings, positions, mask = map(arguments.get, ("inputs_embeds", "position_ids", "attention_mask"))
    batch, length = (arguments["input_ids"] if embeddings is None else embeddings).shape[:2]
    kept = np.ones([batch, length], bool) if mask is None else mask.astype("float32").numpy() != 0
    if kept.shape != (batch, length) or not is_padded_on_the_left(kept):
        raise Declined("its mask is not padding on the left")
    axes = np.arange(length) if positions is None else positions.numpy().astype("int64")
    if arguments.get(DEEP_FEATURES) is not None:
        embeddings = _with_planes(embeddings, arguments[DEEP_MASK], arguments[DEEP_FEATURES])
    # Of four axes, the first only counts the text.
    axes = axes[-3:] if axes.ndim == 3 else np.broadcast_to(axes, (1, batch, length))
    return [Prompt(None if embeddings is None else embeddings[i], axes[:, i], kept[i]) for i in range(batch)]


def _with_planes(embeddings: Tensor, mask: Tensor, features: Sequence[Tensor]) -> Tensor:
    """[B, S, 1 + len(features), hidden]. Each of `features` has a row for each token that `mask` marks."""
    marked = mask.numpy().reshape(embeddings.shape[:2])
    rows = to_device_of(embeddings, marked.cumsum().reshape(marked.shape) * marked)
    planes = [
        take(paddle.concat([paddle.zeros_like(x[:1]), x]), rows).astype(embeddings.dtype) for x in features
    ]
    return paddle.stack([embeddings, *planes], axis=2)


def is_padded_on_the_left(kept: np.ndarray) -> bool:
    return bool(kept.size and kept[:, -1].all() and (kept[:, 1:] >= kept[:, :-1]).all())


class _Reached(Exception):
    pass


def prompts_of(model: Layer, path: str, inputs: Mapping[str, Any]) -> list[Prompt]:
    """Runs the model's own code, its vision tower included, as far as the stack at `path`."""
    stack = sublayer(model, path)

    def stop(*args: Any, **kwargs: Any) -> None:
        raise _Reached(arguments_of(stack, args, kwargs))

    front = with_replaced(model, {path: with_forward(stack, stop)})
    try:
        contextvars.copy_context().run(front, **front.prepare_inputs_for_generation(**inputs))
    except _Reached as reached:
        return prompts_in(*reached.args)
    raise Declined("its forward does not call its decoder")


def sublayer(model: Layer, path: str) -> Layer:
    for name in path.split("."):
        model = model._sub_layers[name]
    return model
