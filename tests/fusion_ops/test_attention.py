from types import SimpleNamespace

import numpy as np
import paddle
import pytest

import paddle_fusion as pf
from tests.rotary.oracle import (
    TOLERANCE,
    assert_close,
    attend,
    attention_gradients,
    causal,
    ids,
    randn,
    tensor,
    wide,
)

CONFIG = SimpleNamespace(context_parallel_degree=-1)
SHOWN = np.random.default_rng(0).random((2, 1, 5, 5)) < 0.7
ALIBI = np.random.default_rng(1).standard_normal((2, 4, 1, 5))
DOCUMENTS = np.equal.outer(*[[0, 0, 1, 1, 1]] * 2)
ENDS = [[2, 2, 5, 5, 5]] * 2


def qkv(queries=5, keys=5, value_size=8, **options):
    shapes = [(2, queries, 4, 8), (2, keys, 2, 8), (2, keys, 2, value_size)]
    return [randn(*shape, seed=seed, **options) for seed, shape in enumerate(shapes)]


def merged(x):
    return x.reshape(*x.shape[:2], -1)


@pytest.mark.parametrize(("queries", "keys"), [(5, 5), (1, 6), (4, 2)])
@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize("dtype", TOLERANCE)
def test_flash_attention(queries, keys, is_causal, dtype):
    q, k, v = qkv(queries, keys, dtype=dtype)
    expected = attend(q, k, v, causal(queries, keys) if is_causal else True, scale=0.2)
    outputs = pf.flash_attention(q, k, v, 0.0, is_causal, True, softmax_scale=0.2)
    for actual, values in zip(outputs, expected, strict=True):
        assert actual.dtype == q.dtype
        assert_close(actual, values, TOLERANCE[dtype])


def test_dropout_applies_in_training_only(seeded):
    q, k, v = qkv()
    output, softmax = pf.flash_attention(q, k, v, 0.5, training=False)
    assert softmax is None
    assert_close(output, attend(q, k, v)[0])
    assert abs(wide(pf.flash_attention(q, k, v, 0.5)[0]) - wide(output)).max() > 0.1
    with pytest.raises(ValueError, match="rng_name"):
        pf.flash_attention(q, k, v, 0.5, rng_name="local_seed")


@pytest.mark.parametrize(
    ("mask", "options", "visible", "bias"),
    [
        (None, {}, causal(5, 5), 0),
        (tensor(SHOWN, "bool"), {}, SHOWN, 0),
        (tensor(np.where(SHOWN, 0, -np.inf)), {}, SHOWN, 0),
        (tensor(SHOWN, "bool"), {"npu_is_casual": True}, SHOWN & causal(5, 5), 0),
        (None, {"alibi": tensor(ALIBI.reshape(8, 1, 5))}, causal(5, 5), ALIBI),
        (tensor(SHOWN, "bool"), {"alibi": tensor(ALIBI)}, SHOWN, ALIBI),
        (tensor(np.where(SHOWN, 0, -np.inf)), {"alibi": tensor(ALIBI)}, SHOWN, ALIBI),
        (None, {"attn_mask_startend_row_indices": ids(ENDS, "int32")}, DOCUMENTS & causal(5, 5), 0),
        (
            tensor(SHOWN, "bool"),
            {"attn_mask_startend_row_indices": ids(ENDS).unsqueeze(1), "alibi": tensor(ALIBI)},
            SHOWN & DOCUMENTS & causal(5, 5),
            ALIBI,
        ),
        (
            None,
            {"attn_mask_startend_row_indices": ids([[[[2, 5, 0, 0]] * 2 + [[5, 5, 0, 2]] * 3]])},
            DOCUMENTS,
            0,
        ),
    ],
)
def test_masks_combine(mask, options, visible, bias):
    q, k, v = qkv()
    output, weights = pf.fusion_flash_attention(q, CONFIG, k, v, mask, True, **options)
    expected = attend(q, k, v, visible, bias)
    assert_close(output, merged(expected[0]))
    assert_close(weights, expected[1])


@pytest.mark.parametrize("value_size", [8, 4, 12])
@pytest.mark.parametrize("queries", [5, 1])
def test_gradients_with_a_cache_and_any_value_width(value_size, queries):
    q, k, v = inputs = qkv(queries, value_size=value_size, trainable=True)
    upstream, visible = randn(2, queries, 4, value_size, seed=9), causal(queries, 5)
    output = pf.fusion_flash_attention(q, None, k, v, None, False)
    output.backward(upstream.flatten(2))
    assert_close(output, merged(attend(q, k, v, visible)[0]))
    for x, expected in zip(inputs, attention_gradients(q, k, v, upstream, visible), strict=True):
        assert_close(x.grad, expected)


def test_resharding_comes_before_heads_are_merged():
    def reshard(x, split_axis, concat_axis):
        return paddle.concat(x.chunk(2, split_axis), concat_axis)

    q, k, v = qkv(4, 4)
    output = pf.fusion_flash_attention(q, CONFIG, k, v, None, False, None, None, True, reshard)
    expected = np.concatenate(np.split(attend(q, k, v, causal(4, 4))[0], 2, axis=1), axis=2)
    assert_close(output, expected.reshape(4, 64))


@pytest.mark.parametrize(
    ("degree", "mask", "options", "message"),
    [
        (1, paddle.ones([2, 5]), {}, "attention_mask has shape"),
        (1, paddle.ones([2, 1, 5, 4]), {}, "broadcasts to"),
        (1, ids(SHOWN), {}, "attention_mask has dtype int64"),
        (1, None, {"alibi": paddle.ones([4, 1, 5])}, "alibi has shape"),
        (1, None, {"attn_mask_startend_row_indices": ids([[4] * 4] * 2)}, "2 sequences of 5 keys"),
        (2, None, {}, "expected the number of ranks, 1"),
        (2, tensor(SHOWN, "bool"), {}, "expected plain causal attention"),
    ],
)
def test_bad_input_is_named(degree, mask, options, message):
    q, k, v = qkv()
    with pytest.raises((ValueError, TypeError), match=message):
        pf.fusion_flash_attention(q, {"context_parallel_degree": degree}, k, v, mask, False, **options)
