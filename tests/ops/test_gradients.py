"""Gradients beyond the case list: shared inputs, unused outputs, in-place forms, second order."""

from contextlib import nullcontext
from functools import partial

import numpy as np
import paddle
import pytest
from paddle.distributed.fleet.utils import recompute

import paddle_fusion as pf
from paddle_fusion.ops.blockwise import blocks
from paddle_fusion.testing.cases import CASES, DTYPES
from paddle_fusion.testing.reference import EPSILON, evaluate
from paddle_fusion.testing.verify import call, inputs_of, to_array, verify
from tests.ops.helpers import BY_NAME, assert_close, over, randn, tensor


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("name", "shared"),
    [
        ("add_rms_norm-width-17", ("x", "residual")),
        ("layer_norm-rank-1", ("x", "weight", "bias")),
        ("swiglu-width-17", ("x", "y")),
        ("rope-model-equal-heads", ("q", "k")),
        ("attention-model-padded", ("q", "k", "v")),
        ("attention_varlen-model", ("q", "k", "v")),
    ],
)
def test_one_tensor_in_several_roles_gets_the_sum(backend, name, shared, dtype):
    case = BY_NAME[name]
    tensors = inputs_of(case, dtype)
    x = tensors[shared[0]]
    x.stop_gradient = False
    tensors |= dict.fromkeys(shared, x)
    outputs = call(case, tensors)
    incoming = [randn(*y.shape, dtype=dtype) for y in outputs]
    paddle.autograd.backward(outputs, incoming)
    _, backward = evaluate(case.operator, {name: to_array(t) for name, t in tensors.items()} | case.options)
    parts = backward(*map(to_array, incoming))
    exact = sum(parts[name] for name in shared)
    assert np.abs(to_array(x.grad) - exact).max() < max(2 * EPSILON[dtype], 1e-5) * np.abs(exact).max()


@over(["add_rms_norm-model", "add_layer_norm-model", "rope-model", "rope_qkv-model", "attention-blind-rows"])
@pytest.mark.parametrize("used", [0, -1])
def test_unused_outputs_count_as_zero(backend, case, used):
    tensors = inputs_of(case, "float32")
    for name in case.trainable:
        tensors[name].stop_gradient = False
    outputs = call(case, tensors)
    incoming = [np.zeros(y.shape) for y in outputs]
    incoming[used] += 1
    outputs[used].backward(tensor(incoming[used]))
    exact = evaluate(case.operator, case.arrays() | case.options)[1](*incoming)
    for name in case.trainable:
        found = tensors[name].grad
        assert_close(paddle.zeros_like(tensors[name]) if found is None else found, exact[name], 1e-4)


@over(case for case in CASES if case.label == "model")
def test_no_graph_is_built_where_none_is_wanted(backend, case):
    tensors = inputs_of(case, "float32")
    assert all(y.stop_gradient for y in call(case, tensors))
    for name in case.trainable:
        tensors[name].stop_gradient = False
    with paddle.no_grad():
        assert all(y.stop_gradient for y in call(case, tensors)) or case.operator.endswith("_")


IN_PLACE = {
    "softmax": (lambda x: pf.masked_softmax_(x, scale=2.0), lambda x: pf.masked_softmax(x, scale=2.0)),
    "penalty": (
        lambda x: pf.repetition_penalty_(x, tensor([[0, 1], [2, 2]], "int64"), 2.0),
        lambda x: pf.repetition_penalty(x, tensor([[0, 1], [2, 2]], "int64"), 2.0),
    ),
}


@pytest.mark.parametrize("kind", IN_PLACE)
def test_in_place_forms_write_through_a_view_and_no_further(cpu_only, backend, kind):
    in_place, plain = IN_PLACE[kind]
    whole = randn(2, 3, 4)
    expected = to_array(whole)
    expected[:, -1] = to_array(plain(whole[:, -1]))
    view = whole[:, -1]
    assert in_place(view) is view
    assert_close(whole, expected)


