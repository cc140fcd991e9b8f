"""Seeded random shapes, strides, dtypes and options: every backend against the reference.

Drawn integers stay below 100. From there up, Hypothesis mixes in the constants of whatever modules are
imported, and a test's examples would depend on which other tests ran.
"""

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from paddle_fusion.testing.cases import DTYPES
from paddle_fusion.testing.inputs import additive, fixed, ids, keep, normal, tables, weight
from paddle_fusion.testing.operators.attention import attention, packed
from paddle_fusion.testing.operators.cross_entropy import loss
from paddle_fusion.testing.operators.linear import linear_case
from paddle_fusion.testing.operators.moe import mixture
from paddle_fusion.testing.operators.paged import attending
from paddle_fusion.testing.reference import expect
from paddle_fusion.testing.spec import case
from paddle_fusion.testing.verify import to_tensor, verify
from tests.ops.helpers import every_other, transposed

# Sizes at and around the kernels' vector and tile widths.
widths = st.integers(1, 70) | st.sampled_from([127, 128, 129, 256])
lengths = st.integers(1, 20) | st.sampled_from([31, 48, 63, 64, 65, 130])
batches = st.lists(st.integers(1, 4), max_size=3)
dtypes = st.sampled_from(DTYPES)


def seeded(test):
    options = {
        "derandomize": True,
        "database": None,
        "deadline": None,
        "suppress_health_check": list(HealthCheck),
    }
    return settings(max_examples=40, **options)(given(st.data())(test))


def assert_backends_agree(draw, call):
    dtype, strides = draw(dtypes), draw(st.sampled_from([to_tensor, every_other, transposed]))
    expected = expect(call, dtype, gradients=True)
    for backend, gradients in ((None, False), (None, True), ("paddle", True)):
        options = {"gradients": gradients, "backend": backend, "make_tensor": strides}
        verdict = verify(call, dtype, expected=expected, **options)
        shapes = {name: x.shape for name, x in expected.inputs.items()}
        assert verdict.ok, (verdict, call.operator, call.options, shapes)


def scale_for(draw, head_dim):
    """Keeps scores within about ±12. Larger ones are in test_sharp_attention.py."""
    factor = draw(st.sampled_from([None, 0.0, -1.5, 3.0]))
    return factor and factor / head_dim**0.5


def mask_for(draw, *shape):
    sizes = [draw(st.sampled_from([1, size])) for size in shape][draw(st.integers(0, len(shape) - 1)) :]
    return draw(st.sampled_from([None, keep(*sizes), additive(*sizes, dtype=draw(dtypes))]))


@seeded
def test_norms(data):
    draw = data.draw
    operator = draw(st.sampled_from(["rms_norm", "add_rms_norm", "layer_norm", "add_layer_norm"]))
    shape = [*draw(batches), draw(widths)]
    per_channel = st.sampled_from([None, weight(shape[-1], draw(dtypes))])
    arguments = {"x": normal(*shape), "weight": draw(per_channel), "eps": draw(st.sampled_from([1e-2, 1.0]))}
    arguments |= {"residual": normal(*shape)} if "add" in operator else {}
    arguments |= {"bias": draw(per_channel)} if "layer" in operator else {}
    assert_backends_agree(draw, case(operator, "drawn", **arguments))


@seeded
def test_activations(data):
    draw = data.draw
    rows, width, spread = draw(batches), draw(widths), draw(st.sampled_from([0.01, 1, 20]))
    x, gated = normal(*rows, width, spread=spread), draw(st.sampled_from(["swiglu", "geglu"]))
    activation = draw(st.sampled_from(["gelu", "gelu_tanh", "quick_gelu", "silu"]))
    calls = [
        case(gated, "drawn", x=x, y=normal(*rows, width, dtype=draw(dtypes))),
        case(gated, "drawn", x=normal(*rows, 2 * width, spread=spread)),
        case("bias_act", "drawn", x=x, bias=normal(width), activation=activation),
    ]
    assert_backends_agree(draw, calls[draw(st.integers(0, 2))])


