"""Patching rules for PaddleX's pipeline and predictor, which batch a page's crops on the engine."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterator
from contextlib import AbstractContextManager, closing
from itertools import islice, takewhile
from typing import Any, NamedTuple, TypeVar

import paddle
from paddle.base import core
from paddle.nn import Layer
from paddlex.inference.models.doc_vlm import predictor as stock
from paddlex.inference.models.doc_vlm.predictor import DocVLMLocalPredictor
from paddlex.utils.device import TemporaryDeviceChanger

from paddle_fusion.core.dispatch import Scope, current_scope, in_scope
from paddle_fusion.core.origins import package_of
from paddle_fusion.core.threads import get_num_threads
from paddle_fusion.engine import Request
from paddle_fusion.integrations.forms.form import Declined
from paddle_fusion.integrations.generation.rule import Runner, predicting, runner_of
from paddle_fusion.integrations.generation.search import Sampling, Search
from paddle_fusion.integrations.overrides import Override, is_ours
from paddle_fusion.integrations.paddlex.read_ahead import Item, ReadAhead
from paddle_fusion.integrations.plan import Plan
from paddle_fusion.integrations.verify.guards import Guards
from paddle_fusion.integrations.verify.known import Walk
from paddle_fusion.nn.penalty import RepetitionPenalty

T = TypeVar("T")
Sampler = Callable[[object], Iterator[list[Item]]]  # an input's items, in batches

_CALLER = "paddle_fusion_caller"  # the option in which a pipeline's caller reaches its predictor
_CROPS = 64  # the engine's batch size, until the user sets one
_OPTIONS = ["max_new_tokens", "skip_special_tokens", "repetition_penalty", "temperature", "top_p"]
_OPTIONS += ["min_pixels", "max_pixels", "use_cache"]


class _Caller(NamedTuple):
    """What a pipeline's worker thread takes over from the thread that called it."""

    scope: Scope
    threads: int


class _Default(int):
    """A batch size that the user has not set. PaddleX must go on seeing its own value.

    Its pipeline would otherwise group more pages, and the pages of a group can lose each other's figures.
    """


class Pipeline:
    """It runs its predictor in a worker thread, after a layout model that resets Paddle's thread count."""

    def plan(self, pipeline: object, plan: Plan) -> str:
        plan.replace(pipeline, predict=self.predict)
        return "the backend and thread count reach the model"

    @staticmethod
    def predict(
        pipeline: object, original: Callable[..., Iterator[object]], /, *args: object, **kwargs: Any
    ) -> Iterator[object]:
        if _takes_caller(getattr(pipeline, "vl_rec_model", None)):
            caller = _Caller(current_scope(), get_num_threads())
            kwargs["vlm_extra_args"] = {_CALLER: caller, **(kwargs.get("vlm_extra_args") or {})}
        yield from original(*args, **kwargs)


