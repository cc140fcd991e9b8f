"""A small decoder gives the CPU's logits, through prefill and cached decoding."""

import os

import numpy as np
import paddle
import pytest

import paddle_fusion as pf
from paddle_fusion.rotary import RotaryEmbedding
from paddle_fusion.testing.reference import round_to
from paddle_fusion.testing.verify import to_array, to_tensor
from tests.backends.on_device.contract import ATTENTION, VENDOR

VOCABULARY, WIDTH, HEADS, KV_HEADS, HEAD_SIZE, MLP, LAYERS = 50, 96, 4, 2, 64, 80, 2
STEPS = (6, 1, 1, 8, 1)  # a prompt, single tokens, and a further chunk
TOKENS = np.random.default_rng(0).integers(VOCABULARY, size=(2, sum(STEPS)))


class Decoder:
    """Built on the current device, with the same weights each time: those that `stored` can hold."""

    def __init__(self, dtype, stored):
        random = np.random.default_rng(1)

        def draw(*shape, mean=0.0, spread=1.0):
            return to_tensor(round_to(random.normal(mean, spread, shape), stored), dtype)

        def linear(rows, columns, **options):
            return pf.nn.FusedLinear(draw(rows, columns, spread=rows**-0.5), **options)

        self.embedding, self.rotary = draw(VOCABULARY, WIDTH), RotaryEmbedding(HEAD_SIZE, 100.0)
        self.blocks = [
            (
                draw(WIDTH, mean=1.0, spread=0.2),
                linear(WIDTH, (HEADS + 2 * KV_HEADS) * HEAD_SIZE),
                pf.nn.KVCache(len(TOKENS), KV_HEADS, HEAD_SIZE, dtype, capacity=4),
                linear(HEADS * HEAD_SIZE, WIDTH),
                linear(WIDTH, 2 * MLP, activation="swiglu"),
                linear(MLP, WIDTH),
            )
            for _ in range(LAYERS)
        ]
        self.head = linear(WIDTH, VOCABULARY)

    @paddle.no_grad()
    def logits(self, start, stop):
        x = paddle.nn.functional.embedding(paddle.to_tensor(TOKENS[:, start:stop]), self.embedding)
        # The second sequence takes every third position.
        cos, sin = self.rotary(x, paddle.to_tensor(np.arange(start, stop) * np.array([[1], [3]])))
        for scale, qkv, cache, out, gate_up, down in self.blocks:
            q = cache.append_qkv(qkv(pf.rms_norm(x, scale)), cos, sin, num_heads=HEADS)
            normed, x = pf.add_rms_norm(out(cache.attend(q)), x, scale)
            x = down(gate_up(normed), x)
        return to_array(self.head(pf.rms_norm(x)))


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 2e-5), ("float16", 1e-2), ("bfloat16", 8e-2)])
def test_logits_are_the_cpus(on_cpu, dtype, tolerance):
    with on_cpu():
        expected = Decoder("float32", dtype).logits(0, sum(STEPS))
    decoder, stops = Decoder(dtype, dtype), np.cumsum(STEPS)
    with pf.record_backends() as served:
        steps = [decoder.logits(stop - count, stop) for count, stop in zip(STEPS, stops, strict=True)]
    np.testing.assert_allclose(np.concatenate(steps, 1), expected, atol=tolerance, rtol=0)

    if (device := os.environ.get("SIMULATED_DEVICE")) in VENDOR:
        expected = dict.fromkeys(("rms_norm", "add_rms_norm", "rope", "swiglu"), VENDOR[device])
        expected["attention"] = next((k.backend for k in ATTENTION[device] if dtype in k.dtypes), "paddle")
        expected |= {"matmul": "paddle"} | ({"swiglu": "paddle"} if device == "mlu" else {})
        assert set(served) == set(expected.items())
