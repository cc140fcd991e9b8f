"""Inference stays on the device: it uses only the real plugin's kernels, and a step reads back once."""

import numpy as np
import paddle
import pytest

import paddle_fusion as pf
from paddle_fusion.engine import Engine, Request
from paddle_fusion.testing.verify import to_array, to_tensor
from tests.engine.tiny import HIDDEN, TinyDecoder
from tests.integrations import blocks
from tools.simulated_device.devices import DEVICES
from tools.simulated_device.traffic import Traffic, recorded


@pytest.fixture
def dtype(request, simulated):
    kernels = DEVICES[simulated].ordinary_kernels
    if kernels and not all((name, request.param) in kernels for name in ("matmul", "cast", "transpose")):
        pytest.skip("no model runs in this dtype there")
    return request.param


def test_a_missing_kernel_and_a_read_are_counted(simulated):
    x = paddle.ones([4])
    with recorded() as traffic:
        y = paddle.erfinv(x * x - x)
        y.numpy(), y.tolist(), bool(y[0])
    lacking = {} if DEVICES[simulated].ordinary_kernels is None else {("erfinv", "float32"): 1}
    assert traffic.fallbacks == lacking
    assert traffic.reads == 3


def requests(dtype):
    image = {"image_token": 60, "embeddings": to_tensor(np.ones((3, HIDDEN)), dtype)}
    yield Request([1, 60, 60, 60, 2], max_new_tokens=4, **image)
    yield Request(list(range(21)), max_new_tokens=4, repetition_penalty=1.2, no_repeat_ngram_size=2)
    yield Request([5, 6], max_new_tokens=4, temperature=0.8, top_k=5, top_p=0.9, seed=1)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"], indirect=True)
def test_every_step_of_the_engine(dtype):
    model = TinyDecoder(64)
    sizes = {"cache_tokens": 128, "page_size": 8, "chunk_size": 16}
    engine = Engine(model.spec(windows=(None, 4)), model.weights(dtype), dtype=dtype, **sizes)
    engine.generate(requests(dtype))  # the trials read their results
    answers = [engine.submit(request) for request in requests(dtype)]
    steps = []
    while not all(answer.finish for answer in answers):
        with recorded() as traffic:
            engine.step()
        steps.append(traffic)
    assert len(steps) > 4
    assert steps == [Traffic(reads=1)] * len(steps)


@pytest.mark.platforms  # a proof takes seconds on a simulated device
@pytest.mark.parametrize(
    ("seed", "dtype"), [(0, "float16"), (1, "float32"), (2, "bfloat16")], indirect=["dtype"]
)
def test_a_patched_blocks_prefill_and_decode_step(dtype, seed, on_cpu):
    config = blocks.config_for(seed)
    config.head_dim = 64
    random = np.random.default_rng(0)
    x, angles = random.normal(size=(2, 7, 32)), np.tile(random.normal(size=(2, 7, 32)), 2)
    mask = np.triu(np.full((2, 1, 7, 7), -6e4 * (not config.vision)), 1)
    mask[1, :, :, 3] = -6e4

    def built():
        block = blocks.Block(config)
        blocks.randomise(block, seed)
        block.eval()
        return block

    @paddle.no_grad()
    def run(block, dtype):
        past, outputs = blocks.Cache() if config.cache_object else None, []
        for start, stop in ((0, 6),) if config.vision else ((0, 6), (6, 7)):
            hidden, cos, sin = (
                to_tensor(a[:, start:stop], dtype) for a in (x, np.cos(angles), np.sin(angles))
            )
            y, *rest = block(hidden, (cos, sin), to_tensor(mask[:, :, start:stop, :stop], dtype), past, True)
            past = past if config.cache_object else rest[0]
            outputs.append(y)
        return outputs

    with on_cpu():
        expected = [to_array(y) for y in run(built(), "float32")]
    block = built().to(dtype=dtype)
    assert not pf.patch(block).left
    run(block, dtype)
    with recorded() as traffic:
        outputs = run(block, dtype)
    assert not traffic.fallbacks
    assert traffic.reads <= len(outputs)
    for y, exact in zip(outputs, expected, strict=True):
        tolerance = {"float32": 1e-4, "float16": 2e-2, "bfloat16": 0.15}[dtype]
        np.testing.assert_allclose(to_array(y), exact, atol=tolerance * np.abs(exact).max())
