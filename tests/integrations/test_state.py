"""What patching changes, and what it must not: other instances, checkpoints, and everything once undone."""

import copy
import pickle
import sys

import numpy as np
import paddle
import pytest

import paddle_fusion as pf
from paddle_fusion.nn.frozen import FrozenWeight
from tests.integrations import tiny
from tests.integrations.pairs import each_pair
from tests.integrations.tiny import assert_close, build, generate, logits, patched, prompts
from tests.nn.test_frozen import N, twos

pytestmark = pytest.mark.integration


def structure(model):
    return [
        (name, type(layer), sorted(vars(layer)), [(key, id(x)) for key, x in layer._parameters.items()])
        for name, layer in model.named_sublayers(include_self=True)
    ]


def definitions(model):
    """Everything in the classes of the model's layers and in their modules."""
    classes = {cls for layer in model.sublayers(include_self=True) for cls in type(layer).__mro__}
    owners = [*classes, *(sys.modules[cls.__module__] for cls in classes)]
    return {(x, name): id(value) for x in owners for name, value in vars(x).items() if name[:2] != "__"}


def calls_of(model, inputs):
    with pf.record_backends() as served:
        generate(model, inputs)
    return served


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_only_the_instance_changes(family):
    model, sibling, inputs = build(family), build(family), prompts(family)
    generate(model, inputs)
    before = definitions(model)
    assert calls_of(patched(model), inputs)
    assert not calls_of(sibling, inputs)
    assert definitions(sibling) == before


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_repeating_is_harmless_and_one_unpatch_undoes_it_all(family):
    model, inputs = build(family), prompts(family)
    _, stock = generate(model, inputs)
    before = structure(model)
    first = pf.patch(model)
    once, calls = generate(model, inputs)[1], calls_of(model, inputs)
    assert pf.patch(model) == first
    assert calls_of(model, inputs) == calls
    np.testing.assert_array_equal(generate(model, inputs)[1], once)
    for _ in range(2):
        pf.unpatch(model)
        assert structure(model) == before
    assert not calls_of(model, inputs)
    np.testing.assert_array_equal(generate(model, inputs)[1], stock)


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_unpatch_after_narrowing_leaves_only_the_rounding(family):
    model, inputs = build(family), prompts(family)
    before = {name: (x.clone(), x.stop_gradient) for name, x in model.named_parameters()}
    first = pf.patch(model, "bfloat16")
    assert pf.patch(model) == pf.patch(model, "BFloat16") == first
    pf.unpatch(model)
    assert not calls_of(model, inputs)
    after, rounded = dict(model.named_parameters()), 0
    assert list(after) == list(before)
    for name, (x, frozen) in before.items():
        assert after[name].stop_gradient == frozen
        if not np.array_equal(after[name].numpy(), x.numpy()):
            np.testing.assert_array_equal(after[name].numpy(), x.astype("bfloat16").astype("float32").numpy())
            rounded += 1
    assert rounded >= 8


@each_pair(tiny.FAMILIES, "weight_dtype", [None, "bfloat16"])
def test_checkpoints_pass_both_ways(family, weight_dtype, tmp_path):
    stock, model, inputs = build(family), patched(build(family), weight_dtype), prompts(family)
    layouts = ([(name, x.shape, x.dtype) for name, x in m.state_dict().items()] for m in (stock, model))
    assert next(layouts) == next(layouts)
    old = logits(model, inputs)

    for parameter in stock.parameters():
        parameter.set_value((parameter * 1.25).astype("bfloat16").astype("float32"))
    expected = logits(stock, inputs)
    assert np.abs(expected - old).max() > 0.01
    model.set_state_dict(stock.state_dict())
    assert_close(logits(model, inputs), expected)

    paddle.save(model.state_dict(), str(tmp_path / "model.pdparams"))
    reloaded = build(family)
    reloaded.set_state_dict(paddle.load(str(tmp_path / "model.pdparams")))
    np.testing.assert_array_equal(logits(reloaded, inputs), expected)