@pytest.mark.parametrize("kind", IN_PLACE)
def test_in_place_forms_refuse_a_leaf_that_needs_a_gradient(kind):
    x = randn(2, 4, trainable=True)
    with pytest.raises(ValueError, match=r"(?i)leaf"):
        IN_PLACE[kind][0](x)
    assert_close(x, randn(2, 4), 0)


@pytest.mark.parametrize("kind", IN_PLACE)
def test_overwriting_what_backward_needs_is_an_error(backend, kind):
    x, weight = randn(2, 4), randn(2, 4, trainable=True)
    y = x * weight
    IN_PLACE[kind][0](x)
    with pytest.raises(Exception, match="modified by an inplace"):
        y.sum().backward()


@pytest.mark.parametrize("overwritten", ["input", "output"])
def test_overwriting_what_our_own_backward_needs_is_an_error(native, overwritten):
    q, k = randn(1, 3, 1, 4, trainable=True), randn(1, 3, 1, 4)
    out = pf.attention(q, k, k)
    loss = out.sum()
    (k if overwritten == "input" else out.detach()).scale_(2.0)
    with pytest.raises(Exception, match="modified by an inplace"):
        loss.backward()


def test_saved_tensor_hooks_see_what_backward_needs(native):
    x, packed = randn(2, 4, trainable=True), []
    with paddle.autograd.saved_tensors_hooks(lambda t: packed.append(t.shape) or t.numpy(), paddle.to_tensor):
        y = pf.rms_norm(x)
    assert [shape for shape in packed if shape != [1]] == [[2, 4]]
    (expected,) = paddle.grad(pf.rms_norm(x)[0, 0], x)
    y[0, 0].backward()
    assert_close(x.grad, expected, 0)


@over(case for case in CASES if case.label == "model" and case.trainable)
@pytest.mark.parametrize("forced", [None, "paddle"])
@pytest.mark.parametrize("view", ["transposed", "offset"])
def test_non_reentrant_recompute_with_views_as_inputs(cpu_only, case, view, forced):
    def as_view(x):
        if view == "offset":
            return paddle.stack([x * 0, x])[1]
        axes = list(range(x.ndim))[::-1]
        return x.transpose(axes).clone().transpose(axes)

    def gradients(run):
        tensors = inputs_of(case, "float32")
        for name in case.trainable:
            tensors[name].stop_gradient = False
        is_layer = case.operator in ("matmul", "linear", "normed_linear", "mlp", "moe_experts")
        viewed = ["x"] if is_layer else case.trainable  # a layer refuses a view as its parameter
        with pf.use_backend(forced) if forced else nullcontext():
            outputs = run(lambda: call(case, tensors | {name: as_view(tensors[name]) for name in viewed}))
            paddle.autograd.backward(outputs, [randn(*y.shape) for y in outputs])
        return [tensors[name].grad for name in case.trainable]

    recomputed = gradients(partial(recompute, use_reentrant=False))
    for found, expected in zip(recomputed, gradients(lambda function: function()), strict=True):
        assert_close(found, expected, 1e-5)


def test_a_gradient_penalty_through_an_input_that_is_not_saved_is_an_error(native):
    x = randn(2, 4, trainable=True)
    y, _ = pf.add_rms_norm(x, randn(2, 4))
    (first,) = paddle.grad(y, x, randn(2, 4, seed=1), create_graph=True)
    with pytest.raises(Exception, match=r"use_backend\(.paddle.\)"):
        paddle.grad(x.sum() + first.square().sum(), x)


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(blocks, "_BLOCK_SCORES", 1)
    monkeypatch.setattr(blocks, "_MIN_BLOCK_ROWS", 4)


@over(
    f"attention-{label}" for label in ("softcap", "blind-rows", "trained-mask", "window-self", "frozen-keys")
)
def test_the_fallbacks_blocks_do_not_change_the_result(small_blocks, case):
    assert verify(case, "float32", gradients=True, backend="paddle").faults == ()


