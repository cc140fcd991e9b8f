"""A small random decoder, requests of every kind for it, and what it must answer, in float64 NumPy."""

import numpy as np
import paddle

from paddle_fusion.engine import DecoderSpec, DecoderWeights, Engine, LayerWeights, Request
from paddle_fusion.nn import FusedLinear
from paddle_fusion.testing.verify import to_tensor

VOCABULARY, HIDDEN, INNER, HEADS, KV_HEADS, LAYERS, BASE = 61, 40, 136, 6, 2, 2, 50.0


class TinyDecoder:
    """Llama's blocks, with a bias on q, k and v, grouped heads and M-RoPE."""

    def __init__(self, head_dim):
        random, width = np.random.default_rng(0), (HEADS + 2 * KV_HEADS) * head_dim

        def weight(rows, columns, gain=1.0):
            return random.normal(0, gain * rows**-0.5, (rows, columns))

        self.head_dim, self.sections = head_dim, [head_dim // 4, head_dim // 8, head_dim // 8]
        self.layers = [
            {
                "attention_norm": random.normal(1, 0.2, HIDDEN),
                "qkv": weight(HIDDEN, width, 1.5),
                "out": weight(HEADS * head_dim, HIDDEN, 2),
                "mlp_norm": random.normal(1, 0.2, HIDDEN),
                "gate_up": weight(HIDDEN, 2 * INNER),
                "down": weight(INNER, HIDDEN),
            }
            for _ in range(LAYERS)
        ]
        self.embedding, self.norm = random.normal(size=(VOCABULARY, HIDDEN)), random.normal(1, 0.2, HIDDEN)
        self.head, self.qkv_bias = weight(HIDDEN, VOCABULARY), random.normal(size=width)

    def spec(self, **changes):
        scaling = {"rope_type": "default", "mrope_section": self.sections}
        fields = {
            "hidden_size": HIDDEN,
            "num_heads": HEADS,
            "num_kv_heads": KV_HEADS,
            "head_dim": self.head_dim,
            "max_length": 1024,
            "rope": {"dim": self.head_dim, "base": BASE, "scaling": scaling},
        }
        return DecoderSpec(**fields | changes)

    def weights(self, dtype="float32", **linear_options):
        """On the current device."""

        def linear(weight, **options):
            return FusedLinear(to_tensor(weight, dtype), **options, **linear_options)

        layers = [
            LayerWeights(
                to_tensor(layer["attention_norm"], dtype),
                linear(layer["qkv"], biases=to_tensor(self.qkv_bias, dtype)),
                linear(layer["out"]),
                to_tensor(layer["mlp_norm"], dtype),
                linear(layer["gate_up"], activation="swiglu"),
                linear(layer["down"]),
            )
            for layer in self.layers
        ]
        embedding, norm = to_tensor(self.embedding, dtype), to_tensor(self.norm, dtype)
        return DecoderWeights(embedding, layers, norm, linear(self.head))

    def exact_logits(self, x, positions):
        """x [S, hidden] at positions [3, S] -> [S, vocabulary]"""

        def normed(x, weight):
            return x / np.sqrt((x * x).mean(1, keepdims=True) + 1e-6) * weight

        size = self.head_dim
        angles = np.repeat(positions, self.sections, 0).T * BASE ** (-np.arange(0, size, 2) / size)
        for layer in self.layers:
            heads = (normed(x, layer["attention_norm"]) @ layer["qkv"] + self.qkv_bias).reshape(
                len(x), -1, size
            )
            turned = (heads[..., : size // 2] + 1j * heads[..., size // 2 :]) * np.exp(1j * angles)[:, None]
            k = turned[:, HEADS:-KV_HEADS].repeat(HEADS // KV_HEADS, 1)
            v = heads[:, -KV_HEADS:].repeat(HEADS // KV_HEADS, 1)
            weights = np.tril(np.exp(np.einsum("qhd,khd->hqk", turned[:, :HEADS], k.conj()).real / size**0.5))
            attended = np.einsum("hqk,khd->qhd", weights / weights.sum(2, keepdims=True), v)
            x = x + attended.reshape(len(x), -1) @ layer["out"]
            gate, up = np.split(normed(x, layer["mlp_norm"]) @ layer["gate_up"], 2, 1)
            x = x + (gate / (1 + np.exp(-gate)) * up) @ layer["down"]
        return normed(x, self.norm) @ self.head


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
