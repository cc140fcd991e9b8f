"""A replaced function is obeyed, however much the replacement looks like the original."""

import functools
import inspect
import linecache
from importlib import import_module
from types import MethodType, ModuleType, SimpleNamespace
from unittest import mock

import paddle
import pytest
import wrapt
from paddle import nn
from paddle.nn import functional

import paddle_fusion as pf
from paddle_fusion.core.origins import nested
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
    "another of a tensor's methods": lambda: ("paddle.Tensor.cos", paddle.Tensor.sin),
    "a namespace for a module": lambda: (LOOP, paddle_with_argmin(SimpleNamespace())),
    "another module": lambda: (LOOP, paddle_with_argmin(ModuleType("shim"))),
}


@pytest.mark.integration
@pytest.mark.parametrize("swap", SWAPS.values(), ids=SWAPS)
def test_trusted_code_in_the_wrong_place(llamas, swap, monkeypatch):
    assert_generates_alike(llamas, lambda: monkeypatch.setattr(*swap()))


def mask_from_a_users_utils(patch):
    """The library imports the original `from ..utils`."""
    exec(
        "def mask(*args, **kwargs): return paddle.ones_like(causal(*args, **kwargs))",
        scope := {"__name__": "utils"},
    )
    loop = import_module("paddleformers.generation.utils")
    scope.update(paddle=paddle, causal=loop._make_causal_mask)
    patch.setattr(loop, "_make_causal_mask", scope["mask"])


def copy_under_the_librarys_decorator(patch):
    cls = import_module(LLAMA).LlamaRotaryEmbedding
    original = cls.forward

    def forward(self, x, position_ids):
        return original(self, x, position_ids / 4)

    forward.__qualname__ = original.__qualname__
    decorator = import_module("paddleformers.transformers.modeling_rope_utils").dynamic_rope_update
    copied = decorator(forward)
    del copied.__wrapped__  # or the count of its decorators would give it away
    patch.setattr(cls, "forward", copied)


def recompiled_under_its_filename(patch):
    function = import_module(LLAMA).LlamaRotaryEmbedding.forward.__wrapped__
    old, text = function.__code__, inspect.getsource(import_module(LLAMA))
    module = compile(
        text.replace("ids[:, None, :].float()", "ids[:, None, :].float() / 4"), old.co_filename, "exec"
    )
    patch.setattr(
        function, "__code__", next(x for x in nested(module) if x.co_firstlineno == old.co_firstlineno)
    )


def changed_output_class(patch):
    cls = import_module(LLAMA).BaseModelOutputWithPast
    finish = cls.__post_init__

    def negate(self):
        self.last_hidden_state = -self.last_hidden_state
        finish(self)

    patch.setattr(cls, "__post_init__", negate)


@pytest.mark.integration
@pytest.mark.parametrize(
    "change",
    [
        mask_from_a_users_utils,
        copy_under_the_librarys_decorator,
        recompiled_under_its_filename,
        changed_output_class,
    ],
)
def test_users_code_that_has_the_librarys_name(llamas, change, monkeypatch):
    assert_generates_alike(llamas, lambda: change(monkeypatch))


@pytest.mark.integration
def test_a_library_file_that_was_edited_to_import_a_users_function(monkeypatch):
    module, name = import_module(LLAMA), "create_causal_mask_and_row_indices"
    original, stock = getattr(module, name), build(tiny.formers_llama)
    exec(f"def {name}(**kwargs): return 0 * original(**kwargs)[0], None", scope := {"__name__": "my_masks"})
    scope["original"], before = original, tokens(stock)
    edited = [*inspect.getsourcelines(module)[0], f"from my_masks import {name}\n"]
    monkeypatch.setitem(linecache.cache, module.__file__, (0, None, edited, module.__file__))
    monkeypatch.setattr(module, name, scope[name])
    assert before != tokens(stock) == tokens(patched(stock))


@pytest.mark.integration
def test_a_mask_method_that_the_library_hands_to_a_helper(llamas, monkeypatch):
    cls, name = type(llamas[0].model), "_prepare_decoder_attention_mask"
    original = getattr(cls, name)
    unmasked = staticmethod(lambda *args, **kwargs: 0 * original(*args, **kwargs))
    assert_generates_alike(llamas, lambda: monkeypatch.setattr(cls, name, unmasked))


class Negated(nn.Layer):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, *args, **kwargs):
        return paddle.utils.map_structure(paddle.neg, self.inner(*args, **kwargs))


def register_the_decoder_twice(model):
    model.backbone = model.model
    model._sub_layers.move_to_end("model")


SURGERY = {
    "the head has an earlier name": lambda model: setattr(model.model, "output_head", model.lm_head),
    "the decoder has an earlier name": register_the_decoder_twice,
    "an attribute hides the head": lambda model: vars(model).update(lm_head=Negated(model.lm_head)),
}


@pytest.mark.integration
@pytest.mark.parametrize("first", [True, False], ids=["changed first", "patched first"])
@pytest.mark.parametrize("change", SURGERY.values(), ids=SURGERY)
def test_a_sublayer_that_is_not_only_where_it_was_registered(change, first):
    stock, model = build(tiny.formers_llama), build(tiny.formers_llama)
    change(stock), change(model if first else patched(model))
    assert tokens(patched(model) if first else model) == tokens(stock)


def long_prompts_only(attend):
    def changed(module, query, *args, **kwargs):
        output, weights = attend(module, query, *args, **kwargs)
        return output * (2 if query.shape[2] > 100 else 1), weights

    return changed


@pytest.mark.integration
@pytest.mark.parametrize("way", ["dict", "subclass", "method"])
def test_a_replaced_attention_registry(way, monkeypatch):
    stock, inputs = build(tiny.formers_llama), {"input_ids": paddle.arange(3, 123)[None]}
    before, cls = tiny.logits(stock, inputs), type(registry := import_module(LLAMA).ALL_ATTENTION_FUNCTIONS)
    entries = {**registry, "eager": long_prompts_only(registry["eager"])}
    if way == "method":
        monkeypatch.setattr(cls, "__getitem__", lambda _, name: entries[name])
    else:
        subclass = type("Registry", (cls,), {"__getitem__": lambda _, name: entries[name]})
        monkeypatch.setattr(f"{LLAMA}.ALL_ATTENTION_FUNCTIONS", entries if way == "dict" else subclass())
    expected = tiny.logits(stock, inputs)
    assert abs(expected - before).max() > 0.01
    assert_close(tiny.logits(patched(stock), inputs), expected)


@pytest.mark.integration
def test_a_cache_entry_with_an_update_of_its_own(llamas):
    def keys(model):
        cache = import_module("paddleformers.transformers.cache_utils").DynamicCache(config=model.config)
        entry, update = cache.layers[0], cache.layers[0].update
        entry.update = lambda k, *rest: update(2 * k, *rest)
        tiny.logits(model, prompts(tiny.formers_llama), past_key_values=cache, use_cache=True)
        return entry.keys.numpy()

    assert_close(keys(llamas[1]), keys(llamas[0]))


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