SECOND_ORDER = [
    "linear_cross_entropy-mean-ignored",
    *(f"{norm}-width-17" for norm in ("rms_norm", "add_rms_norm", "layer_norm", "add_layer_norm")),
    *(f"bias_act-{name}" for name in ("gelu", "gelu_tanh", "quick_gelu", "silu", "relu")),
    *(
        "swiglu-width-17",
        "geglu-exact",
        "rope-pairs-10-of-17",
        "rope-halves-size-72",
        "rope_qkv-halves-groups",
    ),
    *(
        "attention-softcap",
        "attention-blind-rows",
        "attention-window-right",
        "attention_varlen-trailing-rows",
    ),
]


def hessian_times_direction(case, dtype):
    """Of sum(output²) / 2: by two backward passes, and by differences of the reference's gradient."""
    arrays, random = case.arrays(), np.random.default_rng(0)
    directions = {name: random.standard_normal(arrays[name].shape) for name in case.trainable}

    def exact_gradients(step):
        moved = {name: arrays[name] + step * direction for name, direction in directions.items()}
        outputs, backward = evaluate(case.operator, arrays | case.options | moved)
        return backward(outputs[0], *map(np.zeros_like, outputs[1:]))

    ahead, behind = exact_gradients(1e-6), exact_gradients(-1e-6)
    tensors = inputs_of(case, dtype)
    leaves = [tensors[name] for name in directions]
    for x in leaves:
        x.stop_gradient = False
    y = call(case, tensors)[0]
    first = paddle.grad((y * y).sum() / 2, leaves, create_graph=True, allow_unused=True)
    pairs = zip(first, directions.values(), strict=True)
    sum((g * tensor(d, dtype)).sum() for g, d in pairs if g is not None).backward()
    return [(x.grad, (ahead[n] - behind[n]) / 2e-6) for x, n in zip(leaves, directions, strict=True)]


def assert_second_order_is_right(case):
    for found, exact in hessian_times_direction(case, "float32"):
        assert_close(tensor(0 * exact) if found is None else found, exact, 2e-4)


@over([*SECOND_ORDER, "masked_softmax-bool", "repetition_penalty-rank-1", "rope-trained-tables"])
def test_second_order_is_right_on_the_fallback(case):
    if case.label == "trained-tables" and paddle.__version__.startswith("3.0."):
        pytest.skip("Paddle 3.0 refuses a second order through gather")
    with pf.use_backend("paddle"):
        assert_second_order_is_right(case)


@over(["attention-softcap", "attention-trained-mask"])
def test_second_order_is_right_across_the_fallbacks_blocks(small_blocks, case):
    with pf.use_backend("paddle"):
        assert_second_order_is_right(case)


@over(SECOND_ORDER)
def test_second_order_on_native_kernels_is_an_error_that_points_to_the_fallback(native, case):
    with pytest.raises(Exception, match=r"use_backend\(.paddle.\)"):
        hessian_times_direction(case, "float32")


@pytest.mark.parametrize("name", ["add_rms_norm-width-17", "swiglu-width-17", "attention-model-padded"])
def test_the_gradient_of_one_input_may_be_asked_for_alone(backend, name):
    case = BY_NAME[name]
    tensors = inputs_of(case, "float32")
    trained = [tensors[key] for key in ("x", "y", "residual", "weight", "q", "k", "v") if key in tensors]
    for x in trained:
        x.stop_gradient = False
    together = paddle.grad(call(case, tensors)[0].square().sum(), trained)
    for x, expected in zip(trained, together, strict=True):
        (alone,) = paddle.grad(call(case, tensors)[0].square().sum(), x)
        np.testing.assert_array_equal(alone.numpy(), expected.numpy())
    assert len(trained) > 1 and all(x.grad is None for x in trained)
