"""PaddleX's own PaddleOCR-VL, patched on the device."""

import numpy as np
import paddle
import pytest

import paddle_fusion as pf
from paddle_fusion.engine.step import Stepper
from paddle_fusion.integrations.generation import path
from paddle_fusion.integrations.generation.search import Search
from tests.backends.on_device.contract import ATTENTION, VENDOR
from tests.integrations import tiny
from tools.simulated_device.traffic import Traffic, paused, recorded

pytestmark = pytest.mark.integration
ROWS = (((4, 6),), ((2, 4), (4, 4)))


@pytest.fixture(autouse=True)
def paddlex_on_the_device(monkeypatch, on_cpu, simulated):
    """PaddleX knows no stand-in's name, and numbers positions through views, which the simulator lacks."""
    monkeypatch.setattr(tiny._paddlex("paddleocr_vl._config"), "parse_device", lambda _: ("cpu", None))
    model = tiny._paddlex("paddleocr_vl").PaddleOCRVLForConditionalGeneration
    get_rope_index = model.get_rope_index

    def on_host(self, *arguments):
        place = arguments[0].place
        with paused(), on_cpu(), paddle.base.framework.flag_guard("FLAGS_use_stride_kernel", True):
            results = get_rope_index(self, *(x if x is None else x.cpu() for x in arguments))
            return [paddle.Tensor(x.numpy(), place) for x in results]

    monkeypatch.setattr(model, "get_rope_index", on_host)
    monkeypatch.setattr(path, "LIVE", (*path.LIVE, "get_rope_index"))  # it gives the known code's positions


@pytest.fixture
def float16(simulated):
    if simulated == "intel_hpu":
        pytest.skip("the stock model needs a float16 silu, which the device lacks")


@pytest.fixture
def formers_cache(simulated):
    if simulated == "npu":
        pytest.skip("PaddleFormers' NPU mask joins bool and int32 tensors once there is a cache")


def generated(model):
    tiny.never_stop(model)
    return model.generate(tiny.prompts(tiny.ocr_vl, ROWS), max_new_tokens=4)[0].tolist()


def test_it_generates_the_cpus_tokens_with_no_fallback(on_cpu, monkeypatch):
    with on_cpu():  # the stock model takes no batch
        expected = generated(tiny.patched(tiny.build(tiny.ocr_vl)))
    model = tiny.patched(tiny.build(tiny.ocr_vl))
    assert generated(model) == expected  # the trials have now run
    steps, run = [], Stepper.run

    def recorded_step(stepper, counts):
        with recorded() as traffic:
            answered = run(stepper, counts)
        steps.append((len(counts), traffic))
        return answered

    monkeypatch.setattr(Stepper, "run", recorded_step)
    generated(model)
    assert steps == [(2, Traffic(reads=1))] * 4


def test_the_devices_fused_norm_and_attention_still_serve(simulated):
    """The stock model calls a fused RMSNorm on MetaX, and fused vision attention on Iluvatar."""
    if simulated not in VENDOR:
        pytest.skip("it has no fused kernels")
    model = tiny.patched(tiny.build(tiny.ocr_vl))
    with pf.record_backends() as served:
        tiny.logits(model, tiny.prompts(tiny.ocr_vl))
    attends = next((k.backend for k in ATTENTION[simulated] if "float32" in k.dtypes), "paddle")
    assert {backend for name, backend in served if "rms_norm" in name} == {VENDOR[simulated]}
    assert {backend for name, backend in served if name.startswith("attention")} == {attends}


def test_auto_cast_sends_generate_to_the_librarys_loop(simulated, monkeypatch):
    model, inputs = tiny.patched(tiny.build(tiny.qwen2)), tiny.prompts(tiny.qwen2)
    monkeypatch.setattr(Search, "in_the_librarys_loop", lambda *_: "the loop")
    assert model.generate(**inputs, max_new_tokens=1) != "the loop"
    with paddle.amp.auto_cast():
        assert model.generate(**inputs, max_new_tokens=1) == "the loop"


def test_the_towers_activation_is_the_configs():
    replaced = pf.patch(tiny.build(tiny.ocr_vl), verbose=False).replaced
    assert replaced["visual.vision_model.encoder.layers.0.mlp"].startswith("gelu_tanh")