@seeded
def test_rope(data):
    draw = data.draw
    b, s, half = draw(st.integers(1, 3)), draw(st.integers(1, 9)), draw(st.integers(1, 40))
    d, layout = 2 * half + draw(st.integers(0, 3)), draw(st.sampled_from(["bshd", "bhsd", "sbhd"]))

    def laid_out(**sizes):
        return [sizes[axis] for axis in layout]

    q, k = (normal(*laid_out(b=b, s=s, h=draw(st.integers(1, 3)), d=d)) for _ in "qk")
    batch, rows = draw(st.sampled_from([1, b])), s + draw(st.integers(0, 2))
    shapes = [[rows, 2 * half], [batch, rows, 2 * half], laid_out(b=batch, s=rows, h=1, d=2 * half)]
    positions = draw(st.sampled_from([None, *(ids(*lead, s, below=rows) for lead in ([], [1], [b]))]))
    options = {"position_ids": positions, "layout": layout, "interleaved": draw(st.booleans())}
    rotary = tables(*draw(st.sampled_from(shapes)), dtype=draw(dtypes))
    assert_backends_agree(draw, case("rope", "drawn", q=q, k=k, **rotary, **options))


@seeded
def test_attention(data):
    draw = data.draw
    b, kv_heads, group = (draw(st.integers(1, most)) for most in (2, 2, 3))
    s, k, d, reach = draw(lengths), draw(lengths), draw(widths), st.none() | st.integers(0, 70)
    options = {
        "mask": mask_for(draw, b, kv_heads * group, s, k),
        "causal": draw(st.booleans()),
        "scale": scale_for(draw, d),
        "window": draw(st.none() | st.tuples(reach, reach)),
        "softcap": draw(st.sampled_from([None, 3.0])),
        "layout": draw(st.sampled_from(["bshd", "bhsd"])),
        "return_lse": draw(st.booleans()),
    }
    heads = (kv_heads * group, kv_heads)
    assert_backends_agree(draw, attention("drawn", b, s, k, heads, d, **options))


@seeded
def test_packed_attention(data):
    draw = data.draw
    pairs = draw(st.lists(st.tuples(*[st.just(0) | lengths] * 2), min_size=1, max_size=4))
    cuts = [[sum(side[:i]) for i in range(len(side) + 1)] for side in zip(*pairs, strict=True)]
    s, k = (at[-1] + draw(st.integers(1, 2)) for at in cuts)
    d = draw(widths)
    options = {"causal": draw(st.booleans()), "scale": scale_for(draw, d)}
    assert_backends_agree(draw, packed("drawn", s, k, (2, 1), d, *cuts, **options))


@seeded
def test_masked_softmax(data):
    draw = data.draw
    operator, shape = (
        draw(st.sampled_from(["masked_softmax", "masked_softmax_"])),
        [*draw(batches), draw(widths)],
    )
    options = {"mask": mask_for(draw, *shape), "scale": draw(st.sampled_from([1.0, 0.0, -7.0]))}
    assert_backends_agree(draw, case(operator, "drawn", x=normal(*shape), **options))


@seeded
def test_repetition_penalty(data):
    draw = data.draw
    operator = draw(st.sampled_from(["repetition_penalty", "repetition_penalty_"]))
    rows, vocab_size = draw(batches)[:1], draw(widths)
    history = ids(*rows, draw(lengths), least=-2, below=vocab_size)
    options = {"input_ids": history, "penalty": draw(st.sampled_from([0.7, 1.0, 1.3]))}
    assert_backends_agree(draw, case(operator, "drawn", logits=normal(*rows, vocab_size), **options))


