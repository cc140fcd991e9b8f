"""Prints, as JSON, the MiB by which each named job raises this process's peak: memory_probe.py JOB..."""

import json
import sys

import paddle

import paddle_fusion as pf
from tools.benchmarks.memory import peak_rise_mib


def trainable(*shape):
    x = paddle.randn(shape)
    x.stop_gradient = False
    return x


def infer(length, heads=1, size=8):
    q = paddle.randn([1, length, heads, size])
    return lambda: pf.attention(q, q, q)


def train(length):
    q = trainable(1, length, 1, 8)
    return lambda: pf.attention(q, q, q, causal=True).sum().backward()


def packed(length):
    q, offsets = paddle.randn([length, 1, 8]), paddle.to_tensor([0, 1, length])
    return lambda: pf.attention_varlen(q, q, q, offsets, causal=True)


def compiled(length):
    def attend(q):
        return pf.attention(q, q, q)

    graph = paddle.jit.to_static(
        attend, [paddle.static.InputSpec([None, None, 1, 8], stop_gradient=True)], full_graph=True
    )
    graph(paddle.randn([1, 2, 1, 8]))
    q = paddle.randn([1, length, 1, 8])
    return lambda: graph(q)


def loss(tokens, words):
    hidden, weight, labels = trainable(tokens, 8), trainable(8, words), paddle.randint(0, words, [tokens])
    return lambda: pf.linear_cross_entropy(hidden, weight, labels).backward()


def delta_rule(tokens):
    x, gates = trainable(1, tokens, 1, 128), paddle.full([1, tokens, 1], 0.5)
    return lambda: pf.gated_delta_rule(x, x, x, -gates, gates, normalize_qk=True)[0].backward(x)


def repeat(calls):
    x, trained, table = paddle.randn([1, 2, 2, 8]), trainable(1, 2, 2, 8), paddle.randn([2, 8])
    steps = [
        lambda: pf.add_rms_norm(x, x),
        lambda: pf.swiglu(x),
        lambda: pf.rope(x, x, table, table),
        lambda: pf.attention(x, x, x),
        lambda: pf.masked_softmax_(x),
    ] * 2 + [lambda: pf.attention(trained, x, pf.rms_norm(trained)).backward(x)]

    def work(count):
        for i in range(count):
            steps[i % len(steps)]()

    work(2000)
    return lambda: work(calls)


def measure(job):
    """A job is backend:function:size,size..."""
    backend, name, sizes = job.split(":")
    with pf.use_backend(backend):
        return peak_rise_mib(globals()[name](*map(int, sizes.split(","))))


if __name__ == "__main__":
    with pf.use_backend("paddle"):
        train(64)()  # the libraries' own first-use buffers
    print(json.dumps({job: measure(job) for job in sys.argv[1:]}))
