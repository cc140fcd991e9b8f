"""Batches PaddleOCR-VL's prompts, each of which holds one crop (a layout block cut from a page).

The model's forward takes only one sequence, and its vision tower lets all the images of a call attend to each
other. So small crops are packed into one sequence, and the tower is run with each crop attending only to
itself.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import paddle
from paddle.nn import Layer

from paddle_fusion.core.device import get_env_device
from paddle_fusion.core.stock_layers import LayerNorm, Linear
from paddle_fusion.core.tensors import to_device_of
from paddle_fusion.core.threads import get_num_threads
from paddle_fusion.integrations.forms.block import FusedBlock
from paddle_fusion.integrations.forms.form import Declined
from paddle_fusion.integrations.generation.path import Path
from paddle_fusion.integrations.generation.prompts import (
    Check,
    Inputs,
    Prompt,
    batch_by_batch,
    is_padded_on_the_left,
    prompts_of,
)
from paddle_fusion.integrations.overrides import is_hooked, with_forward, with_replaced
from paddle_fusion.integrations.serving import FusedForward, fused_forward
from paddle_fusion.integrations.verify.guards import Guards
from paddle_fusion.integrations.verify.known import Known, Walk
from paddle_fusion.nn.model_linears import PackedLinear

if TYPE_CHECKING:
    from paddlex.inference.models.doc_vlm.modeling.paddleocr_vl._config import PaddleOCRVLConfig

_BLOCKS = "visual.vision_model.encoder.layers"
_JOINED = {"input_ids": 1, "attention_mask": 1, "pixel_values": 0, "image_grid_thw": 0}  # along these axes


def patches_in_a_pack() -> int:
    """Enough rows that reading the weights, and starting each kernel, no longer show."""
    return max(512, 128 * get_num_threads()) if get_env_device() == "cpu" else 8192


class PackedPrompts:
    """Rows are joined only while the tower and the projector are known code, with no hook."""

    def __init__(self, model: Layer) -> None:
        self._tower = Known(_known_tower)
        with suppress(Declined):
            self._tower.of(model)

    def __call__(self, path: Path, batches: Iterable[Inputs], check: Check) -> Iterator[Prompt]:
        model, limit = path.outer[""], patches_in_a_pack()
        can_pack = self._with_packing_tower(model) is not None
        pack: list[Inputs] = []
        for row in (row for inputs in batches for row in _rows(model.config, inputs)):
            joins = can_pack and _is_one_crop(model.config, row) and _patches([row]) <= limit // 2
            if pack and not (joins and _patches([*pack, row]) <= limit):
                yield from self._together(path, pack, check)
                pack = []
            if joins:
                pack.append(row)
            else:
                yield from prompts_of(model, path, row, check)
        if pack:
            yield from self._together(path, pack, check)

    def _together(self, path: Path, rows: list[Inputs], check: Check) -> Iterator[Prompt]:
        """The tower is read anew for each pack, since a predictor's caller runs between them."""
        if (packing := self._with_packing_tower(path.outer[""])) is None:
            return batch_by_batch(path, rows, check)
        return _prompts_of_pack(packing, path, rows)

    def _with_packing_tower(self, model: Layer) -> Layer | None:
        try:
            self._tower.of(model)
        except Declined:
            return None
        if any(is_hooked(x) for part in (model.visual, model.mlp_AR) for x in part.sublayers(True)):
            return None
        blocks = {}
        for name, block in model.visual.vision_model.encoder.layers._sub_layers.items():  # with repeats
            verified = (fused := fused_forward(block)) and fused.verified(block)
            if not (fused and verified and isinstance(verified.form, FusedBlock) and verified.proof.is_known):
                return None
            blocks[f"{_BLOCKS}.{name}"] = with_forward(block, partial(_run_packed, block, fused))
        return with_replaced(model, blocks)


def _known_tower(model: Layer, guards: Guards) -> None:
    """The blocks have proofs of their own, and the pooling head is not called."""
    visual = _sublayer(guards, model, "visual")
    tower = _sublayer(guards, visual, "vision_model")
    blocks = _sublayer(guards, _sublayer(guards, tower, "encoder"), "layers")
    if guards.type_of(_sublayer(guards, tower, "post_layernorm")) is not LayerNorm:
        raise Declined("its last layer may mix the patches of several crops")
    apart = [*blocks._sub_layers.values(), tower._sub_layers.get("head")]
    Walk(guards, lambda x: x in apart or type(x) in (Linear, PackedLinear)).run(visual, "forward")
    projector = _sublayer(guards, model, "mlp_AR")  # its parts get one image at a time
    Walk(guards, lambda _: True).run(projector, "forward")