class Predictor:
    """It would read one crop at a time, and ignore the sampling options with a warning."""

    def plan(self, predictor: DocVLMLocalPredictor, plan: Plan) -> str:
        plan.replace(predictor, process=self.process, apply=self.apply)
        if reason := _why_not_known(predictor):
            return f"the backend and thread count reach the model; crops are not batched, as {reason}"
        sampler = predictor.batch_sampler
        if _is_ocr(predictor):  # whose constructor allows no other size than 1
            size = sampler.batch_size if sampler.batch_size > 1 else _Default(1)
            plan.attributes.append((sampler, "_batch_size", size))
            plan.replace(sampler, sample=_one_crop_at_a_time)
        return "crops are batched; temperature, top_p and repetition_penalty reach the model"

    @staticmethod
    def process(
        predictor: DocVLMLocalPredictor,
        original: Callable[..., object],
        /,
        data: list[Item],
        *args: object,
        **kwargs: object,
    ) -> object:
        if _why_not_known(predictor):
            return original(data, *args, **kwargs)
        options = dict(zip(_OPTIONS, args, strict=False), **kwargs)
        texts = list(_texts(predictor, ReadAhead(data), len(data), options))
        return predictor._format_result_dict(texts, list(data))

    @staticmethod
    def apply(
        predictor: DocVLMLocalPredictor,
        original: Callable[..., Iterator[object]],
        /,
        input: object,
        **options: Any,
    ) -> Iterator[object]:
        """A finished crop makes room for the next, and its result does not wait for the rest of a batch."""
        sampler = predictor.batch_sampler
        # PaddleX treats an input's own "result" as one more result.
        if _why_not_known(predictor) or any("result" in item for item in _items(sampler, input)):
            caller = options.pop(_CALLER, None)
            yield from _each_step_as(caller, original(input, **options))
            return
        size = _CROPS if isinstance(sampler.batch_size, _Default) else sampler.batch_size
        done = 0
        while items := list(_items(sampler, input))[done:]:
            crops, end = ReadAhead(items), done + len(items)
            with closing(_texts(predictor, crops, size, dict(options))) as texts:
                for item, text in zip(crops.until_changed(input, done), texts, strict=False):
                    done += 1
                    columns = predictor._format_result_dict([text], [item])
                    yield predictor.result_class({"result": text} | {key: x[0] for key, x in columns.items()})
            if done < end:  # the caller changes its input, so waste less on reading ahead
                size = max(1, size // 2)


def _one_crop_at_a_time(sampler: object, original: Sampler, /, inputs: object) -> Iterator[list[Item]]:
    """A batch size above 1 is the engine's. PaddleX's own `process` cannot take crops of different sizes."""
    return ([item] for item in _items(original, inputs))


def _items(sample: Sampler, inputs: object) -> Iterator[Item]:
    return (item for batch in sample(inputs) for item in batch)


def _is_ocr(predictor: DocVLMLocalPredictor) -> bool:
    return stock.is_in_group(predictor.model_name, "PaddleOCR-VL")


def _why_not_known(predictor: DocVLMLocalPredictor) -> str | None:
    """Of the two methods whose steps are taken here, in another order."""
    walk = Walk(Guards(predictor), lambda _: True)
    for name in ("process", "apply"):
        if name in vars(predictor) and not isinstance(vars(predictor)[name], Override):
            return f"it has a {name} of its own"
        try:
            walk.method(type(predictor), name)
        except Declined as reason:
            return str(reason)
    # They call these, which then get their crops in another order too.
    for owner, names in (
        (predictor, ("_switch_inputs_to_device", "_format_result_dict")),
        (predictor.batch_sampler, ("__call__", "sample")),
        (predictor.processor, ("preprocess", "postprocess")),
    ):
        for name in names:
            if not _is_paddlexs(owner, name):
                return f"{type(owner).__name__}.{name} is not PaddleX's own"
    return None


def _is_paddlexs(owner: object, name: str) -> bool:
    is_replaced = name in vars(owner) and not is_ours(vars(owner), name)
    return not is_replaced and package_of(getattr(type(owner), name, None)) == "paddlex"


def _takes_caller(predictor: DocVLMLocalPredictor) -> bool:
    """Whether an option reaches our `apply` through PaddleX's code alone. Other code may refuse it."""
    return (
        isinstance(getattr(predictor, "__dict__", {}).get("apply"), Override)
        and predictor.predict == predictor.__call__  # as its constructor sets it
        and _is_paddlexs(predictor, "__call__")
    )


def _each_step_as(caller: _Caller | None, results: Iterator[T]) -> Iterator[T]:
    while True:
        with _as_caller(caller):
            step = list(islice(results, 1))
        if not step:
            return
        yield step[0]


def _as_caller(caller: _Caller | None) -> AbstractContextManager[object]:
    scope, threads = caller or (current_scope(), get_num_threads())
    core.set_num_threads(threads)
    return in_scope(scope)


def _texts(
    predictor: DocVLMLocalPredictor, crops: ReadAhead, batch_size: int, options: dict[str, Any]
) -> Generator[str, None, None]:
    """The caller's own code runs between its steps, so each enters the context anew."""
    caller = options.pop(_CALLER, None)
    sampling = Sampling(*(options.pop(name, None) for name in Sampling._fields))
    Request([0], **{name: x for name, x in sampling._asdict().items() if x is not None})  # refuses bad values
    with closing(_read(predictor, crops, batch_size, sampling, options)) as texts:
        for _ in crops.items:
            with _as_caller(caller), TemporaryDeviceChanger(predictor.device), paddle.no_grad():
                text = next(texts)
            yield text


def _may_ask_twice(model: Layer) -> bool:
    """A crop that the engine declines starts again, and a user's `get_logits_processor` may have state."""
    own = vars(model).get("get_logits_processor")
    return own is None or getattr(own, "__module__", None) == RepetitionPenalty.__module__


def _read(
    predictor: DocVLMLocalPredictor,
    crops: ReadAhead,
    batch_size: int,
    sampling: Sampling,
    options: dict[str, Any],
) -> Generator[str, None, None]:
    """Together as far as the engine serves, and the rest by the predictor's own `process`."""

    def given(*names: str) -> dict[str, Any]:
        return {name: options[name] for name in names if options.get(name) is not None}

    def search(runner: Runner, item: Item) -> Search:
        runner.path.of(model)  # the caller may have changed it since the last result
        inputs = predictor._switch_inputs_to_device(predictor.processor.preprocess([item], **pixels))
        with predicting(sampling, deferred=True):
            return model.generate(inputs, **limit | given("max_new_tokens", "use_cache"))

    model, pixels, done = predictor.infer, given("min_pixels", "max_pixels"), 0
    limit = {"max_new_tokens": stock.PADDLEOCR_VL_MAX_NEW_TOKENS} if _is_ocr(predictor) else {}
    warns = pixels and not _is_ocr(predictor)
    runner = runner_of(model)
    if not runner:  # PaddleX then warns that it ignores them
        options = options | sampling._asdict()
    elif min(len(crops.items), batch_size) > 1 and not warns and _may_ask_twice(model):
        with closing(runner.run_together(model, (search(runner, x) for x in crops), batch_size)) as results:
            for result in takewhile(lambda _: predictor.infer is model, results):
                yield from predictor.processor.postprocess(result, **given("skip_special_tokens"))
                done += 1
    for item in crops.items[done:]:
        with predicting(sampling):
            text = type(predictor).process(predictor, [item], **options)["result"][-1]
        yield text
