"""The simulated ops have the vendors' quirks and limits, so a wrong adapter would fail on them."""

import numpy as np
import paddle
import pytest
from paddle.base import core

from paddle_fusion.backends.npu import _FLASH, _TENSOR_OFFSETS, _flash
from paddle_fusion.backends.vendor.ops import _load_libraries
from paddle_fusion.testing.verify import to_array, to_tensor

run = core.eager._run_custom_op


@pytest.fixture
def only(simulated):
    def require(*devices):
        if simulated not in devices:
            pytest.skip(f"only for {', '.join(devices)}")
        _load_libraries()

    return require


def full(value, *shape, dtype="float32"):
    return to_tensor(np.zeros(shape) + value, dtype)


def averaging_inputs(queries=2):
    """Attention on these is the mean of the visible values, of 1 and 3."""
    values = full(np.array([1, 3])[:, None, None], 1, 2, 1, 8, dtype="float16")
    return full(0, 1, queries, 1, 8, dtype="float16"), full(0, 1, 2, 1, 8, dtype="float16"), values


def means(outputs):
    return to_array(outputs[0])[0, :, 0, 0].tolist()


def test_norms_answer_in_the_weights_dtype(only, simulated):
    only("npu", "mlu", "gcu")
    y = run(f"rms_norm_{simulated}", full(1, 2, 4), full(1, 4, dtype="float16"), 1e-6)[0]
    assert y.dtype == paddle.float16


def test_the_mlus_norm_keeps_the_rms_and_the_npus_its_inverse(only, simulated):
    only("npu", "mlu")
    statistics = run(f"rms_norm_{simulated}", full(4, 1, 8), full(1, 8), 0.0)[1]
    assert statistics.item() == {"mlu": 4, "npu": 0.25}[simulated]


def test_the_npus_norm_rounds_before_it_multiplies_by_the_weight(only):
    only("npu")
    x = np.random.default_rng(0).normal(size=(1, 64)).astype("float16").astype(float)
    weight = full(3, 64, dtype="float16")
    weight.stop_gradient = False
    y = run("rms_norm_npu", to_tensor(x, "float16"), weight, 0.0)[0]
    y.backward()
    rounded = (x / np.sqrt((x * x).mean())).astype("float16")
    np.testing.assert_array_equal(to_array(y), rounded * 3)
    np.testing.assert_array_equal(to_array(weight.grad), rounded[0])


def test_ropes_backward_holds_for_any_tables(only):
    only("npu", "mlu")
    x, sines = full(1, 1, 1, 1, 64), np.arange(64)
    x.stop_gradient = False
    run("fused_rope", x, full(0, 1, 1, 1, 64), full(sines, 1, 1, 1, 64))[0].backward()
    assert to_array(x.grad).ravel().tolist() == [*sines[32:], *-sines[:32]]


def test_an_xpu_lists_its_dtypes_in_paddles_older_enumeration(only):
    only("xpu")
    listed = core.get_xpu_device_op_support_types("swiglu", core.get_xpu_device_version(0))
    assert core.VarDesc.VarType.FP32 in listed


def test_npu_rope_refuses_other_head_sizes(only):
    only("npu")
    with pytest.raises(Exception, match="multiple of 64"):
        run("fused_rope", *[full(1, 1, 2, 1, 32)] * 3)


def test_npu_mask_blocks_where_true_and_causal_discards_it(only):
    only("npu")
    mask = to_tensor(np.array([[[[True, False]] * 2]]), "bool")
    assert means([_flash(*averaging_inputs(), mask, False)]) == [3, 3]
    assert means([_flash(*averaging_inputs(), mask, True)]) == [1, 2]


def test_npu_attention_shares_a_mask_of_two_axes_between_sequences(only):
    only("npu")
    q, k, v = (paddle.concat([x, x]) for x in averaging_inputs())
    mask = to_tensor(np.array([[True, False], [False, True]]), "bool")
    assert to_array(_flash(q, k, v, mask, False))[:, :, 0, 0].tolist() == [[3, 1], [3, 1]]


