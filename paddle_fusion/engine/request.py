"""The engine's input (`Request`) and output (`Generation`)."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import TypeAlias

import numpy as np
from paddle import Tensor

from paddle_fusion.core import checks
from paddle_fusion.ops.sample import Filters, check_seed

Integers: TypeAlias = Sequence[int] | np.ndarray | Tensor


@dataclass(frozen=True, eq=False)
class Request:
    """One prompt, and how to continue it. By default it is greedy, and runs until the context is full.

    Each `image_token` among the `ids` takes the next row of `embeddings`; with no `image_token`, every id
    does. If they are [n, 1 + d, hidden], the last d are deepstack features, added to their tokens after the
    first d layers. `position_ids` is [S], or [axes, S] for M-RoPE, and decoding goes on from the largest.
    Tokens where `attention_mask` is 0 are padding, and are dropped. The sampling options are those of
    `sample`, and the penalty covers the prompt and the output. So does `no_repeat_ngram_size`: no run of that
    many tokens comes twice. `token_types` is 1 for the tokens that go to a layer's `image_moe`. `with_scores`
    asks for the generation's `scores`. `draft` is tokens that the answer may hold, in pieces and in any
    order, such as a PDF's own text; it changes only the time.
    """

    ids: Integers
    _: KW_ONLY
    embeddings: Tensor | None = None
    image_token: int | None = None
    position_ids: Integers | Sequence[Sequence[int]] | None = None
    attention_mask: Integers | None = None
    token_types: Integers | None = None
    max_new_tokens: int | None = None
    stop_tokens: Collection[int] = ()
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int | None = None
    repetition_penalty: float = 1.0
    no_repeat_ngram_size: int = 0
    with_scores: bool = False
    draft: Integers | None = None

    def __post_init__(self) -> None:
        if self.max_new_tokens is not None:
            checks.integer("max_new_tokens", self.max_new_tokens, 1)
        if not isinstance(self.stop_tokens, Collection):
            raise TypeError(f"stop_tokens is {self.stop_tokens!r}; expected a list of ids")
        for token in self.stop_tokens:
            checks.integer("an entry of stop_tokens", token)
        if self.image_token is not None:
            checks.integer("image_token", self.image_token)
        if self.embeddings is not None:
            checks.tensor("embeddings", self.embeddings, ranks=(2, 3))
        Filters(self.temperature, self.top_k, self.top_p, self.min_p).checked()
        check_seed(self.seed)
        checks.number("repetition_penalty", self.repetition_penalty, 0, exclusive=True)
        checks.integer("no_repeat_ngram_size", self.no_repeat_ngram_size)
        checks.flag("with_scores", self.with_scores)


class LibraryRequest(Request):
    """A request that is decoded as PaddleX and PaddleFormers do.

    The penalty and the n-grams count the padding. A ban gives the least finite logit. `top_p` is a share of
    all tokens' probability, and not of what `top_k` has kept.
    """


@dataclass(eq=False)
class Generation:
    """An answer so far. `tokens` includes the stop token.

    `finish` is None, and then "stop", "length", "cancelled", or "error" with the reason in `error`.
    A token's score is its penalised logit if it was chosen greedily, and else its log probability before
    the temperature and the filters. `steps` counts the calls of the model that gave the tokens.
    """

    tokens: list[int] = field(default_factory=list)
    finish: str | None = None
    error: str | None = None
    scores: list[float] = field(default_factory=list)
    steps: int = 0
