import copy
import inspect

import paddle
import pytest
from paddle.distributed.fleet.utils import recompute

import paddle_fusion as pf
from paddle_fusion.nn import merge
from paddle_fusion.nn.model_linears import pack_linears
from tests.nn.oracle import assert_close, wide


class Block(paddle.nn.Layer):
    def __init__(self):
        super().__init__()
        bias = paddle.nn.initializer.Normal()
        self.q_proj = paddle.nn.Linear(6, 8, bias_attr=bias)
        self.k_proj = paddle.nn.Linear(6, 4, bias_attr=False)
        self.v_proj = paddle.nn.Linear(6, 4, bias_attr=bias)
        self.gate_proj, self.up_proj = paddle.nn.Linear(16, 5), paddle.nn.Linear(16, 5)

    def forward(self, x, memory=None, between=None):
        v = self.v_proj(x if memory is None else memory)
        if between:
            between(x, v)
        h = paddle.concat([self.q_proj(x), self.k_proj(x if memory is None else memory), v], axis=-1)
        return paddle.nn.functional.silu(self.gate_proj(h)) * self.up_proj(h)


@pytest.fixture
def pair():
    """A merged block and its unmerged twin."""
    plain = Block()
    return pf.merge_gate_up(pf.merge_qkv(copy.deepcopy(plain))), plain


@pytest.fixture
def merged_calls(monkeypatch):
    """The widths of each merged call made."""
    calls, linear = [], merge.linear

    def spy(x, operands, *rest):
        calls.append(tuple(weight.out_features for weight in operands[0]))
        return linear(x, operands, *rest)

    monkeypatch.setattr(merge, "linear", spy)
    return calls


@paddle.no_grad()
def assert_same(merged, plain, *inputs, **options):
    inputs = inputs or [paddle.randn([2, 3, 6])]
    found, expected = (model(*(x.clone() for x in inputs), **options) for model in (merged, plain))
    assert_close(found, wide(expected))


def test_field_30_merged_widths_and_checkpoints(pair, merged_calls):
    merged, plain = pair
    assert pf.merge_qkv(merged) is merged
    assert_same(merged, plain)
    assert merged_calls == [(8, 4, 4), (5, 5)]

    other = Block()
    assert [(k, v.shape) for k, v in merged.state_dict().items()] == [
        (k, v.shape) for k, v in other.state_dict().items()
    ]
    assert merged.set_state_dict(other.state_dict()) == ([], [])
    assert_same(merged, other)
    assert plain.set_state_dict(merged.state_dict()) == ([], [])
    assert_same(plain, other)


def test_cross_attention_is_right_and_stops_merging(pair, merged_calls):
    for _ in range(3):
        assert_same(*pair, paddle.randn([3, 6]), paddle.randn([3, 6]))
    assert merged_calls.count((8, 4, 4)) == 1


@pytest.mark.parametrize(
    "between", [lambda x, v: x.scale_(2), lambda x, v: v.scale_(2)], ids=["input", "output"]
)
def test_changes_in_place_between_projections(pair, between):
    assert_same(*pair, between=between)


def test_nothing_outlives_a_forward_that_raised(pair):
    merged, x = pair[0], paddle.ones([1, 6])
    with paddle.no_grad():
        with pytest.raises(ZeroDivisionError):
            merged(x, between=lambda *_: 1 / 0)
        merged.k_proj.weight.set_value(paddle.ones([6, 4]))
        assert merged.k_proj(x).tolist() == [[6] * 4]


def test_layers_changed_before_or_after_merging_keep_their_behaviour(pair):
    for model in pair:
        model.k_proj.register_forward_post_hook(lambda layer, inputs, output: output * 3)
    assert_same(*pair)
    hooked = pf.merge_qkv(copy.deepcopy(pair[1]))
    assert type(hooked.q_proj) is paddle.nn.Linear
    assert_same(hooked, pair[1])


def test_a_copy_and_packed_weights_merge_too(pair, merged_calls):
    twin, other = copy.deepcopy(pair[0]), Block()
    twin.set_state_dict(other.state_dict())
    pack_linears([twin.k_proj], "float32")
    assert_same(twin, other)
    assert_same(*pair)
    assert len(merged_calls) == 4


@pytest.mark.parametrize("run", [lambda model, x: model(x), recompute], ids=["plain", "recompute"])
def test_trains_like_the_original(pair, run):
    x = paddle.randn([3, 6])
    x.stop_gradient = False
    for model in pair:
        model.k_proj.weight.stop_gradient = True
        optimizer = paddle.optimizer.SGD(0.05, parameters=model.parameters())
        for _ in range(3):
            run(model, x).square().mean().backward()
            optimizer.step()
            optimizer.clear_grad()
    assert pair[0].k_proj.weight.grad is None
    for found, expected in zip(*(model.parameters() for model in pair), strict=True):
        assert_close(found, wide(expected))


def test_keeps_its_signature_and_converts_to_a_static_graph(pair):
    merged, plain = pair
    assert inspect.signature(merged.forward) == inspect.signature(plain.forward)
    assert_same(
        paddle.jit.to_static(merged, [paddle.static.InputSpec([None, None, 6])], full_graph=True), plain
    )


def test_refuses_what_is_not_a_model():
    with pytest.raises(TypeError, match="model is of type dict"):
        pf.merge_qkv({})
