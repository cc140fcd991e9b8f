"""One call of a library's decoding loop, once `generate` has settled its options."""

from __future__ import annotations

import inspect
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import paddle
from paddle import Tensor
from paddle.nn import Layer

from paddle_fusion.core.portable import masked_fill
from paddle_fusion.core.tensors import to_device_of
from paddle_fusion.engine import Generation, Request
from paddle_fusion.integrations.forms.form import Declined
from paddle_fusion.integrations.generation.stack import Prompt
from paddle_fusion.integrations.overrides import shallow_copy
from paddle_fusion.nn.penalty import RepetitionPenalty
from paddle_fusion.ops.sample import sample

SEARCHES = ("greedy_search", "sample", "beam_search", "group_beam_search")
_LOOP_ONLY = ("stopping_criteria", "fast_ptq_sampling", "synced_gpus")
_INPUTS_FOR_LAYERS = ("past_key_values", "cache", "inputs_embeds", "labels")


@dataclass(frozen=True)
class Draw:
    """A last logits processor, after which the greedy choice is a sampled token."""

    temperature: float
    top_p: float

    def __call__(self, ids: Tensor, logits: Tensor) -> Tensor:
        return paddle.nn.functional.one_hot(sample(logits, **vars(self)), logits.shape[1])


@dataclass(frozen=True)
class Search:
    model: Layer
    name: str  # of the method
    options: dict[str, Any]  # its named arguments
    inputs: dict[str, Any]  # the others, which are the model's

    @classmethod
    def of(cls, model: Layer, name: str, /, *args: Any, **kwargs: Any) -> Search:
        _, *parameters = inspect.signature(getattr(type(model), name)).parameters.values()
        named = [x.name for x in parameters if x.kind is not x.VAR_KEYWORD]
        given = dict(zip(named, args, strict=False), **kwargs)
        return cls(model, name, {key: given.pop(key) for key in named if key in given}, given)

    @classmethod
    def behind(cls, model: Layer, /, *args: Any, **kwargs: Any) -> Search:
        """What `model.generate` would run on these arguments."""
        stand_in = shallow_copy(model)
        vars(stand_in).update({name: partial(cls.of, stand_in, name) for name in SEARCHES})
        return type(model).generate(stand_in, *args, **kwargs)

    @property
    def ids(self) -> Tensor:
        return self.options["input_ids"]

    @property
    def model_inputs(self) -> dict[str, Any]:
        return {"input_ids": self.ids, **self.inputs}

    @property
    def processors(self) -> list[Any]:
        given = self.options["logits_processors"]
        return [] if given is None else list(getattr(given, "_processors", {None: given}).values())

    def with_options(self, penalty: float | None, temperature: float | None, top_p: float | None) -> Search:
        """A temperature replaces the model's own way of decoding, and 0 is greedy. `top_p` narrows a draw."""
        name, options, processors = self.name, dict(self.options), self.processors
        if penalty is not None:
            processors = [x for x in processors if not isinstance(x, RepetitionPenalty)] + [
                RepetitionPenalty(penalty)
            ]
        if temperature is not None:  # the library's own `sample` would drop the cache
            name, taken = "greedy_search", inspect.signature(type(self.model).greedy_search).parameters
            options = {key: x for key, x in options.items() if key in taken}
            processors += [Draw(temperature, 1.0 if top_p is None else top_p)]
        elif name == "sample" and top_p is not None:
            options["top_p"] = top_p
        options["logits_processors"] = type(self.options["logits_processors"])(processors)
        return replace(self, name=name, options=options)

    def on_layers(self) -> Any:
        """The library's own loop, on a copy of the model that shares its layers and is this call's alone."""
        model, options, mask = self.model, dict(self.options), self.inputs.get("attention_mask")
        if self.processors and mask is not None and mask.ndim == 2:
            options["logits_processors"] = partial(_process, self.processors, mask)
        if self.inputs.get("labels") is None:  # a loss needs every position
            model, head = shallow_copy(model), shallow_copy(model.lm_head)
            model._sub_layers["lm_head"] = head
            head.register_forward_pre_hook(lambda _, inputs: (inputs[0][:, -1:], *inputs[1:]))
        return getattr(type(model), self.name)(model, **options, **self.inputs)

    def request_options(self, max_length: int) -> dict[str, Any]:
        """Those of each row's `Request`. Raises `Declined` for what the engine lacks."""
        options, eos = self.options, self.options["eos_token_id"]
        loop = getattr(type(self.model), self.name).__qualname__
        if loop not in ("GenerationMixin.greedy_search", "GenerationMixin.sample"):
            raise Declined(f"it decodes with {loop}")
        unknown = [name for name in _LOOP_ONLY if options.get(name)]
        unknown += [name for name in _INPUTS_FOR_LAYERS if self.inputs.get(name) is not None]
        if unknown or options.get("min_tokens_to_keep", 1) > 1:
            raise Declined(f"it is given {', '.join(unknown) or 'min_tokens_to_keep'}")
        if (positions := self.inputs.get("position_ids")) is not None:
            axes = positions.numpy().reshape([1, 1, *positions.shape][-3:])
            if (axes[..., -1] != axes.max((0, 2))).any():
                raise Declined("its last position is not its largest")
        if not 0 < self.ids.shape[1] < (options["max_length"] or 0) <= max_length:
            raise Declined(f"it is not limited to {max_length} tokens")
        stops = [] if eos is None else list(np.ravel(eos))
        request = {"max_new_tokens": options["max_length"] - self.ids.shape[1]}
        request |= {
            "stop_tokens": [int(token) for token in stops if token >= 0],
            **_processed(self.processors),
        }
        if self.name == "sample":
            defaults = {"temperature": 1.0, "top_k": 0, "top_p": 1.0}
            request |= {key: x if options.get(key) is None else options[key] for key, x in defaults.items()}
        try:
            Request([0], **request)
        except (TypeError, ValueError) as error:  # the library has its own idea of such a value
            raise Declined(str(error)) from error
        return request

    def requests(self, prompts: Iterable[Prompt], **options: Any) -> Iterable[Request]:
        for ids, (embeddings, positions, kept) in zip(self.ids.numpy(), prompts, strict=False):
            yield Request(ids, embeddings=embeddings, position_ids=positions, attention_mask=kept, **options)

    def column(self, answers: Sequence[Generation], index: int) -> Tensor:
        """Each row's token of that number, or padding, as a streamer takes them."""
        pad = self.options["pad_token_id"]
        column = [[x.tokens[index] if index < len(x.tokens) else pad] for x in answers]
        return paddle.to_tensor(column, self.ids.dtype, paddle.CPUPlace())

    def result(self, answers: Sequence[Generation]) -> tuple[Tensor, Tensor]:
        """The new ids [B, T], padded after each row's end, and each row's mean score [B, 1]."""
        for answer in answers:
            if answer.error:
                raise ValueError(answer.error)
        longest = max(len(x.tokens) for x in answers)
        padded = [x.tokens + [self.options["pad_token_id"]] * (longest - len(x.tokens)) for x in answers]
        ids = to_device_of(self.ids, np.array(padded, "int64")).astype(self.ids.dtype)
        scores = to_device_of(ids, np.array([[np.mean(x.scores or 0)] for x in answers], "float32"))
        ids = ids if self.options.get("trunc_input", True) else paddle.concat([self.ids, ids], axis=1)
        return ids, scores.astype(paddle.get_default_dtype())


def _processed(processors: Sequence[Any]) -> dict[str, Any]:
    options: dict[str, Any] = {}
    for processor in processors:
        if type(processor) is RepetitionPenalty and "repetition_penalty" not in options:
            options["repetition_penalty"] = processor.penalty
        elif type(processor) is Draw:
            options |= vars(processor)
        elif type(processor).__name__ == "NoRepeatNGramLogitsProcessor":
            options["no_repeat_ngram_size"] = processor.ngram_size
        else:
            raise Declined(f"it has a {type(processor).__name__}")
    return options


def _process(processors: list[Any], mask: Tensor, ids: Tensor, logits: Tensor, **options: Any) -> Tensor:
    """Applies each processor. The penalty does not count the prompt's padding."""
    length = min(mask.shape[1], ids.shape[1])
    prompt = masked_fill(ids[:, :length], mask[:, :length].astype("float32") <= 0, -1)
    history = paddle.concat([prompt, ids[:, length:]], axis=1)
    for processor in processors:
        taken = inspect.signature(processor.__call__).parameters.keys() & options.keys()
        seen = history if isinstance(processor, RepetitionPenalty) else ids
        logits = processor(seen, logits, **{name: options[name] for name in taken})
    return logits