def _sublayer(guards: Guards, layer: Layer, name: str) -> Layer:
    found = guards.in_instance(layer, name)
    if not isinstance(found, Layer) or found is not layer._sub_layers.get(name):
        raise Declined(f"its {name} is not a sublayer")
    return found


def _patches(rows: Iterable[Inputs]) -> int:
    return sum(len(row["pixel_values"]) for row in rows)


def _rows(config: PaddleOCRVLConfig, inputs: Inputs) -> Iterator[Inputs]:
    """Each row of a batch, with the images that its tokens stand for."""
    ids, mask, grids = inputs["input_ids"], inputs["attention_mask"], inputs.get("image_grid_thw")
    if len(ids) == 1:
        yield inputs
        return
    image_ends = np.cumsum([0, *([] if grids is None else grids.numpy().prod(1))])
    tokens = (ids.numpy() == config.image_token_id).sum(1)
    row_ends = np.cumsum([0, *tokens]) * config.vision_config.spatial_merge_size**2
    if row_ends[-1] != image_ends[-1] or not np.isin(row_ends, image_ends).all():
        raise ValueError(
            f"input_ids has rows of {tokens.tolist()} image tokens; expected those of whole images, "
            f"which have {np.diff(image_ends).tolist()} patches"
        )
    if mask.ndim != 2 or not is_padded_on_the_left(mask.numpy() != 0):
        raise ValueError("attention_mask is not padding on the left; expected that, for a batch")
    images = np.searchsorted(image_ends, row_ends).tolist()
    for i, (start, stop) in enumerate(zip(row_ends.tolist(), row_ends[1:].tolist(), strict=False)):
        row = {**inputs, "input_ids": ids[i : i + 1], "attention_mask": mask[i : i + 1]}
        row["pixel_values"] = inputs["pixel_values"][start:stop] if stop > start else None
        row["image_grid_thw"] = grids[images[i] : images[i + 1]] if stop > start else None  # type: ignore[index]
        yield row


def _is_one_crop(config: PaddleOCRVLConfig, row: Inputs) -> bool:
    """Whether the row's image and positions are its own, whatever comes before and after it."""
    tensors = {name for name, x in row.items() if isinstance(x, paddle.Tensor)}
    tensors.discard("position_ids")  # the tokenizer gives them, and the model makes its own
    if tensors != _JOINED.keys() or len(row["image_grid_thw"]) != 1 or row["attention_mask"].ndim != 2:
        return False
    ids = row["input_ids"].numpy()[0]
    starts, image = (np.flatnonzero(ids == x) for x in (config.vision_start_token_id, config.image_token_id))
    tokens = _patches([row]) // config.vision_config.spatial_merge_size**2
    is_whole = len(starts) == 1 and np.array_equal(image, starts[0] + 1 + np.arange(tokens))
    return is_whole and is_padded_on_the_left(row["attention_mask"].numpy() != 0)


def _prompts_of_pack(packing: Layer, path: Path, rows: list[Inputs]) -> Iterator[Prompt]:
    masks = [row["attention_mask"].numpy()[0] != 0 for row in rows]
    joined = {name: paddle.concat([row[name] for row in rows], axis) for name, axis in _JOINED.items()}
    # Padding is unmasked, so that the one row is plain. It only shifts the positions, which are moved back.
    joined["attention_mask"] = to_device_of(joined["input_ids"], np.ones(joined["input_ids"].shape, "int64"))
    ((embeddings, positions, _),) = prompts_of(packing, path, {**rows[0], **joined})
    start = 0
    for kept in masks:
        own = slice(start, start := start + len(kept))
        first = positions[:, own][:, kept].min()
        prompt = Prompt(embeddings[own], (positions[:, own] - first) * kept, kept)  # type: ignore[index]
        # The forward has stored the pack's, and a later call by hand goes on from the crop's.
        packing.rope_deltas_var.set(to_device_of(embeddings, np.array([[prompt.rope_delta]], "int64")))
        yield prompt


def _run_packed(block: Layer, fused: FusedForward, /, *args: object, **kwargs: object) -> object:
    form, call = fused.form_for(block, args, kwargs)
    if (
        not isinstance(form, FusedBlock)
        or call is None
        or call.get("cu_seqlens") is None
        or not form.accepts(block, call)
    ):
        raise Declined("its tower calls its blocks in a way that is not fused")
    return replace(form, attention=replace(form.attention, packed=True)).run(block, call)
