"""The faults of PaddleX 3.0's `fusion_ops.py`, none of which ours has on any device.

Faults 1 and 3 are in `test_device.py`, and fault 10 in `test_loading.py`.
"""

import os

import numpy as np
import paddle
import pytest

import paddle_fusion as pf
from paddle_fusion import fusion_ops
from paddle_fusion.testing.verify import to_array, to_tensor
from tests.backends.on_device.contract import INFERENCE_ONLY, VENDOR

SIZE = 64


def normal(*shape, dtype="float32"):
    return to_tensor(np.random.default_rng(shape).standard_normal(shape), dtype)


def angles(positions, size):
    return np.tile(np.asarray(positions)[..., None, None] * 10000.0 ** (-np.arange(0, size, 2) / size), 2)


def turned(x, positions):
    """Half-split RoPE of [B, S, H, D], in float64."""
    (a, b), angle = np.split(x.astype(np.float64), 2, -1), angles(positions, x.shape[-1])
    return x * np.cos(angle) + np.concatenate([-b, a], -1) * np.sin(angle)


def rotary_emb(x, seq_len):
    """As a PaddleX model's: exactly `seq_len` rows, and no `get_fused_cos_sin`."""
    angle = angles([range(seq_len)], x.shape[-1])
    return to_tensor(np.cos(angle), "float32"), to_tensor(np.sin(angle), "float32")


def assert_served_by_the_vendor(served, operator, unless=()):
    if device := os.environ.get("SIMULATED_DEVICE"):
        assert set(served) == {(operator, "paddle" if device in unless else VENDOR.get(device, "paddle"))}


def assert_rope(positions, *, give_ids=True, cached=0, size=SIZE, unless=()):
    """`fusion_rope` turns q and k to these [B, S] positions, and leaves its inputs as they were."""
    q, k = (normal(*np.shape(positions), heads, size) for heads in (4, 2))
    before = [to_array(x) for x in (q, k)]
    ids = paddle.to_tensor(positions) if give_ids else None
    cache = [normal(len(positions), cached, 2, size)] * 2 if cached else None
    with pf.record_backends() as served:
        outputs = fusion_ops.fusion_rope(q, k, k, None, ids, cache, rotary_emb)
    for x, values, output in zip((q, k), before, outputs, strict=True):
        np.testing.assert_allclose(to_array(output), turned(values, positions), atol=2e-6)
        np.testing.assert_array_equal(to_array(x), values, strict=True)
        assert output.shape == x.shape
    assert_served_by_the_vendor(served, "rope", unless)


def test_2_the_device_comes_from_the_tensor(on_cpu):
    device, x = pf.get_env_device(), paddle.to_tensor([3.0, 4.0])
    with on_cpu():
        assert pf.get_env_device() == "cpu"
        assert pf.explain(pf.rms_norm, x).device == device
    assert pf.get_env_device() == device
    explanation, y = pf.explain(pf.rms_norm, x.cpu()), pf.rms_norm(x.cpu(), eps=0)
    assert explanation.device == "cpu" and explanation.backend in ("cpu", "paddle")
    assert y.place.is_cpu_place()
    assert y.tolist() == pytest.approx([0.848528, 1.131371], abs=1e-6)
    with pytest.raises(ValueError, match=r"weight is on Place\(cpu\)"):
        pf.rms_norm(x, x.cpu())


@pytest.mark.parametrize("use_fast_ln", [False, True])
def test_4_rms_norm_needs_no_separate_package(use_fast_ln):
    with pf.record_backends() as served:
        y = fusion_ops.rms_norm_fused(paddle.to_tensor([3.0, 4.0]), paddle.ones([2]), 0.0, use_fast_ln)
    assert y.tolist() == pytest.approx([0.848528, 1.131371], abs=1e-6)
    assert_served_by_the_vendor(served, "rms_norm")


def test_5_rope_reaches_the_devices_own_op(simulated, vendor_calls):
    assert_rope([[0, 1, 2]], give_ids=False)
    ops = {"npu": "fused_rope", "mlu": "fused_rope", "gcu": "fused_rotary_embedding_gcu"}
    expected = {ops.get(simulated, "fused_rotary_position_embedding")} if simulated in VENDOR else set()
    assert set(vendor_calls) == expected


def test_6_position_ids_are_honoured_at_any_head_size():
    assert_rope([[2, 0, 1], [1, 1, 2]])
    assert_rope([[2, 0, 1], [1, 1, 2]], size=72, unless=["npu"])


