"""Requests of every kind for the small random decoder, and what it must answer, in float64 NumPy."""

import numpy as np
import paddle

from paddle_fusion.engine import Engine, Request
from paddle_fusion.testing.generation import HIDDEN, VOCABULARY, TinyDecoder

MODEL, IMAGE = TinyDecoder(16), 60
EMBEDDING, HEAD = MODEL.embedding, MODEL.head
tiny_spec, tiny_weights, exact_logits = MODEL.spec, MODEL.weights, MODEL.exact_logits


def tensor(x):
    return paddle.to_tensor(np.asarray(x, "float32"))


def tiny_engine(weight_dtype=None, compute_dtype=None, windows=None, **options):
    weights = tiny_weights(weight_dtype=weight_dtype, compute_dtype=compute_dtype)
    return Engine(tiny_spec(windows=windows), weights, **{"cache_tokens": 2048} | options)


def varied_requests(count, longest=60, seed=0):
    random, requests = np.random.default_rng(seed), []
    for i in range(count):
        ids = random.integers(IMAGE, size=random.integers(1, longest))
        options = {"max_new_tokens": int(random.integers(1, 14)), "repetition_penalty": (1, 1.3, 1, 2)[i % 4]}
        if i % 3 == 1:
            ids[random.random(len(ids)) < 0.5] = IMAGE
            embeddings = tensor(random.normal(size=((ids == IMAGE).sum(), HIDDEN)))
            positions = random.integers(len(ids), size=(3, len(ids)))
            options |= {"image_token": IMAGE, "embeddings": embeddings, "position_ids": positions}
        if i % 2:
            options |= {"temperature": 0.9, "top_k": 20, "top_p": 0.95, "min_p": 0.01, "seed": i}
        requests.append(Request(ids.tolist(), stop_tokens=[i % VOCABULARY], **options))
    return requests


def exact_answer(request):
    from paddle_fusion.ops.sample import seeded_draw
    from paddle_fusion.testing.operators.sample import kept_probabilities

    ids, answer = np.array(request.ids), []
    x = EMBEDDING[ids]
    if request.embeddings is not None:
        x[ids == IMAGE] = request.embeddings.numpy()
    given = np.arange(len(ids)) if request.position_ids is None else request.position_ids
    positions = np.broadcast_to(given, (3, len(ids)))
    while len(answer) < request.max_new_tokens and not set(answer) & set(request.stop_tokens):
        logits, seen, penalty = exact_logits(x, positions)[-1], [*ids, *answer], request.repetition_penalty
        logits[seen] = np.where(logits[seen] < 0, logits[seen] * penalty, logits[seen] / penalty)
        chances = kept_probabilities(logits, request.temperature, request.top_k, request.top_p, request.min_p)
        answer.append(int((chances.cumsum() > seeded_draw(request.seed or 0, len(answer))).argmax()))
        x, positions = np.vstack([x, EMBEDDING[answer[-1]]]), np.c_[positions, [positions.max() + 1] * 3]
    return answer
