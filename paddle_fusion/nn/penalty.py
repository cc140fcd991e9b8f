"""The repetition penalty as a logits processor."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from paddle import Tensor

from paddle_fusion.core import checks
from paddle_fusion.ops.penalty import repetition_penalty


class RepetitionPenalty:
    """`processor(input_ids, logits)` -> logits, as PaddleX and PaddleFormers call their processors."""

    def __init__(self, penalty: float) -> None:
        checks.number("penalty", penalty, 0, exclusive=True)
        self.penalty = float(penalty)

    def __call__(self, input_ids: Tensor, logits: Tensor) -> Tensor:
        return repetition_penalty(logits, input_ids, self.penalty)

    @contextmanager
    def applied_to(self, model: Any) -> Iterator[None]:
        """Within the block, `model.generate` applies this penalty in place of its own.

        Both libraries have a `logits_processors` keyword, but neither can read the list that it takes.
        """
        build = getattr(model, "get_logits_processor", None)
        if build is None:
            raise TypeError(
                f"model is a {type(model).__name__}; expected one with get_logits_processor, "
                "as PaddleX's and PaddleFormers' are"
            )

        def get_logits_processor(*args: object, **kwargs: object) -> Any:
            processors = build(*args, **{**kwargs, "repetition_penalty": None})
            processors.append(self)
            return processors

        overridden = "get_logits_processor" in vars(model)
        model.get_logits_processor = get_logits_processor
        try:
            yield
        finally:
            if overridden:
                model.get_logits_processor = build
            else:
                del model.get_logits_processor

    def __repr__(self) -> str:
        return f"RepetitionPenalty({self.penalty})"
