"""Routing and `FusedMoE`: known answers, each weight and compute type, and bad input."""

import numpy as np
import paddle
import pytest

import paddle_fusion as pf
from paddle_fusion.native import loader
from paddle_fusion.testing.operators.moe import moe_formula

RANDOM = np.random.default_rng(0)
ROUTER, GATE_UP, DOWN, X = (
    RANDOM.normal(0, spread, shape).astype("float32")
    for spread, shape in ((0.1, [136, 9]), (0.1, [9, 136, 80]), (0.1, [9, 40, 136]), (1, [70, 136]))
)
MODES = [{}, *({"weight_dtype": x} for x in ("float32", "bfloat16", "float16", "int8"))]
MODES += [{"compute_dtype": x} for x in ("bfloat16", "int8")]


def routed(scores, top_k, **options):
    weights, experts = pf.moe_route(paddle.to_tensor([scores], "float32"), top_k, **options)
    return pytest.approx(weights.tolist()[0], rel=1e-5), experts.tolist()[0]


def layer(**options):
    router, gate_up, down = map(paddle.to_tensor, (ROUTER, GATE_UP, DOWN))
    return pf.nn.FusedMoE(router, gate_up, down, **{"top_k": 3} | options)


def test_weights_are_scores_and_not_logits(backend):
    assert routed(np.log([1, 2, 3, 4]), 2, renormalize=False) == ([0.4, 0.3], [3, 2])
    assert routed(np.log([1, 2, 3, 4]), 2, scoring="SOFTMAX") == ([4 / 7, 3 / 7], [3, 2])


def test_the_bias_does_not_reach_the_weights(backend):
    assert routed(np.log([0.5, 0.3, 0.2]), 2, bias=paddle.to_tensor([0.0, 0, 1])) == ([2 / 7, 5 / 7], [2, 0])


def test_an_excluded_group_does_not_beat_negative_scores(backend):
    bias = paddle.to_tensor([-0.1, -0.2, -0.8, -0.9]) - 0.5
    assert routed([0] * 4, 2, scoring="sigmoid", bias=bias, groups=2, top_groups=1) == ([0.5, 0.5], [0, 1])


def test_extreme_logits_keep_their_order(backend):
    assert routed([-300, 0, -200, -np.inf], 3)[1] == [1, 2, 0]
    assert routed([40, 50, -1e30], 2, scoring="sigmoid") == ([0.5, 0.5], [1, 0])


@pytest.mark.parametrize("offset", [-15, -22, -55, -90, -200, -1000])
def test_faint_scores_are_renormalised_in_full(backend, offset):
    assert routed([offset, offset - 5], 1, scoring="sigmoid") == ([1], [0])
    expected = [1 / (1 + np.exp(-1)), 1 / (1 + np.exp(1))]
    assert routed([offset - 1, offset, offset - 5], 2, scoring="sigmoid") == (expected, [1, 0])
    assert routed([offset, offset - 1, 0], 2, bias=paddle.to_tensor([3.0, 2, 0])) == (expected, [0, 1])


def test_a_token_whose_experts_are_all_masked_has_weights_of_zero(backend):
    assert routed([-np.inf] * 3, 2, scoring="sigmoid") == ([0, 0], [0, 1])


def test_a_layer_with_faint_scores_gives_its_experts_whole_output(backend):
    x = abs(X[:4])
    faint = paddle.to_tensor(ROUTER - 1)  # the logits are near -100
    moe = pf.nn.FusedMoE(faint, paddle.to_tensor(GATE_UP), paddle.to_tensor(DOWN), 1, scoring="sigmoid")
    best = (x @ ROUTER).argmax(1)
    gate, up = np.split(np.einsum("th,thw->tw", x, GATE_UP[best]), 2, 1)
    expected = np.einsum("tw,twh->th", gate / (1 + np.exp(-gate)) * up, DOWN[best])
    np.testing.assert_allclose(moe(paddle.to_tensor(x)).numpy(), expected, atol=1e-4)


def test_the_engines_step_renormalises_faint_scores(backend):
    """Equal experts are one dense MLP, whatever the router says: here about -1000 or 1000."""
    like, ones = paddle.to_tensor, paddle.ones([136])
    sizes = {"hidden_size": 136, "num_heads": 1, "num_kv_heads": 1, "head_dim": 8, "max_length": 71}
    spec, linear = pf.engine.DecoderSpec(**sizes, rope={"dim": 8}), pf.nn.FusedLinear
    shared = ones, linear(like(GATE_UP[1, :, :24])), linear(like(DOWN[1, :8])), ones

    def logits(**mlp):
        layers = [pf.engine.LayerWeights(*shared, **mlp)]
        weights = pf.engine.DecoderWeights(like(X), layers, ones, linear(like(X.T)))
        return pf.engine.Engine(spec, weights).logits(pf.engine.Request(list(range(70))))

    gate_up, down = like(GATE_UP[0]), like(DOWN[0])
    moe = pf.nn.FusedMoE(like(ROUTER[:, :2] * 1000), [gate_up] * 2, [down] * 2, 2, scoring="sigmoid")
    dense = logits(gate_up=linear(gate_up, activation="swiglu"), down=linear(down))
    np.testing.assert_allclose(logits(moe=moe), dense, atol=1e-3)


