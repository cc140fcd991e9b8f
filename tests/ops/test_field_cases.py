"""Faults that users of fused operators have met elsewhere, each with a known answer."""

import warnings

import numpy as np
import paddle
import pytest

import paddle_fusion as pf
from paddle_fusion.core.dispatch import forget_decisions
from paddle_fusion.core.tensors import dtype_name
from paddle_fusion.native import loader
from paddle_fusion.testing.cases import CASES, DTYPES
from paddle_fusion.testing.verify import call, inputs_of, to_array, to_tensor, verify
from tests.ops.helpers import BY_NAME, assert_close, over, randn, tensor

TYPICAL = [case for case in CASES if case.label == "model"]


@over(TYPICAL)
def test_calls_are_silent(backend, case, capfd):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for _ in range(2):
            call(case, inputs_of(case, "float32"))
    assert capfd.readouterr() == ("", "")


def test_a_cuda_build_serves_cpu_tensors_on_the_cpu(monkeypatch):
    monkeypatch.setattr(paddle, "is_compiled_with_cuda", lambda: True)
    forget_decisions()
    x, weight = tensor([3, 4]).cpu(), tensor([1, 1]).cpu()
    assert pf.explain(pf.rms_norm, x, weight, 0).device == "cpu"
    assert_close(pf.rms_norm(x, weight, 0), [0.848528, 1.131371])


@pytest.mark.skipif(pf.get_env_device() == "cpu", reason="only for an accelerator")
@over(TYPICAL)
def test_cpu_tensors_stay_on_the_cpu_beside_an_accelerator(case):
    tensors = {name: x.cpu() for name, x in inputs_of(case, "float32").items()}
    assert all(y.place.is_cpu_place() for y in call(case, tensors))
    assert verify(case, "float32", make_tensor=lambda *x: to_tensor(*x).cpu()).faults == ()


@over(case for case in CASES if case.label in ("width-17", "size-17", "pairs-10-of-17"))
def test_instruction_sets_agree(case, set_isa):
    results = []
    for isa in loader.supported_isas():
        set_isa(isa)
        assert loader.isa() == isa
        results.append(call(case, inputs_of(case, "float32"))[0])
        assert_close(results[-1], results[0], 2e-6)


@pytest.mark.parametrize("level", ["O0", "O1", "O2"])
@pytest.mark.parametrize(("dtype", "other"), [("bfloat16", "float32"), ("float32", "bfloat16")])
@over(
    f"{name}-model" for name in ("rms_norm", "add_layer_norm", "swiglu", "bias_act", "linear_cross_entropy")
)
def test_mixed_precision_changes_neither_dtypes_nor_values(backend, case, dtype, other, level):
    first, *rest = case.trainable
    tensors = inputs_of(case, other) | {first: inputs_of(case, dtype)[first]}
    for name in case.trainable:
        tensors[name].stop_gradient = False
    expected = call(case, tensors)[0]
    with paddle.amp.auto_cast(level=level, dtype="bfloat16"):
        y = call(case, tensors)[0]
    y.backward(tensor(np.ones(y.shape), dtype))
    assert_close(y, expected, 0)
    assert [dtype_name(x) for x in (y, tensors[first].grad)] == [dtype, dtype]
    assert {dtype_name(tensors[name].grad) for name in rest} == {other}


def test_rope_backward_reads_both_halves_of_the_sine_table(backend):
    x = randn(1, 1, 1, 2, trainable=True)
    pf.rope(x, None, tensor([[0, 0]]), tensor([[1, 2]]))[0].sum().backward()
    assert_close(x.grad, [[[[2, -1]]]])


def test_no_rows_give_an_empty_result_and_a_weight_gradient_of_zeros(backend):
    x, weight = randn(0, 8, trainable=True), randn(8, trainable=True)
    assert list(pf.swiglu(x).shape) == [0, 4]
    pf.rms_norm(x, weight).backward(randn(0, 8))
    assert_close(weight.grad, np.zeros(8), 0)


