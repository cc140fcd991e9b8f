"""Patches `generate` to run on the engine where possible, and otherwise on the library's decoding loop."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import paddle
from paddle.nn import Layer

from paddle_fusion.core.origins import package_of
from paddle_fusion.engine import DecoderSpec, DecoderWeights, Engine, Generation, Request
from paddle_fusion.integrations.forms.form import Declined
from paddle_fusion.integrations.generation.decoder import MAX_TOKENS, ModelDecoder
from paddle_fusion.integrations.generation.library_loop import run_librarys_loop
from paddle_fusion.integrations.generation.path import LOOPS, Path, known_path, stacks_in
from paddle_fusion.integrations.generation.prompts import (
    DeclinedAfterStep,
    Inputs,
    PromptReader,
    batch_by_batch,
)
from paddle_fusion.integrations.generation.search import Sampling, Search
from paddle_fusion.integrations.generation.stack import plan_stack
from paddle_fusion.integrations.overrides import installed
from paddle_fusion.integrations.plan import Plan, decline_if_parallel
from paddle_fusion.integrations.verify.known import Known

T = TypeVar("T")

_MAX_ROWS, _PAGE = 64, 64
_LIBRARYS_LOOP = (
    "generate uses our engine, except for calls with beam search, your own logits processors or stopping "
    "criteria, past_key_values, padding that is not on the left, hooks on the decoder, or LoRA."
)

# A predictor's `process` passes no sampling option on to `generate`, so they go round it.
_sampling: ContextVar[Sampling | None] = ContextVar("sampling", default=None)
_deferred: ContextVar[bool] = ContextVar("deferred", default=False)


@contextmanager
def predicting(sampling: Sampling, deferred: bool = False) -> Iterator[None]:
    """In it `generate` obeys `sampling`. If `deferred`, it returns its `Search` in place of the result."""
    tokens = _sampling.set(sampling), _deferred.set(deferred)
    try:
        yield
    finally:
        _sampling.reset(tokens[0])
        _deferred.reset(tokens[1])


def _no_limit(path: Path) -> int:
    return MAX_TOKENS


@dataclass(frozen=True)
class Generate:
    traps: Callable[[Layer], list[str]]  # what is slow in the library's loop
    prompts: PromptReader = batch_by_batch
    cache_limit: Callable[[Path], int] = _no_limit  # the most tokens for which the library's cache is right

    def plan(self, model: Layer, plan: Plan) -> str:
        decline_if_parallel(model)
        runner = Runner(self)
        plan.replace(model, generate=_generate, **{name: runner for name in LOOPS if hasattr(model, name)})
        for stack in stacks_in(model).values():
            plan_stack(stack, plan)
        try:
            path = runner.path.of(model)
            ModelDecoder.read(path, 1, plan.fused().get)
            limit = self.cache_limit(path)
        except Declined as reason:
            plan.notes += [f"generate uses the library's decoding loop: {reason}.", *self.traps(model)]
            return "generate runs the library's loop"
        plan.notes.append(_LIBRARYS_LOOP)
        if limit < MAX_TOKENS:
            plan.notes.append(
                f"Past {limit} tokens the library's cache does not agree with its window, and generate keeps "
                "that answer, in its loop. With use_cache=False it is right, and runs on the engine."
            )
        return "generate runs on the engine, with repetition_penalty"


class Runner:
    """One model's loops. It keeps the model's engine between calls; a copy starts without it."""

    def __init__(self, rule: Generate) -> None:
        self.rule, self.path = rule, Known(known_path)
        self._idle: deque[Engine] = deque(maxlen=1)

    def __reduce__(self) -> tuple[type, tuple[Generate]]:
        return Runner, (self.rule,)

    def __call__(
        self, model: Layer, original: Callable[..., object], /, *args: object, **kwargs: object
    ) -> object:
        if paddle.is_grad_enabled():  # it is called directly, and its scores may need a gradient
            return original(*args, **kwargs)
        search = Search.of(model, original.__name__, *args, **kwargs)
        if (sampling := _sampling.get()) not in (None, Sampling()):
            search = search.with_sampling(sampling)  # type: ignore[arg-type]
        elif not self.knows(model):
            return original(*args, **kwargs)
        if _deferred.get():
            return search
        with predicting(Sampling()):  # this loop's code may call another model's
            return self.run(search)

    def knows(self, model: Layer) -> bool:
        with suppress(Declined):
            return bool(self.path.of(model))
        return False

    def run(self, search: Search) -> object:
        inputs, first_outputs = search.model_inputs, None
        try:
            return self._on_the_engine(search, inputs)
        except DeclinedAfterStep as step:
            first_outputs = step.outputs if step.inputs is inputs else None  # or else of one row alone
        except Declined:
            pass
        return run_librarys_loop(search, self.path.of, first_outputs)

    def _on_the_engine(self, search: Search, inputs: Inputs) -> object:
        path = self.path.of(search.model)
        options, length = self._options(path, search), search.options["max_length"]
        decoder, weights = ModelDecoder.read(path, length), None

        def after_the_tower() -> None:
            """Which may have changed the decoder."""
            nonlocal decoder, weights
            if any(name.startswith(("pixel_values", "images")) for name in inputs):
                decoder = ModelDecoder.read(self.path.of(search.model), length)
                weights = decoder.weights()

        prompts = list(self.rule.prompts(path, [inputs], after_the_tower))
        tokens = len(search.ids) * -(-length // _PAGE) * _PAGE
        with self._engine(decoder.spec, weights or decoder.weights(), _MAX_ROWS, tokens) as engine:
            answers = [engine.submit(x) for x in search.requests(prompts, **options, with_scores=True)]
            _finish(engine, search, answers)
        return search.result(answers, engine._like)

    def run_together(
        self, model: Layer, searches: Iterable[Search], batch_size: int
    ) -> Generator[tuple[paddle.Tensor, paddle.Tensor], None, None]:
        """The results of searches of one row each, in order, each as soon as it is known.

        It ends before the first that the engine cannot serve. An error follows the results before it.
        """
        taken: deque[tuple[Search, dict[str, Any]]] = deque()  # whose prompts are being made
        submitted: deque[Search] = deque()
        errors: list[Exception] = []

        def until_an_error(items: Iterator[T]) -> Iterator[T]:
            try:
                yield from items
            except Exception as error:
                errors.append(error)

        def inputs() -> Iterator[Inputs]:
            checked = 0
            for search in searches:
                if (length := search.options["max_length"]) > checked:
                    ModelDecoder.read(path, checked := 2 * length)
                taken.append((replace(search, inputs={}), self._options(path, search)))  # without its pixels
                yield search.model_inputs

        def requests() -> Iterator[Request]:
            for prompt in self.rule.prompts(path, until_an_error(inputs()), lambda: None):
                search, options = taken.popleft()
                submitted.append(search)
                yield from search.requests([prompt], **options)

        def require_unchanged() -> None:
            """The caller's code runs between results, and a tower's hooks between prompts."""
            now = ModelDecoder.read(self.path.of(model), 1)
            if now.spec != decoder.spec or _versions(now.parameters()) != versions:
                raise Declined("its decoder has changed")

        with suppress(Declined):
            path = self.path.of(model)
            decoder = ModelDecoder.read(path, 1)
            parameters = decoder.parameters()  # kept alive, so that no other object gets their ids
            versions = _versions(parameters)
            with self._engine(decoder.spec, decoder.weights(), batch_size, MAX_TOKENS) as engine:
                finished, due = {}, 0
                for index, answer in engine.stream(until_an_error(requests())):
                    if answer.finish:
                        finished[index] = answer
                    while due in finished:
                        require_unchanged()
                        yield submitted.popleft().result([finished.pop(due)], engine._like)
                        due += 1
            if errors:
                raise errors[-1]  # searches are read ahead of prompts, so this is the earliest row's

    def _options(self, path: Path, search: Search) -> dict[str, Any]:
        limit = MAX_TOKENS if search.inputs.get("use_cache") is False else self.rule.cache_limit(path)
        return search.request_options(limit, path.helpers)

    @contextmanager
    def _engine(self, spec: DecoderSpec, weights: DecoderWeights, rows: int, tokens: int) -> Iterator[Engine]:
        """A call has the engine to itself, so one that overlaps it makes another."""
        engine = None
        rows, tokens, dtype = min(rows, _MAX_ROWS), min(tokens, MAX_TOKENS), weights.embedding.dtype
        with suppress(IndexError):
            engine = self._idle.pop()
        if engine is not None and engine.spec == spec:
            engine._wake(weights, batch_size=rows, cache_tokens=tokens, dtype=dtype)
        else:
            engine = Engine(spec, weights, batch_size=rows, cache_tokens=tokens, dtype=dtype)
        try:
            yield engine
        finally:
            engine._sleep()
            self._idle.append(engine)


def runner_of(model: Layer) -> Runner | None:
    return installed(model, "greedy_search", Runner)


def _versions(parameters: Iterable[object]) -> list[tuple[int, int]]:
    """In-place operations raise a tensor's version. `set_value` does not."""
    return [(id(x), getattr(x, "inplace_version", 0)) for x in parameters]


def _finish(engine: Engine, search: Search, answers: list[Generation]) -> None:
    streamer: Any = search.options.get("streamer")
    streams, streamed = streamer is not None and search.model.config.tensor_parallel_rank == 0, 0
    while not all(x.finish for x in answers):
        engine.step()
        lengths = [len(x.tokens) for x in answers]
        known = min((n for n, x in zip(lengths, answers, strict=True) if not x.finish), default=max(lengths))
        for index in range(streamed, known) if streams else ():
            streamer.put(search.column(answers, index))
        streamed = known
    if streamer is not None:
        streamer.end()


def _generate(model: Layer, original: Callable[..., object], /, *args: object, **kwargs: object) -> object:
    """PaddleX's `generate(inputs, ...)` may drop a keyword, and pass on only the entries of `inputs`."""
    inputs, penalty = args[0] if args else kwargs.get("inputs"), kwargs.get("repetition_penalty")
    if isinstance(inputs, Mapping) and penalty is not None and package_of(type(model).generate) == "paddlex":
        kwargs.pop("inputs", None)
        args = ({**inputs, "repetition_penalty": penalty}, *args[1:])
    return original(*args, **kwargs)