@pytest.mark.parametrize("weight_dtype", [None, "bfloat16"])
def test_save_pretrained(weight_dtype, tmp_path):
    model, inputs = build(tiny.formers_llama), prompts(tiny.formers_llama)
    for parameter in model.parameters():
        parameter.set_value(parameter.astype("bfloat16").astype("float32"))
    expected = logits(model, inputs)
    patched(model, weight_dtype).save_pretrained(str(tmp_path), save_checkpoint_format="")
    reloaded = type(model).from_pretrained(str(tmp_path), dtype="float32", load_checkpoint_format="")
    assert_close(logits(patched(reloaded), inputs), expected)


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_no_call_unpacks_a_weight(family, monkeypatch):
    model = patched(build(family), "int8")
    monkeypatch.setattr(FrozenWeight, "unpack", lambda weight: pytest.fail(f"{weight} was unpacked"))
    assert np.isfinite(generate(model, prompts(family))[1]).all()


def test_an_error_in_the_last_layer_leaves_the_model_as_it_was():
    model, inputs = build(tiny.ocr_vl), prompts(tiny.ocr_vl)
    model.lm_head.weight.set_value(model.lm_head.weight * 1e7)
    expected, before = logits(model, inputs), structure(model)
    with pytest.raises(ValueError, match=r"lm_head cannot be patched.*float16"):
        pf.patch(model, "float16")
    assert structure(model) == before
    np.testing.assert_array_equal(logits(model, inputs), expected)