@pytest.mark.parametrize("causal", [False, True])
def test_npu_packed_attention_gives_each_sequence_the_top_left_of_one_mask(only, causal):
    only("npu")
    if _FLASH.signature != _TENSOR_OFFSETS:
        pytest.skip("only for the newest plugin")
    q, v = (full(x, 5, 1, 8, dtype="float16") for x in (0, np.array([1, 3, 10, 20, 60])[:, None, None]))
    ends = paddle.to_tensor([2, 5], "int32")
    mask = None if causal else to_tensor(np.triu(np.ones((3, 3), bool), 1), "bool")
    assert to_array(_flash(q, q, v, mask, causal, ends, ends))[:, 0, 0].tolist() == [1, 2, 10, 15, 30]


def test_a_models_own_float16_code_runs_where_the_plugin_has_its_kernels(only):
    only("npu", "mlu", "gcu")
    values = np.array([[-1.0, 0.5, 2.0]])
    x = to_tensor(values, "float16")
    y = paddle.nn.functional.softmax(paddle.nn.functional.silu(x) * x / paddle.scale(x, 2.0))
    weights = np.exp(values / (1 + np.exp(-values)) / 2)
    assert y.dtype == paddle.float16
    np.testing.assert_allclose(to_array(y), weights / weights.sum(), atol=2e-3)


def test_mlu_rope_reshapes_its_tables(only):
    only("mlu")
    x, cos, sin = (full(1, 1, 3, 1, 4) for _ in range(3))
    run("fused_rope", x, cos, sin)
    assert cos.shape == sin.shape == [3, 4]


def test_gcu_rope_overwrites_its_inputs_even_through_a_view(only):
    only("gcu")
    q, k, quarter_turn = full(1, 2), full(1, 1, 1, 1, 2), paddle.to_tensor([[0.0, 1.0]])
    run("fused_rotary_embedding_gcu", q.reshape(k.shape), k, quarter_turn, paddle.to_tensor([[0]]), True, 2)
    assert q.tolist() == k.flatten().tolist() == [-1, 1]


def test_gcu_attention_ignores_causal_and_cuts_the_graph(only):
    only("gcu")
    q, k, v = averaging_inputs()
    q.stop_gradient = False
    outputs = run(
        "fused_sdp_flash_attention_gcu", q, k, v, full(0, 1, 1, 2, 2, dtype="float16"), 0.0, True, True
    )
    assert means(outputs) == [2, 2]
    assert outputs[0].stop_gradient


def test_mlu_attention_ignores_its_mask(only):
    only("mlu")
    mask = full([0, -np.inf], 1, 1, 2, 2, dtype="float16")
    assert means(paddle._C_ops.flash_attn(*averaging_inputs(), None, mask, 0.0, False, False, False, "")) == [
        2,
        2,
    ]


def test_gpu_causal_attention_is_aligned_top_left(only):
    only("gpu", "rocm")
    assert means(paddle._C_ops.flash_attn(*averaging_inputs(1), None, None, 0.0, True, False, False, "")) == [
        1
    ]


def test_stand_ins_are_bound_against_paddles_own_signatures(only):
    only("gpu")
    with pytest.raises((TypeError, ValueError), match=r"flash_attn.*must be"):
        paddle._C_ops.flash_attn(*averaging_inputs(), None, None, 0.0, False, False, False, 0)


def test_neox_style_is_interleaved_except_on_hpu(only, simulated):
    only("gpu", "rocm", "xpu", "intel_hpu")
    x, cos, sin = (full(value, 1, 1, 1, 4) for value in ([1, 2, 3, 4], 0, 1))
    rotate = paddle.incubate.nn.functional.fused_rotary_position_embedding
    q = rotate(x, sin=sin, cos=cos, use_neox_rotary_style=True)[0]
    assert q.flatten().tolist() == ([-3, -4, 1, 2] if simulated == "intel_hpu" else [-2, 1, -4, 3])
