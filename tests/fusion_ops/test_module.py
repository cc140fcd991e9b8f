import inspect

import numpy as np
import paddle
import pytest
from paddle.incubate.nn.functional import fused_rotary_position_embedding
from paddle.nn.functional.flash_attention import flash_attention

import paddle_fusion as pf
from paddle_fusion import fusion_ops
from tests.rotary.oracle import TOLERANCE, assert_close, tensor


@pytest.mark.parametrize("name", fusion_ops.__all__)
def test_each_name_is_also_at_the_top_level(name):
    assert name in pf.__all__
    assert getattr(pf, name) is getattr(fusion_ops, name)


@pytest.mark.parametrize("theirs", [flash_attention, fused_rotary_position_embedding])
def test_signatures_begin_as_paddles(theirs):
    expected, actual = (
        [(p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()]
        for function in (theirs, getattr(fusion_ops, theirs.__name__))
    )
    assert actual[: len(expected)] == expected


@pytest.mark.parametrize("norm", [fusion_ops.fusion_rms_norm, fusion_ops.rms_norm_fused])
@pytest.mark.parametrize("use_fast_ln", [False, True])
@pytest.mark.parametrize(("dtype", "weight_dtype"), [("float32", "bfloat16"), ("bfloat16", "float32")])
def test_rms_norm_answers_in_the_inputs_dtype_with_gradients(norm, use_fast_ln, dtype, weight_dtype):
    x, weight = tensor([[3, 4]], dtype), tensor([1, 2], weight_dtype, trainable=True)
    y = norm(x, weight, 3.5, use_fast_ln)
    y.backward(paddle.ones_like(y))
    assert y.dtype == x.dtype
    assert_close(y, [[0.75, 2]])
    assert_close(weight.grad, [0.75, 1])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("dtype", TOLERANCE)
def test_swiglu_takes_one_input_or_two(dtype):
    gate, up = tensor([[1]], dtype), tensor([[2]], dtype)
    for y in (fusion_ops.swiglu(gate, up), fusion_ops.swiglu(tensor([[1, 2]], dtype))):
        assert_close(y, [[2 / (1 + np.exp(-1))]], TOLERANCE[dtype])
