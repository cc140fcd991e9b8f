"""`Search`: the arguments of one call to a library's decoding loop, converted to engine requests."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import paddle
from paddle import Tensor
from paddle.nn import Layer

from paddle_fusion.core.tensors import dtype_name, is_auto_parallel, to_device_of
from paddle_fusion.engine import Generation
from paddle_fusion.engine.request import LibraryRequest
from paddle_fusion.integrations.forms.form import Declined
from paddle_fusion.integrations.generation.prompts import Prompt
from paddle_fusion.nn.penalty import RepetitionPenalty
from paddle_fusion.ops.sample import sample

Processor = Callable[[Tensor, Tensor], Tensor]

_LOOP_OPTIONS = ("stopping_criteria", "fast_ptq_sampling", "synced_gpus")
_LOOP_INPUTS = ("past_key_values", "cache", "cache_position", "inputs_embeds", "labels", "logits_to_keep")
_LOOP_FLAGS = ("output_attentions", "output_hidden_states")
_PENALTIES = ("RepetitionPenalty", "RepetitionPenaltyLogitsProcessor")  # ours, and the libraries'


class Sampling(NamedTuple):
    """A predictor's options. A temperature replaces the model's own way of decoding, and 0 is greedy."""

    repetition_penalty: float | None = None
    temperature: float | None = None
    top_p: float | None = None


@dataclass(frozen=True)
class Draw:
    """A last logits processor, after which the greedy choice is a sampled token."""

    temperature: float
    top_p: float

    def __call__(self, ids: Tensor, logits: Tensor) -> Tensor:
        return paddle.nn.functional.one_hot(sample(logits, **vars(self)), logits.shape[1])


def _parameters(model: Layer, loop: str) -> list[str]:
    """Those of the library's own method, whatever a subclass has made of it."""
    method = next(vars(cls)[loop] for cls in reversed(type(model).__mro__) if loop in vars(cls))
    return [x.name for x in inspect.signature(method).parameters.values() if x.kind is not x.VAR_KEYWORD][1:]


