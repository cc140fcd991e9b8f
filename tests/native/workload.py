"""Valid calls that between them reach every custom op, at sizes on both sides of each tile's edge."""

import itertools

import paddle

import paddle_fusion as pf
from paddle_fusion.native import loader
from paddle_fusion.testing.cases import CASES, DTYPES
from paddle_fusion.testing.verify import call, inputs_of
from tests.engine.tiny import tiny_engine, varied_requests

LINEAR_SIZES = [(1, 8, 6), (3, 5, 34), (1, 257, 130), (4, 64, 64), (9, 1, 2), (13, 300, 198), (531, 17, 66)]


def random(dtype, *shape, trains=False):
    x = paddle.randn(shape).astype(dtype)
    x.stop_gradient = not trains
    return x


def differentiate(outputs):
    if live := [y for y in outputs if not y.stop_gradient]:
        paddle.autograd.backward(live, [paddle.ones_like(y) for y in live])


def shared_cases(dtype):
    for case, gradients in itertools.product(CASES, (False, True)):
        tensors = inputs_of(case, dtype)
        for name in case.trainable if gradients and not case.operator.endswith("_") else ():
            tensors[name].stop_gradient = False
        if pf.explain(call, case, tensors).backend == "cpu":
            differentiate(call(case, tensors))


def linears(dtype):
    for (rows, depth, width), weight_dtype, trains in itertools.product(
        LINEAR_SIZES, (None, dtype, "int8"), (False, True)
    ):
        for parts, activation in ((1, None), (1, "swiglu"), (2, "swiglu"), (3, "gelu")):
            weights = [random(dtype, depth, width, trains=trains) for _ in range(parts)]
            biases = [random(dtype, width, trains=trains) if i != 1 else None for i in range(parts)]
            layer = pf.nn.FusedLinear(weights, biases, weight_dtype=weight_dtype, activation=activation)
            residual = random(dtype, rows, layer.out_features) if activation else None
            norm = pf.nn.RMSNorm(depth) if parts == 2 else None
            with paddle.set_grad_enabled(trains):
                differentiate([layer(random(dtype, rows, depth, trains=trains), residual, norm)])


def matrix_units(dtype):
    for (rows, depth, width), mode in itertools.product(LINEAR_SIZES, ("bfloat16", "int8")):
        first = pf.nn.FusedLinear(random(dtype, depth, width), compute_dtype=mode, activation="swiglu")
        second = pf.nn.FusedLinear(random(dtype, width // 2, depth), compute_dtype=mode)
        x = random(dtype, rows, depth)
        x[0, 0] = 1000  # an outlier
        with paddle.no_grad():
            first(x, x, paddle.nn.LayerNorm(depth), second)
        differentiate([first(random(dtype, rows, depth, trains=True))])
        q = random(dtype, 1, rows, 2, min(depth, 256))
        pf.attention(q, q, q, window=(101, 0), compute_dtype=mode)


def caches(dtype):
    for size, interleaved in ((2, False), (18, True), (64, False)):
        cache = pf.nn.KVCache(2, 2, size, dtype, capacity=3)
        for tokens in (2, 1, 70, 1):  # the second and third fill the cache to its last row
            cos, sin = (random(dtype, 74, size) for _ in range(2))
            qkv = random(dtype, 2, tokens, 8 * size)
            q = cache.append_qkv(qkv, cos, sin, num_heads=4, interleaved=interleaved)
            cache.attend(q, paddle.rand([2, 1, 1, cache.length]) < 0.7)
            cache.truncate(cache.length - tokens)
            cache.attend_qkv(qkv, cos, sin, num_heads=4, interleaved=interleaved, window=(40, 0))


def engines(dtype):
    for mode in (None, "bfloat16", "int8"):
        engine = tiny_engine(compute_dtype=mode, dtype=dtype, page_size=3, chunk_size=20, cache_tokens=150)
        engine.generate(varied_requests(6))


def losses(dtype):
    for rows, depth, words in ((3, 4, 5), (1, 17, 1), (37, 70, 301), (1100, 3, 2200)):
        hidden, weight = random(dtype, rows, depth, trains=True), random(dtype, depth, words, trains=True)
        labels = paddle.randint(0, words, [rows])
        labels[0], labels[-1] = -100, words - 1
        differentiate([pf.linear_cross_entropy(hidden, weight, labels)])
        differentiate([pf.linear_cross_entropy(hidden, random(dtype, words, depth, trains=True).T, labels)])


def dropouts(dtype):
    for queries in (1, 5, 70):
        q, k = random(dtype, 2, queries, 2, 8, trains=True), random(dtype, 2, 9, 1, 8, trains=True)
        differentiate([pf.attention(q, k, k, dropout=0.3)])


def run(dtype):
    paddle.seed(0)
    for calls in (shared_cases, linears, matrix_units, caches, engines, losses, dropouts):
        calls(dtype)


if __name__ == "__main__":
    for threads, isa in enumerate(loader.supported_isas(), 1):
        loader.set_isa(isa)
        pf.set_num_threads(threads)
        with pf.record_backends() as served:
            for dtype in DTYPES:
                run(dtype)
        print(isa, *sorted({name for name, backend in served if backend == "cpu"}))