@pytest.mark.parametrize("size", [2, SIZE])
def test_6_a_unit_vector_at_position_3(size):
    x = to_tensor(np.eye(size)[None, None, :1], "float32")
    q, _ = pf.rope(x, None, *rotary_emb(x, 4), paddle.to_tensor([3]))
    assert to_array(q).ravel()[:: size // 2] == pytest.approx([-0.989992, 0.141120], abs=1e-6)


def test_7_rope_needs_no_ids_and_overwrites_nothing():
    assert_rope([[0, 1, 2]] * 2, give_ids=False)
    q = normal(1, 3, 2, SIZE)
    cos, sin = rotary_emb(q, 3)
    first, second = pf.rope(q, q, cos, sin)  # one tensor as both
    np.testing.assert_allclose(to_array(first), turned(to_array(q), [[0, 1, 2]]), atol=2e-6)
    np.testing.assert_array_equal(to_array(first), to_array(second))
    assert cos.shape == sin.shape == [1, 3, 1, SIZE]


def test_7_gradients_are_never_cut():
    q, x, weight = normal(1, 3, 2, SIZE), paddle.to_tensor([3.0, 4.0]), paddle.ones([2])
    q.stop_gradient = weight.stop_gradient = False
    with pf.record_backends() as served:
        fusion_ops.fusion_rope(q, q.detach(), q, None, None, None, rotary_emb)[0].sum().backward()
    assert_served_by_the_vendor(served, "rope", unless=INFERENCE_ONLY)
    np.testing.assert_allclose(to_array(q.grad), turned(np.ones(q.shape), [[0, -1, -2]]), atol=2e-6)
    fusion_ops.fusion_rms_norm(x, weight, 0.0).sum().backward()
    assert weight.grad.tolist() == pytest.approx([0.848528, 1.131371], abs=1e-6)


def test_8_a_single_token_keeps_its_axis():
    assert_rope([[0]], give_ids=False)
    assert_rope([[5], [2]])


def test_9_positions_may_pass_the_key_length():
    assert_rope([[100, 7, 4000]])


@pytest.mark.parametrize("position", [-1, 4, 2**40])
def test_9_a_position_outside_the_table_spoils_only_its_token(position):
    x = normal(1, 2, 2, SIZE)
    q = to_array(pf.rope(x, None, *rotary_emb(x, 4), paddle.to_tensor([3, position]))[0])
    np.testing.assert_allclose(q[:, :1], turned(to_array(x)[:, :1], [[3]]), atol=2e-6)
    assert np.isnan(q[:, 1]).all()


@pytest.mark.parametrize(
    ("dtype", "weight_dtype"), [("float16", "float32"), ("float32", "float16"), ("bfloat16", "float16")]
)
def test_11_rms_norm_answers_in_the_inputs_dtype(dtype, weight_dtype):
    x, weight = to_tensor(np.array([[3.0, 4.0]]), dtype), to_tensor(np.array([1.0, 2.0]), weight_dtype)
    with pf.record_backends() as served:
        y = fusion_ops.fusion_rms_norm(x, weight, 0.0)
    assert y.dtype == x.dtype
    assert to_array(y)[0] == pytest.approx([0.848528, 2.262742], rel=1e-6 if dtype == "float32" else 4e-3)
    assert_served_by_the_vendor(served, "rms_norm")


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_12_swiglu_answers_where_a_kernel_is_missing(dtype):
    """An MLU has none at all; a GCU and the simulated ROCm have none for bfloat16."""
    x = to_tensor(np.array([[3.0, 4.0]]), dtype)
    with pf.record_backends() as served:
        y = fusion_ops.swiglu(x)
    assert y.dtype == x.dtype
    assert to_array(y)[0] == pytest.approx([11.430890], rel=4e-3)
    assert_served_by_the_vendor(served, "swiglu", unless=["mlu"])


def test_13_a_cache_is_accepted():
    assert_rope([[5, 6]], give_ids=False, cached=5)
    assert_rope([[5], [3]], cached=5)


@pytest.mark.parametrize("version", ["3.10.0", "0.0.0"])
def test_14_paddles_version_number_decides_nothing(monkeypatch, afresh, version):
    monkeypatch.setattr(paddle, "__version__", version)
    monkeypatch.setattr(paddle.version, "full_version", version)
    assert_rope([[2, 0, 1]])
    test_4_rms_norm_needs_no_separate_package(False)


def test_15_attention_exists_and_sees_the_whole_cache():
    q, k = (to_tensor(np.zeros((1, length, 2, SIZE)), "float16") for length in (3, 5))
    v = to_tensor(np.arange(1.0, 6.0)[None, :, None, None] + np.zeros(k.shape), "float16")
    output, _ = fusion_ops.flash_attention(q, k, v, causal=True)
    assert to_array(output)[0, :, 0, 0] == pytest.approx([2, 2.5, 3], abs=2e-3)


def test_15_every_plugin_is_known_by_name_and_rotates(simulated):
    assert fusion_ops.get_env_device() == {"v100": "gpu"}.get(simulated, simulated)
    assert_rope([[1, 0]])
