"""A monkey-patch below Paddle's public functions is obeyed, whether it comes before or after `patch`."""

import sys
from types import SimpleNamespace

import paddle
import pytest
from paddle import _C_ops, nn
from paddle.nn.functional import activation

import paddle_fusion as pf
from paddle_fusion.core.call_graph import call_graph
from paddle_fusion.integrations.verify.operations import OPERATIONS
from tests.integrations import tiny
from tests.integrations.handwritten.layers import Mlp, rows
from tests.integrations.test_disguises import beyond_the_probes, tokens
from tests.integrations.tiny import assert_close, build, patched

either_order = pytest.mark.parametrize("first", [True, False], ids=["changed first", "patched first"])


def changed(function, change=beyond_the_probes):
    return lambda *args, **kwargs: change(function(*args, **kwargs))


def wrap(owner, name, change=beyond_the_probes):
    return lambda patch: patch.setattr(owner, name, changed(getattr(owner, name), change))


class Listed(nn.Layer):
    def __init__(self):
        super().__init__()
        inner = Mlp()
        self.fc1, self.fc2, self.activations = inner.fc1, inner.fc2, nn.LayerList([nn.ReLU()])

    def forward(self, x):
        return self.fc2(self.activations[0](self.fc1(x)))


class Functional(Mlp):
    def forward(self, x):
        return self.fc2(nn.functional.relu(self.fc1(x)))


def another_module_of_ops(patch):
    patch.setattr(activation, "_C_ops", SimpleNamespace(relu=changed(_C_ops.relu)))


def in_a_layer():
    return Mlp(nn.ReLU())


PLAIN = {
    "the op of a function": (Functional, wrap(_C_ops, "relu")),
    "the op of a layer": (in_a_layer, wrap(_C_ops, "relu")),
    "the op of a projection": (in_a_layer, wrap(_C_ops, "linear")),
    "another op": (Functional, lambda patch: patch.setattr(_C_ops, "relu", _C_ops.relu6)),
    "the module of ops": (Functional, another_module_of_ops),
    "a list's indexing": (Listed, wrap(nn.LayerList, "__getitem__", changed)),
}


@either_order
@pytest.mark.parametrize(("create", "change"), PLAIN.values(), ids=PLAIN)
def test_plain_code(create, change, first, monkeypatch):
    layer, x = create(), rows() * 1e4
    before = layer(x).numpy()
    assert pf.patch(layer, verbose=False)
    layer(x)
    change(monkeypatch)
    if first:
        pf.unpatch(layer), patched(layer)
    found = layer(x).numpy()
    pf.unpatch(layer)
    expected = layer(x).numpy()
    assert abs(expected - before).max() > 100
    assert_close(found, expected)


def test_a_layer_is_fused_again_once_the_change_is_undone(monkeypatch):
    layer, calls = patched(in_a_layer()), []
    with monkeypatch.context() as patch:
        wrap(_C_ops, "linear", lambda y: calls.append(y) or y)(patch)
        layer(rows())
    with pf.record_backends() as used:
        layer(rows())
    assert len(calls) == 2 and used


def test_a_norm_that_would_join_a_linear(monkeypatch):
    layer, norm, x = pf.nn.FusedLinear(paddle.randn([8, 8])), nn.LayerNorm(8), paddle.randn([2, 8])
    wrap(_C_ops, "layer_norm", paddle.neg)(monkeypatch)
    with paddle.no_grad():
        assert_close(layer(x, norm=norm).numpy(), layer(norm(x)).numpy())


def test_nothing_that_plain_code_may_call_passes_for_replaced():
    owners = paddle, nn.functional, paddle.Tensor
    functions = [(getattr(x, name), name) for x in owners for name in OPERATIONS if hasattr(x, name)]
    graphs = {name: call_graph(x, name) for x, name in functions if callable(x) and name != "bool"}
    assert {name: x.replaced for name, x in graphs.items() if x.replaced} == {}
    assert any(x.value is _C_ops.softmax for x in graphs["scaled_dot_product_attention"].bindings)