def test_known_code_stays_fused_under_o2(simulated):
    norm = tiny.patched(paddle.amp.decorate(tiny.build(tiny.qwen2), level="O2")).qwen2.norm
    with paddle.amp.auto_cast(level="O2"), pf.record_backends() as served:
        norm(paddle.ones([1, 2, 64], "float16"))
    assert [operator for operator, _ in served] == ["rms_norm"]


def test_generate_with_the_head_on_the_cpu(simulated):
    model, inputs = tiny.build(tiny.qwen2), tiny.prompts(tiny.qwen2)
    model.lm_head.to(device="cpu")
    expected = model.generate(**inputs, max_new_tokens=3)[0].tolist()
    assert tiny.patched(model).generate(**inputs, max_new_tokens=3)[0].tolist() == expected


def test_a_cache_that_was_moved_to_the_cpu(formers_cache):
    def step(model):
        ids = tiny.prompts(tiny.formers_llama)["input_ids"]
        cache = model(ids, use_cache=True, return_dict=True).past_key_values
        for entry in cache.layers:
            entry.keys, entry.values = entry.keys.cpu(), entry.values.cpu()
        return tiny.logits(model, {"input_ids": ids[:, :1]}, past_key_values=cache, use_cache=True)

    model = tiny.build(tiny.formers_llama)
    expected = step(model)
    tiny.assert_close(step(tiny.patched(model)), expected)


def test_row_indices_on_the_cpu(simulated):
    model, ids = tiny.build(tiny.formers_llama), tiny.prompts(tiny.formers_llama)["input_ids"]
    ends = paddle.to_tensor([4] * 4 + [ids.shape[1]] * (ids.shape[1] - 4), "int32").reshape([1, 1, -1, 1])
    inputs = {"input_ids": ids, "attn_mask_startend_row_indices": ends.cpu()}
    expected = tiny.logits(model, inputs)
    tiny.assert_close(tiny.logits(tiny.patched(model), inputs), expected)


def test_float32_tables_promote_the_cache_under_o2(float16):
    def keys(model):
        with paddle.no_grad(), paddle.amp.auto_cast(level="O2"):
            result = model(**tiny.prompts(tiny.formers_phi3), use_cache=True, return_dict=True)
        return [entry.keys.dtype for entry in result.past_key_values.layers]

    model = paddle.amp.decorate(
        tiny.build(tiny.formers_phi3), level="O2", excluded_layers=[paddle.nn.Embedding]
    )
    assert keys(model) == keys(tiny.patched(model)) == [paddle.float32] * 2


@pytest.mark.parametrize(
    ("family", "path"),
    [(tiny.qwen2, "qwen2.layers.1.self_attn.o_proj"), (tiny.formers_llama, "model.layers.1.mlp.down_proj")],
)
def test_a_float32_projection_in_a_float16_model_does_not_overflow(family, path, float16, monkeypatch):
    model = tiny.build(family)
    model.to(dtype="float16")
    layers = dict(model.named_sublayers())
    projection, parent = layers[path], layers[path.rpartition(".")[0]]
    projection.to(dtype="float32")
    projection.bias = paddle.create_parameter([64], "float32")
    projection.bias.set_value(np.full(64, 1e5, "float32"))
    positions = [paddle.arange(3)[None]] if family is tiny.qwen2 else []

    def output():
        with paddle.no_grad():
            return paddle.utils.flatten(parent(paddle.ones([1, 3, 64], "float16"), *positions))[0].numpy()

    expected = output()
    tiny.patched(model)
    tiny.assert_close(output(), expected)
    monkeypatch.setattr(Search, "in_the_librarys_loop", lambda *_: "the loop")
    assert model.generate(**tiny.prompts(family), max_new_tokens=1) == "the loop"


def test_a_model_on_the_cpu_generates_beside_the_default_device(simulated):
    model = tiny.build(tiny.formers_ocr_vl)
    model.to(device="cpu")
    inputs = {name: x.cpu() for name, x in tiny.prompts(tiny.formers_ocr_vl).items()}
    expected = model.generate(**inputs, max_new_tokens=3)[0].tolist()
    assert tiny.patched(model).generate(**inputs, max_new_tokens=3)[0].tolist() == expected


def test_a_float64_model_on_the_cpu_generates(formers_cache):
    model, ids = tiny.build(tiny.formers_llama), paddle.to_tensor([[9, 10, 11, 12]]).cpu()
    model.to(device="cpu", dtype="float64")
    expected = model.generate(ids, max_new_tokens=3)[0].tolist()
    assert tiny.patched(model).generate(ids, max_new_tokens=3)[0].tolist() == expected
