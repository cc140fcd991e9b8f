"""A replaced function is obeyed, however much the replacement looks like the original."""

import functools
from importlib import import_module
from types import MethodType, ModuleType, SimpleNamespace
from unittest import mock

import paddle
import pytest
import wrapt
from paddle import nn
from paddle.nn import functional

import paddle_fusion as pf
from tests.integrations import tiny
from tests.integrations.handwritten.layers import Mlp, rows
from tests.integrations.tiny import assert_close, build, patched, prompts

LLAMA = "paddleformers.transformers.llama.modeling"


def bound(function):
    """For an object that is no function, but must act as a method."""
    return type("Method", (), {"__get__": lambda _, owner, cls: MethodType(function, owner or cls)})()


def decorated_by_paddle(original, new):
    @paddle.amp.auto_cast(False)
    def namesake(*args, **kwargs):
        return new(*args, **kwargs)

    namesake.__name__ = namesake.__wrapped__.__name__ = original.__name__
    return namesake


# Each gives `new` the looks of `original`.
FUNCTIONS = {
    "partial": lambda _, new: functools.partial(new),
    "partial with wraps": lambda original, new: functools.wraps(original)(functools.partial(new)),
    "wrapt": lambda original, new: wrapt.FunctionWrapper(original, lambda _, __, a, k: new(*a, **k)),
    "autospec": lambda original, new: mock.create_autospec(original, side_effect=new),
    "Paddle's decorator": decorated_by_paddle,
}
METHODS = {
    "partialmethod": lambda _, new: functools.partialmethod(new),
    "singledispatchmethod": lambda _, new: functools.singledispatchmethod(new),
    "descriptor": lambda _, new: bound(new),
    "wrapt": lambda original, new: wrapt.FunctionWrapper(original, lambda _, self, a, k: new(self, *a, **k)),
    "autospec": FUNCTIONS["autospec"],
    "Paddle's decorator": decorated_by_paddle,
}
each_function = pytest.mark.parametrize("disguise", FUNCTIONS.values(), ids=FUNCTIONS)
each_method = pytest.mark.parametrize("disguise", METHODS.values(), ids=METHODS)


def replace(patch, owner, name, disguise, change):
    original = getattr(owner, name)
    patch.setattr(owner, name, disguise(original, lambda *a, **k: change(original(*a, **k))))


def beyond_the_probes(y):
    return y.clip(-500, 500)


def assert_same_on_large_rows(layer):
    x = rows() * 1e4
    expected = layer(x).numpy()
    assert abs(expected).max() < 3000  # so the change has acted
    assert_close(patched(layer)(x).numpy(), expected)


@each_method
def test_a_forward_of_plain_code(disguise, monkeypatch):
    replace(monkeypatch, Mlp, "forward", disguise, beyond_the_probes)
    assert_same_on_large_rows(Mlp())


@each_method
def test_the_forward_of_one_of_paddles_layers(disguise, monkeypatch):
    replace(monkeypatch, nn.GELU, "forward", disguise, beyond_the_probes)
    assert_same_on_large_rows(Mlp(nn.GELU()))


@each_function
def test_a_function_that_one_of_paddles_layers_calls(disguise, monkeypatch):
    replace(monkeypatch, functional, "gelu", disguise, beyond_the_probes)
    assert_same_on_large_rows(Mlp(nn.GELU()))


@each_function
def test_a_static_method_of_plain_code(disguise):
    class Static(Mlp):
        activation = staticmethod(disguise(functional.relu, lambda x: beyond_the_probes(functional.relu(x))))

        def forward(self, x):
            return self.fc2(self.activation(self.fc1(x)))

    assert_same_on_large_rows(Static())


REPLACED_BEFORE_IMPORT = """
import functools, paddle
linear = paddle.nn.functional.linear
paddle.nn.functional.linear = functools.partial(lambda *args, **kwargs: 2 * linear(*args, **kwargs))
import paddle_fusion
model, x = paddle.nn.Sequential(paddle.nn.Linear(4, 4)), paddle.ones([1, 4])
expected = model(x)
paddle_fusion.patch(model)
assert paddle.allclose(model(x), expected)
"""


def test_linear_is_replaced_before_the_package_is_imported(run_python):
    run_python("-c", REPLACED_BEFORE_IMPORT)


@pytest.fixture(scope="module")
def llamas():
    """Unpatched and patched, before any change."""
    return build(tiny.formers_llama), patched(build(tiny.formers_llama))


def tokens(model):
    tiny.never_stop(model)
    return model.generate(**prompts(tiny.formers_llama), max_new_tokens=8)[0].tolist()


def assert_generates_alike(llamas, change):
    stock, model = llamas
    with tiny.engine_steps() as steps:
        before = tokens(model)
    change()
    assert steps and before != tokens(stock) == tokens(model) == tokens(patched(build(tiny.formers_llama)))


@pytest.mark.integration
@each_method
def test_the_rotary_layer_of_known_code(llamas, disguise, monkeypatch):
    cls = import_module(LLAMA).LlamaRotaryEmbedding
    assert_generates_alike(llamas, lambda: replace(monkeypatch, cls, "forward", disguise, lambda y: y[::-1]))


@pytest.mark.integration
@each_function
def test_the_embedding_of_known_code(llamas, disguise, monkeypatch):
    change = functools.partial(replace, monkeypatch, functional, "embedding", disguise, lambda y: 8 * y)
    assert_generates_alike(llamas, change)


def paddle_with_argmin(namespace):
    vars(namespace).update(vars(paddle), __name__="shim", argmax=paddle.argmin)
    return namespace


LOOP = "paddleformers.generation.utils.paddle"
SWAPS = {
    "another of Paddle's functions": lambda: ("paddle.argmax", paddle.argmin),
    "another family's function": lambda: (
        f"{LLAMA}.rotate_half",
        import_module("paddleformers.transformers.ernie4_5.modeling").rotate_half,
    ),
    "a namespace for a module": lambda: (LOOP, paddle_with_argmin(SimpleNamespace())),
    "another module": lambda: (LOOP, paddle_with_argmin(ModuleType("shim"))),
}


@pytest.mark.integration
@pytest.mark.parametrize("swap", SWAPS.values(), ids=SWAPS)
def test_trusted_code_in_the_wrong_place(llamas, swap, monkeypatch):
    assert_generates_alike(llamas, lambda: monkeypatch.setattr(*swap()))


@pytest.mark.integration
@each_function
def test_the_loss_of_known_code(disguise, monkeypatch):
    replace(monkeypatch, functional, "cross_entropy", disguise, lambda y: y + 1)
    ids, losses = paddle.arange(3, 123).reshape([2, 60]), []
    for model in (build(tiny.formers_llama), patched(build(tiny.formers_llama))):
        model.train()
        losses.append(model(ids, labels=ids)[0].item())
    assert losses[1] == pytest.approx(losses[0], rel=1e-5)


@pytest.mark.integration
def test_the_kernel_that_paddlex_picks_on_a_gpu_is_known(monkeypatch):
    kernel = import_module("paddle.nn.functional.flash_attention").flash_attn_unpadded
    model = build(tiny.docbee)
    monkeypatch.setattr(tiny._paddlex("qwen2_vl"), "flash_attn_varlen_func", kernel)
    assert not [note for note in pf.patch(model).notes if "decoding loop" in note]