@pytest.mark.parametrize(
    ("function", "module", "name"),
    [
        (paddle.bitwise_and, "paddle._C_ops", "bitwise_and"),
        (nn.functional.layer_norm, "paddle.base.data_feeder", "convert_dtype"),  # imported at each call
    ],
)
def test_a_callee_that_is_no_global(function, module, name, monkeypatch):
    assert call_graph(function, function.__name__).replaced is None
    monkeypatch.setattr(f"{module}.{name}", lambda *_: None)
    assert call_graph(function, function.__name__).replaced == name


KNOWN = {
    "attention": wrap(_C_ops, "softmax", paddle.neg),
    "projections": wrap(_C_ops, "linear", paddle.neg),
    "the embedding": wrap(_C_ops, "embedding", paddle.neg),
    "the search": lambda patch: patch.setattr(_C_ops, "argmax", changed(_C_ops.argmin, abs)),
    "the list of blocks": lambda patch: patch.setattr(
        nn.LayerList, "__iter__", lambda self: reversed(self._sub_layers.values())
    ),
}


@pytest.mark.integration
@either_order
@pytest.mark.parametrize("change", KNOWN.values(), ids=KNOWN)
def test_known_code(change, first, monkeypatch):
    stock, model = build(tiny.formers_llama), build(tiny.formers_llama)
    before = tokens(model if first else patched(model))
    change(monkeypatch)
    assert before != tokens(stock) == tokens(patched(model) if first else model)


def distorted(y):
    return _SCALE(y, 1.5, 0.1, True) if y.dtype == paddle.float32 else y


_SCALE = _C_ops.scale
INDIRECT = {
    "through a function that a layer holds": (tiny.qwen2, wrap(_C_ops, "swiglu", distorted)),
    "through a closure": (tiny.formers_qwen3_next, wrap(_C_ops, "scale", distorted)),
    "in the module paddle.tensor": (tiny.ocr_vl, wrap(sys.modules["paddle.tensor"], "transpose", distorted)),
    "in the object paddle.tensor": (tiny.ocr_vl, wrap(paddle.tensor, "transpose", distorted)),
    "through a cache": (tiny.formers_phi3, wrap(paddle, "concat", distorted)),
    "through einops": (tiny.ocr_vl, wrap(paddle.Tensor, "transpose", distorted)),
    "einops itself": (tiny.ocr_vl, lambda patch: wrap(sys.modules["einops"], "rearrange", distorted)(patch)),
}


@pytest.mark.integration
@pytest.mark.parametrize(("family", "change"), INDIRECT.values(), ids=INDIRECT)
def test_a_function_that_known_code_reaches_indirectly(family, change, monkeypatch):
    stock, model, inputs = build(family), patched(build(family)), tiny.prompts(family)
    before = tiny.logits(stock, inputs)
    tiny.logits(model, inputs)
    change(monkeypatch)
    expected = tiny.logits(stock, inputs)
    assert abs(expected - before).max() > 0.01 * abs(before).max()
    assert_close(tiny.logits(model, inputs), expected)


@pytest.mark.integration
def test_a_dropout_that_now_writes_to_the_input_of_lora(monkeypatch):
    from paddleformers.peft import LoRAConfig, LoRAModel

    config = LoRAConfig(target_modules=[".*_proj"], r=4, lora_dropout=0.1)
    model, inputs = LoRAModel(build(tiny.formers_llama), config), tiny.prompts(tiny.formers_llama)
    model.eval()
    before = tiny.logits(patched(model), inputs)
    monkeypatch.setattr(nn.Dropout, "forward", lambda _, x: x.scale_(0.5))
    found = tiny.logits(model, inputs)
    pf.unpatch(model)
    assert abs(found - before).max() > 0.01 * abs(before).max()
    assert_close(found, tiny.logits(model, inputs))
