"""Bad input raises ValueError or TypeError, which names the argument and reads the same on every backend."""

import math

import numpy as np
import pytest

import paddle_fusion as pf
from paddle_fusion.testing.verify import inputs_of
from tests.ops.helpers import BY_NAME, assert_close, randn, tensor


def shaped(*shape, dtype="float32"):
    return lambda: tensor(np.zeros(shape), dtype)


def holding(*values, dtype="int64"):
    return lambda: tensor(values, dtype)


# Case -> (argument, its bad value, the error, what the message says was received)
MALFORMED = {
    "rms_norm-model": [
        ("x", np.ones(4), TypeError, "ndarray"),
        ("x", None, TypeError, "NoneType"),
        ("x", shaped(2, 256, dtype="int64"), TypeError, "int64"),
        ("x", shaped(), ValueError, "[]"),
        ("weight", shaped(255), ValueError, "[255]"),
        ("weight", shaped(1, 256), ValueError, "[1, 256]"),
        ("weight", [1.0] * 256, TypeError, "list"),
        ("eps", -1e-6, ValueError, "-1e-06"),
        ("eps", math.nan, ValueError, "nan"),
        ("eps", "1e-6", TypeError, "'1e-6'"),
        ("eps", True, TypeError, "True"),
        ("weight_offset", 1e39, ValueError, "1e+39"),
    ],
    "add_layer_norm-model": [
        ("residual", shaped(8, 256), ValueError, "[8, 256]"),
        ("residual", None, TypeError, "NoneType"),
        ("bias", shaped(1), ValueError, "[1]"),
    ],
    "swiglu-model": [("y", shaped(1, 8, 256), ValueError, "[1, 8, 256]")],
    "geglu-model-merged": [
        ("x", shaped(2, 7), ValueError, "[2, 7]"),
        ("approximate", "erf", ValueError, "'erf'"),
    ],
    "bias_act-model": [("activation", "swish", ValueError, "'swish'"), ("activation", [], ValueError, "[]")],
    "rope-model-positions": [
        ("q", shaped(8, 4, 128), ValueError, "[8, 4, 128]"),
        ("k", shaped(2, 9, 2, 128), ValueError, "[2, 9, 2, 128]"),
        ("sin", shaped(40, 64), ValueError, "[40, 64]"),
        ("position_ids", shaped(2, 8), TypeError, "float32"),
        ("position_ids", shaped(3, 8, dtype="int64"), ValueError, "[3, 8]"),
        ("layout", "thd", ValueError, "'thd'"),
        ("interleaved", "yes", TypeError, "'yes'"),
    ],
    "rope_qkv-model": [
        ("qkv", shaped(2, 8, 511), ValueError, "[2, 8, 511]"),
        ("num_heads", 0, ValueError, "0"),
        ("num_kv_heads", 2.0, TypeError, "2.0"),
        ("groups", 3, ValueError, "3"),
    ],
    "attention-model-grouped": [
        ("k", shaped(1, 32, 2, 32), ValueError, "[1, 32, 2, 32]"),
        ("k", shaped(1, 32, 2, 64, dtype="float16"), TypeError, "float16"),
        ("v", shaped(1, 31, 2, 64), ValueError, "[1, 31, 2, 64]"),
        ("mask", shaped(32, 31), ValueError, "[32, 31]"),
        ("mask", shaped(32, 32, dtype="int64"), TypeError, "int64"),
        ("window", 5, TypeError, "5"),
        ("window", (-1, 0), ValueError, "-1"),
        ("softcap", 0, ValueError, "0"),
        ("scale", math.inf, ValueError, "inf"),
        ("dropout", 1.0, ValueError, "1.0"),
        ("dropout", None, TypeError, "None"),
        ("layout", "sbhd", ValueError, "'sbhd'"),
        ("causal", None, TypeError, "None"),
    ],
    "attention_varlen-model": [
        ("cu_seqlens_q", [0, 16, 48], TypeError, "list"),
        ("cu_seqlens_q", holding(), ValueError, "empty"),
        ("cu_seqlens_k", holding(0, 48), ValueError, "[2]"),
    ],
    "masked_softmax_-model": [("mask", shaped(3, 16, 16), ValueError, "[3, 16, 16]")],
    "repetition_penalty_-model": [
        ("input_ids", shaped(1, 4, dtype="int64"), ValueError, "[1, 4]"),
        ("penalty", 0, ValueError, "0"),
        ("penalty", 1e-60, ValueError, "1e-60"),
    ],
    "gated_delta_rule-model": [
        ("k", shaped(2, 8, 4, 32), ValueError, "[2, 8, 4, 32]"),
        ("v", shaped(2, 8, 3, 32), ValueError, "[2, 8, 3, 32]"),
        ("g", shaped(2, 8, 2), ValueError, "[2, 8, 2]"),
        ("state", shaped(2, 4, 32, 16), ValueError, "[2, 4, 32, 16]"),
        ("state", shaped(2, 4, 32, 32, dtype="float16"), TypeError, "float16"),
    ],
    "causal_conv1d-model": [
        ("weight", shaped(4, 256), ValueError, "[4, 256]"),
        ("state", shaped(2, 4, 256), ValueError, "[2, 4, 256]"),
        ("activation", "gelu", ValueError, "'gelu'"),
    ],
    "gated_rms_norm-model": [("gate", shaped(2, 8, 128), ValueError, "[2, 8, 128]")],
    "linear_cross_entropy-model": [
        ("weight", shaped(1000, 64), ValueError, "[1000, 64]"),
        ("labels", shaped(16, dtype="int64"), ValueError, "[16]"),
        ("labels", shaped(2, 8), TypeError, "float32"),
        ("reduction", "average", ValueError, "'average'"),
        ("ignore_index", None, TypeError, "None"),
    ],
}
# An accelerator does not read indices, so these are for the CPU.
OUT_OF_RANGE = {
    "rope-model-decode": [("position_ids", holding(n), ValueError, str(n)) for n in (40, -1, 2**32)],
    "rope_qkv-model": [("position_ids", holding(*range(13, 21), dtype="int32"), ValueError, "20")],
    "attention_varlen-model": [
        ("cu_seqlens_q", holding(1, 16, 48), ValueError, "1"),
        ("cu_seqlens_q", holding(0, 30, 16), ValueError, "16"),
        ("cu_seqlens_q", holding(0, 16, 49), ValueError, "49"),
        ("cu_seqlens_k", holding(0, -5, 48), ValueError, "-5"),
        ("cu_seqlens_k", holding(0, 16, 2**32 + 48), ValueError, str(2**32 + 48)),
    ],
    **{
        f"{name}-packed": [("cu_seqlens", holding(0, 1, 5, n, 70, 75), ValueError, str(n)) for n in (4, 81)]
        for name in ("gated_delta_rule", "causal_conv1d")
    },
    "repetition_penalty-rank-1": [("input_ids", holding(0, n), ValueError, str(n)) for n in (9, 2**32)],
    "repetition_penalty_-rank-1": [("input_ids", holding(0, 9), ValueError, "9")],
    "linear_cross_entropy-one-word": [
        ("labels", holding(0, -100, n), ValueError, str(n)) for n in (1, -1, 2**32)
    ],
}


