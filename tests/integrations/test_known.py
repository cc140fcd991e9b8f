"""Known code is known by its source, whole, and a change to any of it is obeyed."""

import ast
import math
from importlib import import_module

import numpy as np
import paddle
import pytest

import paddle_fusion as pf
from paddle_fusion.core.origins import is_frameworks
from paddle_fusion.integrations.serving import fused_forward
from paddle_fusion.integrations.verify import known
from paddle_fusion.integrations.verify.source import fingerprint
from tests.integrations import tiny
from tests.integrations.handwritten.layers import Block, rows
from tests.integrations.tiny import assert_close, build, logits, patched, prompts
from tools import known_code

LLAMA = "paddleformers.transformers.llama.modeling"


def test_a_fingerprint_ignores_only_comments_and_layout():
    def of(text):
        return fingerprint(ast.parse(text).body[0])

    plain = of("def f(x, n=1):\n    return g(x, 2) + n")
    assert plain == of('def f(x: int, n = 1) -> int:\n    "Doc."\n    return (g(x,  # why\n  2) + n)')
    others = ["def f(x, n=2):\n    return g(x, 2) + n", "def f(x, n=1):\n    return g(x, 2) - n"]
    assert plain not in map(of, [*others, "def f(x, n=1):\n    return g(x, 2.0) + n"])


@pytest.mark.integration
def test_the_record_is_that_of_the_tested_libraries():
    assert known_code.fingerprints() == known.recorded(), "review the changes: python -m tools.known_code"


@pytest.mark.integration
@pytest.mark.parametrize("family", [*tiny.FAMILIES, *tiny.NEWER, tiny.formers_phi3])
def test_every_attention_layer_of_a_tested_model_is_known(family):
    model = patched(build(family))
    layers = [x for name, x in model.named_sublayers() if name.endswith("attn")]
    assert layers and all(fused_forward(x).verified(x).proof.is_known for x in layers)


def clipped(function):
    return lambda *args, **kwargs: function(*args, **kwargs).clip(-0.5, 0.5)


def eager_registry(model, patch):
    registry = import_module("paddleformers.nn.attention.interface").ALL_ATTENTION_FUNCTIONS
    eager = registry["eager"]
    patch.setitem(
        registry._global_mapping, "eager", lambda *a, **k: (eager(*a, **k)[0].clip(-0.5, 0.5), None)
    )


def cache_update(model, patch):
    cls = import_module("paddleformers.transformers.cache_utils").DynamicLayer
    update = cls.update
    patch.setattr(cls, "update", lambda self, k, v, *rest: update(self, k, v * 2, *rest))


CHANGES = {
    "a helper": lambda _, patch: patch.setattr(f"{LLAMA}.rotate_half", lambda x: x.clip(-0.5, 0.5)),
    "a method": lambda model, patch: patch.setattr(
        cls := type(model.model.layers[0].mlp), "forward", clipped(cls.forward)
    ),
    "Paddle's softmax": lambda _, patch: patch.setattr(
        paddle.nn.functional, "softmax", clipped(paddle.nn.functional.softmax)
    ),
    "an operator": lambda _, patch: patch.setattr(paddle.Tensor, "__neg__", lambda x: x),
    "a tensor's method": lambda _, patch: patch.setattr(paddle.Tensor, "pow", lambda x, _: x.abs()),
    "the registry": eager_registry,
    "the cache's class": cache_update,
    "an activation": lambda model, _: setattr(model.model.layers[1].mlp, "act_fn", paddle.nn.ReLU6()),
    "a setting": lambda model, _: setattr(model.model.layers[1].self_attn, "scaling", 1.0),
}


@pytest.mark.integration
@pytest.mark.parametrize("first", [True, False], ids=["changed first", "patched first"])
@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_monkey_patch_is_obeyed(change, first):
    stock, model, inputs = build(tiny.formers_llama), build(tiny.formers_llama), prompts(tiny.formers_llama)
    before = logits(stock, inputs, use_cache=True)
    with pytest.MonkeyPatch.context() as patch:
        change(stock, patch)
        expected = logits(stock, inputs, use_cache=True)
    assert abs(expected - before).max() > 0.01
    with pytest.MonkeyPatch.context() as patch:
        change(model if first else patched(model), patch)
        assert_close(logits(patched(model) if first else model, inputs, use_cache=True), expected)