@pytest.mark.parametrize("copy_of", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
@pytest.mark.parametrize("family", [tiny.qwen2, tiny.formers_llama])
def test_a_copy_is_patched_and_independent(family, copy_of):
    model, inputs = patched(build(family), "bfloat16"), prompts(family)
    twin, expected = copy_of(model), logits(model, inputs)
    model.set_state_dict({name: x * 2 for name, x in model.state_dict().items()})
    pf.unpatch(model)
    assert calls_of(twin, inputs)
    np.testing.assert_array_equal(logits(twin, inputs), expected)


@pytest.mark.parametrize("name", ["input_layernorm", "self_attn", "self_attn.o_proj", "mlp", "mlp.up_proj"])
@pytest.mark.parametrize("first", [True, False], ids=["hooked first", "patched first"])
def test_hooks_still_run(name, first):
    def doubled(layer, arguments, output):
        return (output[0] * 2, *output[1:]) if isinstance(output, tuple) else output * 2

    stock, model, inputs = build(tiny.docbee), build(tiny.docbee), prompts(tiny.docbee)
    for x in (stock, model if first else patched(model)):
        dict(x.named_sublayers())[f"model.layers.1.{name}"].register_forward_post_hook(doubled)
    assert_close(generate(patched(model) if first else model, inputs)[1], generate(stock, inputs)[1])


@pytest.mark.parametrize("name", ["self_attn", "mlp", "input_layernorm"])
def test_a_subclass_with_its_own_forward_is_left_alone_and_listed(name):
    model, inputs = build(tiny.docbee), prompts(tiny.docbee, (((2, 2),), ((4, 4),)))
    layer = getattr(model.model.layers[0], name)

    class Negated(type(layer)):
        def forward(self, *args, **kwargs):
            output = super().forward(*args, **kwargs)
            return (-output[0], *output[1:]) if isinstance(output, tuple) else -output

    object.__setattr__(layer, "__class__", Negated)
    _, expected = generate(model, inputs)
    report = pf.patch(model)
    assert report.left[f"model.layers.0.{name}"].startswith("Negated: ")
    assert f"model.layers.1.{name}" in report.replaced
    assert_close(generate(model, inputs)[1], expected)


def test_a_part_of_a_model_can_be_patched_or_unpatched():
    model, inputs = build(tiny.docbee), prompts(tiny.docbee, (((2, 2),), ((4, 4),)))
    _, expected = generate(model, inputs)
    patched(model.visual)
    patched(model.model.layers[0])
    assert_close(generate(model, inputs)[1], expected)
    pf.unpatch(patched(model).model.layers[1].self_attn)
    assert_close(generate(model, inputs)[1], expected)


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_the_report_leaves_nothing_of_a_known_family_unrecognised(family):
    report = pf.patch(build(family))
    outcomes = " ".join(report.replaced.values())
    for part in ("merged QKV", "in-place KV cache", "SwiGLU", "rms_norm", "on the engine"):
        assert part in outcomes
    for path in report.left:
        assert any(part in path for part in ("embed", "head", "conv")), report.left[path]


@pytest.mark.parametrize("family", [tiny.docbee, tiny.docbee2, tiny.chart2table, tiny.qwen2])
def test_the_report_points_out_a_cache_that_is_off(family):
    assert "KV cache is off" not in str(pf.patch(build(family)))
    model = family()
    model.register_forward_pre_hook(lambda *_: None)  # the engine would keep a cache all the same
    assert "KV cache is off" in str(pf.patch(model))
    assert not model.generation_config.use_cache


@pytest.mark.parametrize(
    "write",
    [
        lambda model: model.qwen2.embed_tokens.weight.set_value(twos()),
        lambda model: model.lm_head.weight.set_value(twos()),
        lambda model: model.set_state_dict(
            dict.fromkeys(["qwen2.embed_tokens.weight", "lm_head.weight"], twos())
        ),
    ],
)
def test_a_tied_embedding_and_its_head_are_one_packed_weight(write):
    model = build(tiny.qwen2, tie_word_embeddings=True, vocab_size=N, hidden_size=N)
    embedding, ids = model.qwen2.embed_tokens, paddle.arange(N)
    table = embedding(ids).numpy()
    assert "int8 weights" in pf.patch(model, "int8").replaced["lm_head"]
    np.testing.assert_array_equal(embedding(ids).numpy(), table)
    write(model)
    assert_close(model.lm_head(paddle.ones([1, N])).numpy(), np.full([1, N], 2 * N))
    assert embedding(ids).tolist() == twos().tolist()
    pf.unpatch(model.lm_head)
    with pytest.raises(RuntimeError, match="unpatch on the whole model"):
        embedding(ids)
    pf.unpatch(model)
    assert embedding.weight is model.lm_head.weight and embedding.weight.tolist() == twos().tolist()


def test_each_layer_keeps_its_own_rotary_tables():
    model, inputs = build(tiny.qwen2), prompts(tiny.qwen2)
    attention = model.qwen2.layers[1].self_attn
    attention.rotary_emb = type(attention.rotary_emb)(attention.head_dim, base=100)
    expected = logits(model, inputs)
    assert_close(logits(patched(model), inputs), expected)


@pytest.mark.parametrize(("family", "other"), [("qwen2", "paddleformers"), ("formers_llama", "paddlex")])
def test_only_the_models_own_library_is_imported(family, other, run_python):
    script = f"from tests.integrations.tiny import *; patched({family}()); exit({other!r} in sys.modules)"
    run_python("-c", script)


def _ban_the_first_expert(layer, inputs, logits):
    logits = logits.clone()
    logits[:, 0] = -1e9
    return logits


@pytest.mark.parametrize(
    ("ending", "hook"),
    [("mlp.gate", _ban_the_first_expert), ("down_proj", lambda layer, inputs, y: y / (1 + y.abs().max()))],
    ids=["router", "experts"],
)
def test_a_hook_in_a_mixture_sees_the_rows_that_it_would_in_stock(ending, hook):
    def logits(model):
        hooked = [layer for name, layer in model.named_sublayers() if name.endswith(ending)]
        assert [layer.register_forward_post_hook(hook) for layer in hooked]
        with paddle.no_grad():
            return model(paddle.arange(10, 24).reshape([2, 7]), return_dict=True).logits.numpy()

    family = tiny.formers_qwen3_moe
    tiny.assert_close(logits(tiny.patched(tiny.build(family))), logits(tiny.build(family)))


@paddle.no_grad()
def test_a_returned_cache_takes_an_indexed_write():
    """As a beam search does, to fork a row."""
    model = patched(build(tiny.qwen2))
    ids = paddle.to_tensor(np.random.default_rng(0).integers(10, 128, (3, 5)))
    for x in model(input_ids=ids, use_cache=True, return_dict=True).past_key_values[0]:
        expected = x.numpy()[[1, 1, 1]]
        x[paddle.to_tensor([0, 2])] = x[paddle.to_tensor([1, 1])]
        np.testing.assert_array_equal(x.numpy(), expected)