@dataclass(frozen=True)
class Search:
    model: Layer
    loop: str  # the method's name
    options: dict[str, Any]  # its named arguments
    inputs: dict[str, Any]  # the others, which are the model's

    @classmethod
    def of(cls, model: Layer, loop: str, /, *args: object, **kwargs: object) -> Search:
        named = _parameters(model, loop)
        given = dict(zip(named, args, strict=False), **kwargs)
        return cls(model, loop, {key: given.pop(key) for key in named if key in given}, given)

    @property
    def ids(self) -> Tensor:
        return self.options["input_ids"]

    @property
    def model_inputs(self) -> dict[str, Any]:
        return {"input_ids": self.ids, "use_cache": True, **self.inputs}  # the loops' default

    @property
    def processors(self) -> list[Processor]:
        given = self.options["logits_processors"]
        return [] if given is None else list(getattr(given, "_processors", {None: given}).values())

    def with_sampling(self, sampling: Sampling) -> Search:
        penalty, temperature, top_p = sampling
        loop, options, processors = self.loop, dict(self.options), self.processors
        if penalty is not None:
            others = [x for x in processors if type(x).__name__ not in _PENALTIES]
            processors = [RepetitionPenalty(penalty), *others]
        if temperature is not None:
            loop, taken = "greedy_search", _parameters(self.model, "greedy_search")
            options = {key: x for key, x in options.items() if key in taken}
            processors += [Draw(temperature, 1.0 if top_p is None else top_p)]
        elif loop == "sample" and top_p is not None:
            options["top_p"] = top_p
        options["logits_processors"] = type(self.options["logits_processors"])(processors)
        return replace(self, loop=loop, options=options)

    def in_the_librarys_loop(self, stand_in: object) -> object:
        """`stand_in` is the model, or an object that acts as it does."""
        return getattr(type(self.model), self.loop)(stand_in, **self.options, **self.inputs)

    def request_options(self, max_length: int, known: frozenset[type]) -> dict[str, Any]:
        """Those of each row's request. Raises `Declined` for what the engine lacks."""
        options, eos = self.options, self.options["eos_token_id"]
        if self.loop not in ("greedy_search", "sample") or options.get("min_tokens_to_keep", 1) > 1:
            raise Declined("it keeps several candidates")
        if is_auto_parallel(*self.model_inputs.values()):
            raise Declined("its inputs are auto-parallel")
        lacking = [name for name in _LOOP_OPTIONS if options.get(name)]
        lacking += [name for name in _LOOP_FLAGS if self.inputs.get(name)]
        if lacking := lacking + [name for name in _LOOP_INPUTS if self.inputs.get(name) is not None]:
            raise Declined(f"it is given {', '.join(lacking)}")
        if any(
            options.get(name) is not None and type(options[name]) not in known
            for name in ("logits_processors", "stopping_criteria")
        ):
            raise Declined("its list of processors or criteria is not known code")
        positions = self.inputs.get("position_ids")
        if positions is not None and (positions.ndim != 2 or (positions[:, -1] < positions.max(1)).any()):
            raise Declined("its last position is not its largest")
        if not 0 < self.ids.shape[1] < (options["max_length"] or 0) <= max_length:
            raise Declined(f"it is not limited to {max_length} tokens")
        stops = [] if eos is None else paddle.utils.flatten(eos)  # any one of nested lists ends a row
        if not all(isinstance(x, int) for x in (*stops, options["pad_token_id"] if stops else 0)):
            raise Declined("its eos_token_id or pad_token_id is not an integer")
        request: dict[str, Any] = _processed(self.processors, known) | {
            "max_new_tokens": options["max_length"] - self.ids.shape[1],
            "stop_tokens": [token for token in stops if token >= 0],
        }
        if self.loop == "sample":
            defaults = {"temperature": 1.0, "top_k": 0, "top_p": 1.0}
            request |= {key: x if options.get(key) is None else options[key] for key, x in defaults.items()}
            if not request["temperature"]:
                raise Declined("the library divides by its temperature")
        try:
            LibraryRequest([0], **request)
        except (TypeError, ValueError) as error:  # the library has its own idea of such a value
            raise Declined(str(error)) from error
        return request

    def requests(self, prompts: Iterable[Prompt], **options: Any) -> Iterable[LibraryRequest]:
        for ids, (embeddings, positions, kept) in zip(self.ids.numpy(), prompts, strict=True):
            yield LibraryRequest(
                ids, embeddings=embeddings, position_ids=positions, attention_mask=kept, **options
            )

    def column(self, answers: Sequence[Generation], index: int) -> Tensor:
        """Each row's token of that number, or padding, as a streamer takes them."""
        pad = self.options["pad_token_id"]
        column = [[x.tokens[index] if index < len(x.tokens) else pad] for x in answers]
        return paddle.to_tensor(column, self.ids.dtype, paddle.CPUPlace())

    def result(self, answers: Sequence[Generation], like: Tensor) -> tuple[Tensor, Tensor]:
        """The new ids [B, T], padded after each row's end, and each row's mean score [B, 1].

        `like` has the activations' dtype and device.
        """
        for answer in answers:
            if answer.error:
                raise ValueError(answer.error)
        longest = max(len(x.tokens) for x in answers)
        padded = [x.tokens + [self.options["pad_token_id"]] * (longest - len(x.tokens)) for x in answers]
        ids = to_device_of(self.ids, np.array(padded, "int64")).astype(self.ids.dtype)
        # The library adds logits to scores of the default dtype, which promotes the two.
        dtypes = {dtype_name(like), paddle.get_default_dtype()}
        means = [[np.mean(x.scores or 0)] for x in answers]
        scores = to_device_of(like, np.array(means, "float64" if "float64" in dtypes else "float32"))
        ids = ids if self.options.get("trunc_input", True) else paddle.concat([self.ids, ids], axis=1)
        return ids, scores.astype(like.dtype) if len(dtypes) == 1 else scores


def _processed(processors: Sequence[Any], known: frozenset[type]) -> dict[str, Any]:
    """The engine penalises, then bans, then draws, each at most once."""
    options: dict[str, Any] = {}
    for processor in processors:
        name = type(processor).__name__
        if type(processor) not in (*known, RepetitionPenalty, Draw):
            raise Declined(f"its {name} is not known code")
        if name in _PENALTIES and not options:
            options["repetition_penalty"] = processor.penalty
        elif name == "NoRepeatNGramLogitsProcessor" and options.keys() <= {"repetition_penalty"}:
            options["no_repeat_ngram_size"] = processor.ngram_size
        elif name == "Draw":
            options |= vars(processor)
        else:
            raise Declined(f"it has a {name}")
    return options