def over_rows(table):
    rows = [pytest.param(name, *row, id=f"{name}-{row[0]}") for name in table for row in table[name]]
    return pytest.mark.parametrize(("name", "argument", "value", "error", "received"), rows)


def assert_refused(name, argument, value, error, received):
    case = BY_NAME[name]
    operator, tensors = getattr(pf, case.operator), inputs_of(case, "float32")
    # A cached decision must not let the bad call through.
    operator(**inputs_of(case, "float32") | case.options)
    arguments = tensors | case.options | {argument: value() if callable(value) else value}
    with pytest.raises(error) as chosen:
        operator(**arguments)
    with pf.use_backend("paddle"), pytest.raises(error) as fallback:
        operator(**arguments)
    message = str(fallback.value)
    assert message.startswith(argument)
    assert received in message.partition("; expected")[0]
    assert "; expected" in message
    assert message in str(chosen.value)  # Paddle wraps the words of a native error
    first = next(iter(tensors))
    assert_close(tensors[first], inputs_of(case, "float32")[first], 0)


@over_rows(MALFORMED)
def test_malformed_arguments(name, argument, value, error, received):
    assert_refused(name, argument, value, error, received)


@over_rows(OUT_OF_RANGE)
def test_indices_out_of_range(cpu_only, name, argument, value, error, received):
    assert_refused(name, argument, value, error, received)


@pytest.mark.parametrize(
    ("shape", "expected"),
    [
        ((3, 7), "an even last axis"),
        ((3, 10), "at most the head size"),
        ((2, 8), "at least 3 rows"),
        ((3, 3, 8), "a batch axis of 1 or 2"),
        ((1, 3, 4, 8), "a head axis of 1"),
    ],
)
def test_rotary_tables_that_do_not_fit(shape, expected):
    with pytest.raises(ValueError, match=f"cos has shape .*{expected}"):
        pf.rope(randn(2, 3, 4, 8), None, randn(*shape), randn(*shape))


def test_key_heads_must_divide_query_heads():
    with pytest.raises(ValueError, match="k has 2 heads; expected a divisor of the 3"):
        pf.attention(randn(1, 2, 3, 8), randn(1, 2, 2, 8), randn(1, 2, 2, 8))


def test_options_as_people_write_them(backend):
    x = randn(1, 5, 2, 8)
    assert_close(
        pf.rms_norm(x, None, np.float32(1), weight_offset=1), pf.rms_norm(x, None, 1.0, weight_offset=1.0), 0
    )
    assert_close(pf.bias_act(x, None, "GELU"), pf.bias_act(x, None, "gelu"), 0)
    loosely = pf.attention(
        x, x, x, causal=np.True_, scale=1, window=[np.int64(2), None], layout="BSHD", softcap=3
    )
    assert_close(loosely, pf.attention(x, x, x, causal=True, scale=1.0, window=(2, None), softcap=3.0), 0)