@pytest.mark.parametrize("options", [{}, {"groups": 2, "top_groups": 1}, {"scoring": "sigmoid"}], ids=str)
def test_a_nan_shows_in_the_weights(backend, options):
    weights, experts = pf.moe_route(paddle.to_tensor([[1.0, 2.0, np.nan, 3.0]]), 2, **options)
    assert weights.isnan().any() and set(experts.tolist()[0]) < {0, 1, 2, 3}


def test_an_expert_with_no_tokens_gets_a_gradient_of_zeros(backend):
    moe = pf.nn.FusedMoE(paddle.eye(3), paddle.ones([3, 3, 4]), paddle.ones([3, 2, 3]), 1)
    for parameter in moe.parameters():
        parameter.stop_gradient = False
    for tokens, unused in (([0, 1, 2], None), ([0, 0, 2], 1)):
        moe.clear_gradients(set_to_zero=False)
        moe(paddle.eye(3)[tokens]).sum().backward()
        for index in range(3):
            assert all(
                x[index].weight.grad.numpy().any() == (index != unused) for x in (moe.gate_up, moe.down)
            )


@pytest.mark.parametrize("mode", MODES, ids=str)
def test_every_weight_and_compute_type(backend, mode):
    experts = {
        f"{name}_{i}": x[i].astype(float)
        for name, x in (("gate_up", GATE_UP), ("down", DOWN))
        for i in range(9)
    }
    (exact,), _ = moe_formula(lambda x: x, X.astype(float), ROUTER, top_k=3, **experts)
    bound = {"bfloat16": 0.01, "float16": 0.002, "int8": 0.03}.get(next(iter(mode.values()), None), 1e-5)
    assert np.abs(layer(**mode)(paddle.to_tensor(X)).numpy() - exact).max() < bound * np.abs(exact).max()


@pytest.mark.parametrize("mode", MODES, ids=str)
def test_a_token_does_not_depend_on_the_others_by_one_bit(native, set_isa, set_threads, mode):
    for isa in loader.supported_isas():
        set_isa(isa)
        moe, x = layer(**mode), paddle.to_tensor(X)
        set_threads(1)
        together = moe(x).numpy()
        set_threads(3)
        for rows in (slice(5, 6), slice(3, 20), slice(None)):
            np.testing.assert_array_equal(moe(x[rows]).numpy(), together[rows])


def test_a_checkpoint_passes_from_a_shared_layer_to_a_packed_one():
    source, x = layer(bias=paddle.arange(9, dtype="float32") / 50), paddle.to_tensor(X)
    blank = pf.nn.FusedMoE(
        *(paddle.ones(w.shape) for w in (ROUTER, GATE_UP, DOWN)),
        3,
        bias=paddle.zeros([9]),
        weight_dtype="float32",
    )
    assert blank.set_state_dict(source.state_dict()) == ([], [])
    np.testing.assert_allclose(blank(x).numpy(), source(x).numpy(), atol=1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"top_k": 10}, "top_k is 10"),
        ({"top_k": 0}, "top_k"),
        ({"scoring": "tanh"}, "scoring"),
        ({"groups": 2}, "groups is 2"),
        ({"groups": 3, "top_groups": 4}, "top_groups is 4"),
        ({"groups": 9, "top_groups": 2}, "at most the 2 experts"),
        ({"bias": paddle.zeros([4])}, "bias"),
    ],
    ids=str,
)
def test_bad_routing_is_refused(backend, options, message):
    with pytest.raises(ValueError, match=message):
        pf.moe_route(paddle.ones([2, 9]), **{"top_k": 3} | options)
    with pytest.raises(ValueError, match=message):
        layer(**options)


def test_experts_that_do_not_fit_are_refused():
    with pytest.raises(ValueError, match="expected the router's 3"):
        pf.nn.FusedMoE(paddle.ones([4, 3]), paddle.ones([2, 4, 6]), paddle.ones([2, 3, 4]), 1)
    with pytest.raises(ValueError, match="expert 0 maps 4 channels to 3, and 5 to 4"):
        pf.nn.FusedMoE(paddle.ones([4, 2]), paddle.ones([2, 4, 6]), paddle.ones([2, 5, 4]), 1)