@pytest.mark.integration
def test_an_unchanged_subclass_passes_as_plain_code_and_a_far_threshold_does_not():
    model = build(tiny.formers_llama)
    first, second = (layer.mlp for layer in model.model.layers)

    class Renamed(type(first)):
        pass

    class Far(type(first)):
        def forward(self, x):
            return super().forward(x) * (2 if x.shape[1] > 10**5 else 1)

    object.__setattr__(first, "__class__", Renamed), object.__setattr__(second, "__class__", Far)
    report = pf.patch(model)
    assert "model.layers.0.mlp" in report.replaced and "10**5" in report.left["model.layers.1.mlp"]


@pytest.mark.integration
def test_a_setting_that_no_layer_reads_leaves_the_model_fused():
    model = patched(build(tiny.formers_llama))
    model.config.eos_token_id, model.config.use_cache, model.config.note = 3, False, "x"
    assert all(fused_forward(block).verified(block) for block in model.model.layers)


@pytest.mark.integration
def test_field_97_experts_that_are_not_known_are_left():
    model = build(tiny.formers_qwen3_moe)
    experts = model.model.layers[1].mlp
    object.__setattr__(experts, "__class__", type("WithCapacity", (type(experts),), {"capacity_factor": 2.0}))
    report = pf.patch(model)
    assert "model.layers.1.mlp" in report.left and "model.layers.2.mlp" in report.replaced


@pytest.mark.integration
@pytest.mark.parametrize(("name", "value"), [("dtype", "bfloat16"), ("fuse_rms_norm", True)])
def test_a_subclass_that_branches_on_a_setting_which_trial_runs_alter(name, value):
    from paddleformers.nn.norm import RMSNorm
    from paddleformers.transformers import LlamaConfig

    class ChoosesItsEps(RMSNorm):
        def forward(self, x):
            eps = 1e-3 if getattr(self.config, name) == value else 1e-6
            return x * paddle.rsqrt((x * x).mean(-1, keepdim=True) + eps) * self.weight

    config = LlamaConfig(hidden_size=32, num_attention_heads=4)
    setattr(config, name, value)
    norm, x = ChoosesItsEps(config), paddle.linspace(-0.02, 0.02, 32)[None]
    expected = norm(x).numpy()
    pf.patch(norm, verbose=False)
    tiny.assert_close(norm(x).numpy(), expected)


def gradients(model):
    model.train()
    ids = paddle.arange(3, 17).reshape([2, 7])
    model(ids, labels=ids)[0].backward()
    return {name: x.grad.numpy() for name, x in model.named_parameters() if x.grad is not None}


@pytest.mark.integration
@pytest.mark.parametrize("name", ["MLP", "LLamaAttention", "apply_rotary_pos_emb"])
def test_known_code_is_frozen_by_a_decorator(name, monkeypatch):
    stock, model = build(tiny.formers_llama), build(tiny.formers_llama)
    owner = type(model.model.layers[0].mlp) if name == "MLP" else getattr(import_module(LLAMA), name)
    owner, name = (owner, "forward") if isinstance(owner, type) else (import_module(LLAMA), name)
    monkeypatch.setattr(owner, name, paddle.no_grad()(getattr(owner, name)))
    found, expected = gradients(patched(model)), gradients(stock)
    assert found.keys() == expected.keys() < dict(model.named_parameters()).keys()
    for name in found:
        assert_close(found[name], expected[name])


def test_one_of_paddles_layers_is_frozen_by_a_decorator(monkeypatch):
    monkeypatch.setattr(paddle.nn.LayerNorm, "forward", paddle.no_grad()(paddle.nn.LayerNorm.forward))
    block = patched(Block())
    block(rows())[0].sum().backward()
    assert block.norm1.weight.grad is None and block.mlp.fc1.weight.grad is not None


@pytest.mark.integration
@pytest.mark.parametrize("array", [paddle.to_tensor, np.array])
def test_a_setting_of_known_code_is_an_array_that_is_written_to(array):
    def answer(change):
        attention = (model := build(tiny.formers_llama)).model.layers[0].self_attn
        attention.scaling = array([attention.scaling], "float32")
        change(model)
        attention.scaling[0] = 1.0
        return logits(model, prompts(tiny.formers_llama))

    assert_close(answer(patched), answer(lambda _: None))


def test_a_users_module_with_the_name_of_one_of_pythons_is_not_trusted(tmp_path):
    exec("def clip(x): ...", scope := {"__name__": "trace", "__file__": str(tmp_path / "trace.py")})
    assert not is_frameworks(scope["clip"])
    assert all(map(is_frameworks, (ast.parse, ast.NodeVisitor, math.cos, len)))