@pytest.mark.parametrize("cut", [lambda x: x[:, 4:8], lambda x: x[:, ::3], lambda x: x.transpose([1, 0])])
@pytest.mark.parametrize("operator", [pf.rms_norm, pf.layer_norm, pf.swiglu, pf.bias_act])
def test_a_view_behaves_as_its_contiguous_copy(backend, operator, cut):
    results = []
    for prepare in (cut, lambda x: cut(x).contiguous().clone()):
        x = tensor(np.arange(24).reshape(2, 12), trainable=True)
        y = operator(prepare(x))
        y.sum().backward()
        results.append((y, x.grad))
    for found, expected in zip(*results, strict=True):
        assert_close(found, expected, 1e-6)


def averaged(queries, values, dtype, attend=pf.attention, **options):
    """With q = k = 0 each row is the mean of the values that it sees. -> output, and q, k, v."""
    v = np.array(values)[:, None, None] * np.ones(8)
    arrays = (np.zeros((queries, 1, 8)), 0 * v, v)
    qkv = [tensor(x[None] if attend is pf.attention else x, dtype, trainable=True) for x in arrays]
    output = attend(*qkv, **options)
    output.backward(tensor(np.ones(output.shape), dtype))
    return to_array(output)[..., 0].ravel().tolist(), qkv


@pytest.mark.parametrize("dtype", DTYPES)
def test_causal_is_aligned_bottom_right(backend, dtype):
    assert averaged(2, [1, 2, 3, 4, 5], dtype, causal=True)[0] == pytest.approx([2.5, 3])
    assert averaged(3, [1, 2], dtype, causal=True)[0] == pytest.approx([0, 1, 1.5])


@pytest.mark.parametrize("keys", [3, 8])
@pytest.mark.parametrize("kind", ["bool", "float32"])
def test_a_row_that_sees_no_key_is_zero_with_finite_gradients(backend, kind, keys):
    keep = np.arange(keys) > 0
    mask = tensor(keep if kind == "bool" else np.where(keep, 0, -np.inf), kind)
    rows, qkv = averaged(keys, [9, *range(2, 2 * keys, 2)], "float32", mask=mask, causal=True)
    assert rows == pytest.approx([0, *range(2, keys + 1)])
    assert all(np.isfinite(to_array(x.grad)).all() for x in qkv)


def test_packed_attention_zeroes_trailing_rows_and_accepts_empty_sequences(backend):
    rows, qkv = averaged(
        4, [1, 3, 5, 7], "float32", pf.attention_varlen, cu_seqlens_q=tensor([0, 0, 2, 3], "int32")
    )
    assert rows == pytest.approx([2, 2, 5, 0])
    assert not any(to_array(x.grad)[-1].any() for x in qkv)


@pytest.mark.parametrize("history", [[0, 1, 1], [0, 1, 1] * 20000, [-1, 0, -200, 1]], ids=len)
@pytest.mark.parametrize("penalise", [pf.repetition_penalty, pf.repetition_penalty_])
def test_each_id_is_penalised_once(backend, penalise, history):
    assert_close(penalise(tensor([[2, -2, 1, 4]]), tensor([history], "int64"), 2), [[1, -4, 1, 4]], 0)


def test_16_bit_results_are_rounded_to_nearest_even(native):
    for dtype, step in (("bfloat16", 2**-7), ("float16", 2**-10)):
        bias = tensor(np.tile([0.4, 0.5, 0.6, 1.5], 9) * step)
        found = pf.bias_act(tensor(np.ones(36), dtype), bias, "relu")
        assert_close(found, 1 + np.tile([0, 0, 1, 2], 9) * step, 0)


def test_large_scores_do_not_leak_through_the_causal_mask(backend):
    q, k, v = (tensor(np.reshape(x, (1, 2, 1, 1))) for x in ([200, 200], [0, 100], [1, 2]))
    assert_close(pf.attention(q, k, v, causal=True).flatten(), [1, 2])


def test_the_default_dtype_is_ignored(backend):
    paddle.set_default_dtype("bfloat16")
    try:
        faults = {
            case.name: verify(case, "float32").faults for case in (*TYPICAL, BY_NAME["attention-softcap"])
        }
    finally:
        paddle.set_default_dtype("float32")
    assert not any(faults.values()), faults
