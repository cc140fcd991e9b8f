"""A small random decoder, requests of every kind for it, and what it must answer, in float64 NumPy."""

import numpy as np
import paddle

from paddle_fusion.engine import DecoderSpec, DecoderWeights, Engine, LayerWeights, Request
from paddle_fusion.nn import FusedLinear

VOCABULARY, HIDDEN, INNER, HEADS, KV_HEADS, HEAD_DIM, LAYERS, IMAGE = 61, 40, 136, 6, 2, 16, 2, 60
SECTIONS, BASE = [4, 2, 2], 50.0


def _arrays():
    random = np.random.default_rng(0)

    def weight(rows, columns, gain=1.0):
        return random.normal(0, gain * rows**-0.5, (rows, columns))

    def norm():
        return random.normal(1, 0.2, HIDDEN)

    width = (HEADS + 2 * KV_HEADS) * HEAD_DIM
    layers = [
        {
            "attention_norm": norm(),
            "qkv": weight(HIDDEN, width, 1.5),
            "out": weight(HEADS * HEAD_DIM, HIDDEN, 2),
            "mlp_norm": norm(),
            "gate_up": weight(HIDDEN, 2 * INNER),
            "down": weight(INNER, HIDDEN),
        }
        for _ in range(LAYERS)
    ]
    return (
        random.normal(size=(VOCABULARY, HIDDEN)),
        layers,
        norm(),
        weight(HIDDEN, VOCABULARY),
        random.normal(size=width),
    )


EMBEDDING, LAYER_ARRAYS, NORM, HEAD, QKV_BIAS = _arrays()


def tensor(x):
    return paddle.to_tensor(np.asarray(x, "float32"))


def tiny_spec(**changes):
    sizes = {"hidden_size": HIDDEN, "num_heads": HEADS, "num_kv_heads": KV_HEADS, "head_dim": HEAD_DIM}
    rope = {"dim": HEAD_DIM, "base": BASE, "scaling": {"rope_type": "default", "mrope_section": SECTIONS}}
    return DecoderSpec(**{**sizes, "max_length": 1024, "rope": rope, **changes})


def tiny_weights(**dtypes):
    def layer(arrays):
        parts = {name: tensor(x) for name, x in arrays.items()}
        extras = {
            "qkv": {"biases": tensor(QKV_BIAS)},
            "gate_up": {"activation": "swiglu"},
            "out": {},
            "down": {},
        }
        linears = {name: FusedLinear(parts[name], **extra, **dtypes) for name, extra in extras.items()}
        return LayerWeights(**parts | linears)

    layers = [layer(arrays) for arrays in LAYER_ARRAYS]
    return DecoderWeights(tensor(EMBEDDING), layers, tensor(NORM), FusedLinear(tensor(HEAD), **dtypes))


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


def exact_logits(x, positions):
    """x [S, hidden] at positions [3, S] -> [S, vocabulary], with no cache."""

    def normed(x, weight):
        return x / np.sqrt((x * x).mean(1, keepdims=True) + 1e-6) * weight

    angles = np.repeat(positions, SECTIONS, 0).T * BASE ** (-np.arange(0, HEAD_DIM, 2) / HEAD_DIM)
    for layer in LAYER_ARRAYS:
        heads = (normed(x, layer["attention_norm"]) @ layer["qkv"] + QKV_BIAS).reshape(len(x), -1, HEAD_DIM)
        turned = (heads[..., : HEAD_DIM // 2] + 1j * heads[..., HEAD_DIM // 2 :]) * np.exp(1j * angles)[
            :, None
        ]
        k = turned[:, HEADS:-KV_HEADS].repeat(HEADS // KV_HEADS, 1)
        v = heads[:, -KV_HEADS:].repeat(HEADS // KV_HEADS, 1)
        weights = np.tril(np.exp(np.einsum("qhd,khd->hqk", turned[:, :HEADS], k.conj()).real / HEAD_DIM**0.5))
        attended = np.einsum("hqk,khd->qhd", weights / weights.sum(2, keepdims=True), v)
        x = x + attended.reshape(len(x), -1) @ layer["out"]
        gate, up = np.split(normed(x, layer["mlp_norm"]) @ layer["gate_up"], 2, 1)
        x = x + (gate / (1 + np.exp(-gate)) * up) @ layer["down"]
    return normed(x, NORM) @ HEAD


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
