"""Checks batched generation with a small random decoder against float64 reference logits."""

from __future__ import annotations

import numpy as np

import paddle_fusion as pf
from paddle_fusion.engine import Request
from paddle_fusion.testing.inputs import normal
from paddle_fusion.testing.operators.decoder import decoder_case, engine_for
from paddle_fusion.testing.reference import evaluate
from paddle_fusion.testing.verify import Verdict, inputs_of

_VOCABULARY = 61
# Attention weighs more than in the other cases, so that a wrong key or value changes the tokens.
_MODEL = decoder_case(
    "generation", 0, (6, 2), 64, 40, 136, _VOCABULARY, qkv_gain=1.5, out_gain=2, qkv_bias=normal(10 * 64)
)
# How far below the best exact logit a chosen token may be. A token chosen at random is 2.3 below.
_BOUNDS = {"float32": 0.01, "float16": 0.05, "bfloat16": 0.3}


def verify_generation(dtype: str) -> Verdict:
    """Five greedy requests of unequal lengths, three at a time, on the current device.

    Each token is judged after those that the device chose, so rounding at a near tie fails nothing.
    """
    random, tensors = np.random.default_rng(1), inputs_of(_MODEL, dtype)
    del tensors["prompt"]
    prompts = [random.integers(_VOCABULARY, size=length).tolist() for length in (3, 21, 8, 1, 13)]
    with pf.record_backends() as served:
        engine = engine_for(**tensors, **_MODEL.options, max_length=256, batch_size=3, chunk_size=16)
        answers = engine.generate(Request(ids, max_new_tokens=4 + i) for i, ids in enumerate(prompts))

    shortfalls, faults, bound = [0.0], [], _BOUNDS[dtype]
    for i, (prompt, answer) in enumerate(zip(prompts, answers, strict=True)):
        if len(answer.tokens) != 4 + i:
            faults.append(f"request {i} has {len(answer.tokens)} tokens; expected {4 + i}")
            continue
        ids = {"prompt": np.array([*prompt, *answer.tokens[:-1]])}
        (logits,), _ = evaluate(_MODEL.operator, _MODEL.arrays() | _MODEL.options | ids)
        logits = logits[len(prompt) - 1 :]
        shortfalls.append(float((logits.max(1) - logits[np.arange(len(logits)), answer.tokens]).max()))
        if shortfalls[-1] > bound:
            faults.append(
                f"request {i} has a token {shortfalls[-1]:.3g} below the best logit; the bound is {bound}"
            )
    return Verdict(max(shortfalls), bound, tuple(sorted({name for _, name in served})), tuple(faults))
