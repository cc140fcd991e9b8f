"""The rule for `generate`, and what then runs a search: the engine where it can, and else the layers."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import tee
from typing import Any

import paddle
from paddle.nn import Layer

from paddle_fusion.engine import Engine, Generation
from paddle_fusion.integrations.forms.form import Declined
from paddle_fusion.integrations.forms.linears import FusedHead, Head
from paddle_fusion.integrations.generation.decoder import ModelDecoder
from paddle_fusion.integrations.generation.rehearsal import MAX_TOKENS
from paddle_fusion.integrations.generation.search import SEARCHES, Search
from paddle_fusion.integrations.generation.stack import Prompt, prompts_of
from paddle_fusion.integrations.overrides import installed
from paddle_fusion.integrations.plan import Plan, decline_if_parallel
from paddle_fusion.nn.penalty import RepetitionPenalty

# (the model, its stack's path, batches of its inputs) -> a prompt for each row, made as it is needed
PromptReader = Callable[[Layer, str, Iterable[Mapping[str, Any]]], Iterator[Prompt]]

_MAX_ROWS, _PAGE = 64, 64
_LAYER_PATH = (
    "generate leaves the engine for the layer path with beams, logits processors or stopping criteria of "
    "your own, a past, padding that is not on the left, hooks on the decoder, or LoRA."
)


def _batch_by_batch(model: Layer, path: str, batches: Iterable[Mapping[str, Any]]) -> Iterator[Prompt]:
    for inputs in batches:
        yield from prompts_of(model, path, inputs)


@dataclass(frozen=True)
class Generate:
    """`traps(model)` lists what is slow on the layer path."""

    traps: Callable[[Layer], list[str]]
    head: Head
    prompts: PromptReader = _batch_by_batch

    def plan(self, model: Layer, plan: Plan) -> str:
        decline_if_parallel(model)
        runner = Runner(self.prompts, self._proved_head(model.lm_head, plan))
        searches = {name: runner for name in SEARCHES if hasattr(model, name)}
        plan.replace(model, generate=_generate, get_logits_processor=_get_logits_processor, **searches)
        try:
            limit = ModelDecoder.read(model, runner.head, fused=plan.fused().get).spec.max_length
        except Declined as reason:
            plan.notes += [f"generate takes the layer path: {reason}.", *self.traps(model)]
            return "last-position logits and repetition_penalty in generate"
        plan.notes.append(_LAYER_PATH)
        if limit < MAX_TOKENS:
            plan.notes.append(
                f"Past {limit} tokens the library's cache does not agree with its window, and generate keeps "
                "that answer, on the layer path. With use_cache=False it is right, and runs on the engine."
            )
        return "generate runs on the engine, with repetition_penalty"

    def _proved_head(self, head: Layer, plan: Plan) -> FusedHead | None:
        if isinstance(head, paddle.nn.Linear) or "weight" not in head._parameters:
            return None
        form = self.head.form(head)
        try:
            plan.proofs.get(head) or plan.verifier.verify(head, [form])
        except Declined:
            return None
        return form


@dataclass(frozen=True)
class Runner:
    prompts: PromptReader
    head: FusedHead | None

    def __call__(self, model: Layer, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        return self.run(Search.of(model, original.__name__, *args, **kwargs))

    @paddle.no_grad()
    def run(self, search: Search) -> Any:
        rows = len(search.ids)
        try:
            decoder = ModelDecoder.read(search.model, self.head, bool(search.inputs.get("use_cache", True)))
            options = search.request_options(decoder.spec.max_length)
            needed = rows * -(-search.options["max_length"] // _PAGE) * _PAGE
            engine = decoder.engine(_MAX_ROWS, min(needed, MAX_TOKENS))
            prompts = list(self.prompts(search.model, decoder.path, [search.model_inputs]))
        except Declined:
            return search.on_layers()
        answers = [engine.submit(x) for x in search.requests(prompts, **options, with_scores=True)]
        _finish(engine, search, answers)
        return search.result(answers)

    def run_together(self, model: Layer, searches: Iterable[Search], batch_size: int) -> Iterator[Any]:
        """The results of searches of one row each, in order, each as soon as it is known.

        It ends before the first that cannot be read or that the engine cannot serve: `run` then says why.
        """
        try:
            decoder = ModelDecoder.read(model, self.head)
            engine = decoder.engine(min(batch_size, _MAX_ROWS))
        except Declined:
            return
        taken: dict[int, Search] = {}

        def requests() -> Iterator[Any]:
            ahead, behind = tee(
                (search, search.request_options(decoder.spec.max_length)) for search in searches
            )
            prompts = self.prompts(model, decoder.path, (search.model_inputs for search, _ in ahead))
            try:
                for index, (prompt, (search, options)) in enumerate(zip(prompts, behind, strict=True)):
                    taken[index] = Search(model, search.name, search.options, {})  # without its pixels
                    yield from search.requests([prompt], **options)
            except Exception:
                return

        finished, due = {}, 0
        for index, answer in engine.stream(requests()):
            if answer.finish:
                finished[index] = answer
            while due in finished:
                yield taken.pop(due).result([finished.pop(due)])
                due += 1


def runner_of(model: Layer) -> Runner | None:
    return installed(model, "greedy_search", Runner)


def _finish(engine: Engine, search: Search, answers: list[Generation]) -> None:
    streamer: Any = search.options.get("streamer")
    streamed = 0
    while not all(x.finish for x in answers):
        engine.step()
        lengths = [len(x.tokens) for x in answers]
        known = min((n for n, x in zip(lengths, answers, strict=True) if not x.finish), default=max(lengths))
        for index in range(streamed, known) if streamer is not None else ():
            streamer.put(search.column(answers, index))
        streamed = known
    if streamer is not None:
        streamer.end()


def _generate(model: Layer, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """PaddleX's `generate(inputs, ...)` may drop a keyword, and pass on only the entries of `inputs`."""
    inputs = args[0] if args else kwargs.get("inputs")
    if isinstance(inputs, Mapping) and kwargs.get("repetition_penalty") is not None:
        kwargs.pop("inputs", None)
        args = ({**inputs, "repetition_penalty": kwargs["repetition_penalty"]}, *args[1:])
    return original(*args, **kwargs)


def _get_logits_processor(model: Layer, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    penalty = kwargs.pop("repetition_penalty", None)
    processors = original(*args, **kwargs)
    if penalty is not None and penalty != 1:
        processors.append(RepetitionPenalty(penalty))
    return processors