@seeded
def test_linear_cross_entropy(data):
    draw = data.draw
    rows, vocab_size = draw(lengths), draw(widths) * draw(st.sampled_from([1, 9]))
    picks = draw(st.lists(st.integers(-1, 99), min_size=rows, max_size=rows))
    labels = [pick * (vocab_size - 1) // 99 if pick > 0 else pick for pick in picks]
    options = {"labels": fixed(labels, "int64"), "reduction": draw(st.sampled_from(["mean", "sum", "none"]))}
    assert_backends_agree(draw, loss("drawn", (rows,), draw(widths), vocab_size, ignore_index=-1, **options))


@seeded
def test_rope_with_head_norms(data):
    draw = data.draw
    tokens, half, kv_heads = draw(st.integers(1, 9)), draw(st.integers(1, 40)), draw(st.integers(1, 3))
    d, heads = 2 * half + draw(st.integers(0, 3)), kv_heads * draw(st.integers(1, 5))
    norms = {name: draw(st.sampled_from([None, weight(d, draw(dtypes))])) for name in ("q_norm", "k_norm")}
    options = {"interleaved": draw(st.booleans()), "weight_offset": draw(st.sampled_from([0.0, 1.0]))}
    options |= {"num_heads": heads, "num_kv_heads": kv_heads, "eps": 0.1, **tables(tokens, 2 * half)}
    qkv = normal(2, tokens, (heads + 2 * kv_heads) * d)
    assert_backends_agree(draw, case("rope_qkv", "drawn", qkv=qkv, **norms, **options))


@seeded
def test_paged_attention(data):
    draw = data.draw
    held = draw(st.lists(st.just(0) | lengths, min_size=1, max_size=4))
    counts = [draw(st.integers(0, min(n, 70))) for n in held] if draw(st.booleans()) else None
    kv_heads, d = draw(st.integers(1, 2)), draw(widths)
    options = {
        "window": draw(st.none() | st.tuples(st.integers(0, 70), st.just(0))),
        "softcap": draw(st.sampled_from([None, 3.0])),
        "scale": scale_for(draw, d),
        "index_dtype": draw(st.sampled_from(["int32", "int64"])),
    }
    heads = kv_heads * draw(st.integers(1, 9)), kv_heads
    assert_backends_agree(
        draw, attending("drawn", held, counts, heads, d, draw(st.integers(1, 33)), **options)
    )


@seeded
def test_linears(data):
    draw = data.draw
    activation = draw(st.sampled_from([None, "gelu", "silu", "swiglu", "geglu"]))
    parts = (draw(widths),) * (2 if activation in ("swiglu", "geglu") else draw(st.integers(1, 3)))
    stored = draw(st.sampled_from([None, "float32", "bfloat16", "float16", "int8"]))
    operator = draw(st.sampled_from(["linear", "normed_linear"]))
    options = {"activation": activation, "biases": (0,) * draw(st.booleans())}
    shape = draw(lengths), draw(widths) + 1
    assert_backends_agree(draw, linear_case(operator, "drawn", shape, parts, stored, **options))


@seeded
def test_experts(data):
    draw = data.draw
    experts = draw(st.integers(1, 6))
    top_k, scoring = draw(st.integers(1, experts)), draw(st.sampled_from(["softmax", "sigmoid"]))
    options = {"scoring": scoring, "renormalize": draw(st.booleans())}
    shape = draw(st.integers(1, 20)), draw(widths)
    calls = [
        case("moe_route", "drawn", logits=normal(shape[0], experts + shape[1]), top_k=top_k, **options),
        mixture("drawn", shape, experts, draw(widths), top_k, **options),
        mixture(
            "drawn", shape, experts, draw(widths), top_k, weight_dtype="bfloat16", shared=True, **options
        ),
    ]
    assert_backends_agree(draw, calls[draw(st.integers(0, 2))])


@seeded
def test_sample(data):
    draw = data.draw
    options = {
        "temperature": draw(st.sampled_from([0, 0.3, 1.0, 5.0])),
        "top_k": draw(st.integers(0, 70)),
        "top_p": draw(st.sampled_from([0.0, 0.37, 0.91, 1.0])),
        "min_p": draw(st.sampled_from([0.0, 0.07])),
        "seed": draw(st.integers(0, 99)),
    }
    logits = normal(draw(st.integers(1, 4)), draw(widths), spread=2.0, trainable=False)
    assert_backends_agree(draw, case("sample", "drawn", logits=logits, **options))
