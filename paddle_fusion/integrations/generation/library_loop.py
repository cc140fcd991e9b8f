"""Runs a library's known decoding loop with two speed-ups, each only where no user's code can notice it.

The loop reads only the last position's logits, so no others are computed. It hands each KV cache straight
back to the model, so the caches can grow in place.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext, suppress
from typing import Any

from paddle.nn import Layer

from paddle_fusion.integrations.forms.form import Declined
from paddle_fusion.integrations.forms.past import growing_in_place
from paddle_fusion.integrations.generation.decoder import block_proofs, has_plain_head, known_proof
from paddle_fusion.integrations.generation.path import Path
from paddle_fusion.integrations.generation.search import Draw, Search
from paddle_fusion.integrations.overrides import is_hooked, with_replaced
from paddle_fusion.nn.penalty import RepetitionPenalty

PathOf = Callable[[Layer], Path]  # raises `Declined` unless the model is known code


def run_librarys_loop(search: Search, path_of: PathOf, first_outputs: object = None) -> object:
    """`first_outputs` are those of its first step, if that has been run."""
    try:
        grows = _pasts_are_unseen(path_of(search.model), search)
    except Declined:
        if first_outputs is None:
            return search.in_the_librarys_loop(search.model)
        grows = False
    past: Any = search.inputs.get("past_key_values")
    try:
        with growing_in_place() if grows else nullcontext():
            return search.in_the_librarys_loop(_LastLogitsOnly(search.model, path_of, first_outputs))
    finally:
        for entry in past.layers if grows and past is not None else ():
            if entry.is_initialized:  # the caller's cache keeps no view of a larger buffer
                entry.keys, entry.values = entry.keys.contiguous(), entry.values.contiguous()


class _LastLogitsOnly:
    """Stands in for the model. It looks at the model anew at each step, since a processor may change it."""

    def __init__(self, model: Layer, path_of: PathOf, first_outputs: object) -> None:
        self._model, self._path_of, self._waiting = model, path_of, first_outputs

    def __getattr__(self, name: str) -> object:
        return getattr(self._model, name)

    def __call__(self, **inputs: Any) -> object:
        if (outputs := self._waiting) is not None:
            self._waiting = None
            return outputs
        ids = inputs.get("input_ids")
        is_one_token = ids is not None and ids.shape[-1] == 1
        has_loss = inputs.get("labels") is not None  # which reads every position
        if is_one_token or has_loss or (path := self._unwatched_path()) is None:
            return self._model(**inputs)
        return with_replaced(self._model, {"lm_head": path.last_position_head()})(**inputs)

    def _unwatched_path(self) -> Path | None:
        with suppress(Declined):
            path = self._path_of(self._model)
            return path if has_plain_head(path) and not any(map(is_hooked, path.outer.values())) else None
        return None


def _pasts_are_unseen(path: Path, search: Search) -> bool:
    """The user's code, run by the loop, may hold the cache or call the model with one of its own."""
    try:
        block_proofs(path)
        known_proof("its last norm", path.stack.norm)
    except Declined:
        return False
    if search.options.get("streamer") is not None or search.options.get("stopping_criteria"):
        return False
    given = [x for x in (search.inputs.get("past_key_values"), *search.processors) if x is not None]
    are_known = {type(x) for x in given} <= {*path.helpers, RepetitionPenalty, Draw}
    return are_known and not any(map(is_hooked, search.model.sublayers(include_self=True)))
