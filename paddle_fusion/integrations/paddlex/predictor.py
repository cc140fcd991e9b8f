"""The rules for PaddleX's pipeline and predictor, which send a page's crops through the engine together."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from types import SimpleNamespace
from typing import Any

import paddle
from paddle.base import core
from paddlex.utils.device import TemporaryDeviceChanger

from paddle_fusion.core.dispatch import current_scope, in_scope
from paddle_fusion.core.threads import get_num_threads
from paddle_fusion.engine import Request
from paddle_fusion.integrations.generation.rule import runner_of
from paddle_fusion.integrations.generation.search import Search
from paddle_fusion.integrations.overrides import shallow_copy
from paddle_fusion.integrations.plan import Plan

_CALLER = "paddle_fusion_caller"  # the option in which a pipeline's caller reaches its predictor
_CROPS = 64  # the engine's rows; a pipeline also gathers queued pages until it has this many boxes
_OPTIONS = ("max_new_tokens", "skip_special_tokens", "repetition_penalty", "temperature", "top_p")
_OPTIONS += ("min_pixels", "max_pixels", "use_cache")  # type: ignore[assignment]


class Pipeline:
    """It runs its predictor in a worker thread, after a layout model that resets Paddle's thread count."""

    def plan(self, pipeline: Any, plan: Plan) -> str:
        plan.replace(pipeline, predict=self.predict)
        return "the backend and thread count reach the model"

    @staticmethod
    def predict(pipeline: Any, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Iterator[Any]:
        options = {
            _CALLER: (current_scope(), get_num_threads()),
            **(kwargs.pop("vlm_extra_args", None) or {}),
        }
        yield from original(*args, **kwargs, vlm_extra_args=options)


class Predictor:
    """It would read one crop at a time, and ignore the sampling options with a warning."""

    def plan(self, predictor: Any, plan: Plan) -> str:
        plan.replace(predictor, process=self.process, apply=self.apply)
        sampler = predictor.batch_sampler
        if "PaddleOCR-VL" in predictor.model_name:  # whose constructor allows no other size than 1
            size = sampler.batch_size if sampler.batch_size > 1 else _CROPS
            plan.attributes.append((sampler, "_batch_size", size))
        return "crops are read together; temperature, top_p and repetition_penalty reach the model"

    @staticmethod
    def process(predictor: Any, original: Any, /, data: Any, *args: Any, **kwargs: Any) -> Any:
        options = dict(zip(_OPTIONS, args, strict=False), **kwargs)
        return predictor._format_result_dict(list(_texts(predictor, data, len(data), options)), list(data))

    @staticmethod
    def apply(predictor: Any, original: Any, /, input: Any, **options: Any) -> Iterator[Any]:
        """A finished crop makes room for the next, and its result does not wait for the rest of a batch."""
        sampler = predictor.batch_sampler
        items = [item for batch in sampler(input) for item in batch]
        with closing(_texts(predictor, items, sampler.batch_size, options)) as texts:
            one_by_one = shallow_copy(predictor)
            one_by_one.batch_sampler = lambda _: ([item] for item in items)
            one_by_one.process = lambda batch: predictor._format_result_dict([next(texts)], batch)
            yield from type(predictor).apply(one_by_one, input)


def _texts(predictor: Any, items: list[Any], batch_size: int, options: dict[str, Any]) -> Any:
    """A generator. The caller's own code runs between its steps, so each enters the context anew."""
    caller = options.pop(_CALLER, None)
    with closing(_Reading(predictor, options).texts(items, batch_size)) as texts:
        for _ in items:
            scope, threads = caller or (current_scope(), get_num_threads())
            core.set_num_threads(threads)
            with in_scope(scope), TemporaryDeviceChanger(predictor.device), paddle.no_grad():
                text = next(texts)
            yield text


class _Reading:
    def __init__(self, predictor: Any, options: dict[str, Any]) -> None:
        self.predictor, self.options = predictor, options
        sampling = {name: options.pop(name, None) for name in ("repetition_penalty", "temperature", "top_p")}
        Request([0], **{name: x for name, x in sampling.items() if x is not None})  # refuses bad values
        self.sampling = list(sampling.values())
        self.decoders: deque[Callable[[Any], list[str]]] = deque()  # one for each search that is under way

    def search(self, item: Any) -> Search:
        """The predictor's own `process`, with `generate` and what follows it put off."""
        processor, deferring = self.predictor.processor, shallow_copy(self.predictor)

        def postprocess(search: Search, **options: Any) -> Search:
            self.decoders.append(partial(processor.postprocess, **options))
            return search

        deferring.infer = SimpleNamespace(generate=partial(Search.behind, self.predictor.infer))
        deferring.processor = SimpleNamespace(preprocess=processor.preprocess, postprocess=postprocess)
        deferring._format_result_dict = lambda search, _: search
        search = type(deferring).process(deferring, [item], **self.options)
        return search.with_options(*self.sampling)

    def texts(self, items: list[Any], batch_size: int) -> Any:
        model, done = self.predictor.infer, 0
        if (runner := runner_of(model)) and min(len(items), batch_size) > 1:
            for result in runner.run_together(model, map(self.search, items), batch_size):
                yield from self.decoders.popleft()(result)
                done += 1
        for item in items[done:]:  # a bad crop raises here, after the results of those before it
            search = self.search(item)
            yield from self.decoders.pop()(runner.run(search) if runner else search.on_layers())
