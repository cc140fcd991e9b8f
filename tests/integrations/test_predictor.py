"""`patch` on what users hold: a predictor or a pipeline, loaded from a folder of tiny weights."""

import copy
import itertools
import threading
import warnings
from types import SimpleNamespace

import numpy as np
import paddle
import pytest
from paddle.base import core

import paddle_fusion as pf
from tests.integrations import tiny
from tests.integrations.predictors import OPTIONS, PAGE, paddleocr, pipeline, predictor, read_with
from tools.benchmarks.ocr_page.reader import Layout

pytestmark = pytest.mark.integration


@pytest.mark.parametrize("load", [predictor, pipeline, paddleocr])
def test_the_model_inside_is_found_patched_and_restored(load, folder):
    held, read = load(folder)
    stock = read()
    assert stock

    report = pf.patch(held)
    assert sum(path.endswith("infer.model.layers.1.self_attn") for path in report.replaced) == 1
    assert read() == stock
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert read(repetition_penalty=5.0) != stock
    assert not [x for x in caught if "repetition_penalty" in str(x.message)]
    assert read() == stock

    pf.unpatch(held)
    with pytest.warns(UserWarning, match="repetition_penalty"):
        assert read(repetition_penalty=5.0) == stock


@pytest.mark.parametrize("load", [predictor, pipeline, paddleocr])
def test_the_callers_backend_reaches_the_model(load, folder):
    held, read = load(folder)
    pf.patch(held, "bfloat16")
    with pf.use_backend("paddle"), pf.record_backends() as served:
        assert read()
    assert {"attention", "layer_norm", "rms_norm"} <= {operator for operator, _ in served}
    assert {backend for _, backend in served} == {"paddle"}


def test_the_thread_count_outlasts_a_reset(folder, set_threads, monkeypatch):
    held, read = pipeline(folder)
    pf.patch(held)
    set_threads(2)
    counts = []
    monkeypatch.setattr(core, "set_num_threads", lambda n: counts.append((n, threading.current_thread())))
    read()
    assert [n for n, thread in counts if thread is not threading.main_thread()] == [2]


CROPS = [
    {"image": np.random.default_rng(i).integers(0, 256, [28 * (1 + i % 3), 28 * (1 + i % 4), 3], "uint8")}
    | {"query": "OCR:" + "abc" * (i % 2)}
    for i in range(7)
]


def texts(held, crops=CROPS, **options):
    return [x["result"] for x in held.predict(crops, **OPTIONS | options)]


@pytest.mark.parametrize("skip_special_tokens", [True, False])
@pytest.mark.parametrize("max_pixels", [28 * 28 * 8, 28 * 28 * 200], ids=["packed", "alone"])
def test_crops_are_read_together_and_as_in_stock(folder, backend, skip_special_tokens, max_pixels):
    held, _ = predictor(folder)
    options = {
        "skip_special_tokens": skip_special_tokens,
        "min_pixels": max_pixels // 2,
        "max_pixels": max_pixels,
    }
    first = held.infer.generate(
        held.processor.preprocess(CROPS[:1], max_pixels // 2, max_pixels), max_new_tokens=3
    )
    held.infer.generation_config.eos_token_id = held.infer.config.eos_token_id = first[0][0, -1].item()
    stock = list(held.predict(CROPS, **OPTIONS | options))
    pf.patch(held)
    with tiny.engine_steps() as steps:
        found = list(held.predict(CROPS, **OPTIONS | options))
    assert [(type(x), list(x), x["query"], x["result"]) for x in found] == [
        (type(x), list(x), x["query"], x["result"]) for x in stock
    ]
    assert all(x["image"] is y["image"] for x, y in zip(found, stock, strict=True))
    assert 0 < len(steps) <= OPTIONS["max_new_tokens"] + 3


def test_any_batch_size_gives_the_same_text_and_unpatch_restores_it(folder):
    held, _ = predictor(folder)
    pf.patch(held, compute_dtype="int8")
    expected, counts = texts(held), []
    for size in (1, 3, 100):
        with tiny.engine_steps() as steps:
            assert texts(held, batch_size=size) == expected
        counts.append(max(steps))
    assert counts == [1, 3, len(CROPS)]
    assert held.process(CROPS, **OPTIONS)["result"] == expected
    pf.unpatch(held)
    assert held.batch_sampler.batch_size == 1


@pytest.mark.parametrize("hooked", [False, True])
def test_the_sampling_options_are_obeyed(folder, hooked):
    held, _ = predictor(folder)
    pf.patch(held)
    if hooked:
        held.infer.register_forward_pre_hook(lambda *_: None)
    greedy, draws = texts(held), []
    for seed in (0, 0, 1):
        paddle.seed(seed)
        draws.append(texts(held, temperature=3.0))
    assert greedy != draws[0] == draws[1] != draws[2]
    assert texts(held, temperature=3.0, top_p=1e-6) == texts(held, temperature=0, top_p=0.5) == greedy
    for name, value in {"temperature": -1, "top_p": 2, "repetition_penalty": 0}.items():
        with pytest.raises(ValueError, match=name):
            texts(held, **{name: value})


@pytest.mark.parametrize(
    "bad",
    [
        {"image": np.zeros([28, 9000, 3], "uint8")},
        {"image": "no such file.png"},
        {"query": "<|IMAGE_PLACEHOLDER|>"},
    ],
    ids=["thin", "missing", "placeholder"],
)
def test_a_bad_crop_fails_as_in_stock(folder, bad):
    held, _ = predictor(folder)

    def outcome():
        found = []
        with pytest.raises(Exception, match=r"\w") as error:
            for result in held.predict([*CROPS[:3], CROPS[3] | bad, *CROPS[4:]], **OPTIONS):
                found.append(result["result"])
        return found, error.type, str(error.value), texts(held)

    stock = outcome()
    pf.patch(held)
    assert outcome() == stock and len(stock[0]) == 3


def test_our_own_error_is_raised(folder, monkeypatch):
    from paddle_fusion.integrations.paddlex import crops

    held, _ = predictor(folder)
    pf.patch(held)
    pack = crops._prompts_of_pack
    monkeypatch.setattr(crops, "_prompts_of_pack", lambda *x: pack(*x) if len(x[2]) == 1 else 1 / 0)
    with pytest.raises(ZeroDivisionError):
        texts(held)


@pytest.mark.parametrize("after_patching", [False, True])
@pytest.mark.parametrize("part", ["process", "generate", "tower"])
def test_code_that_is_not_known_sees_one_crop_at_a_time(folder, part, after_patching, monkeypatch):
    held, _ = predictor(folder)
    owner, name, changed = {
        "process": (held._predictor, "process", lambda x: x | {"result": [x["result"][0][::-1]]}),
        "generate": (held.infer, "generate", lambda x: (x[0][:, ::2], x[1])),
        "tower": (held.infer.visual.vision_model.embeddings, "forward", lambda x: x - 9 * x.mean(1)),
    }[part]
    plain, method = texts(held), getattr(type(owner), name)
    with monkeypatch.context() as context:
        context.setattr(type(owner), name, lambda *a, **k: changed(method(*a, **k)))
        stock = texts(held)
    if after_patching:
        pf.patch(held)
    monkeypatch.setattr(type(owner), name, lambda *a, **k: changed(method(*a, **k)))
    if not after_patching:
        pf.patch(held)
    assert texts(held) == stock != plain
    assert part == "process" or texts(held, repetition_penalty=5.0) != stock


def test_a_shallow_copy_of_a_predictor_reads_crops_of_any_size(folder):
    held, _ = predictor(folder)
    stock = texts(held)
    assert [x["result"] for x in copy.copy(tiny.patched(held)._predictor)(CROPS, **OPTIONS)] == stock


def test_your_own_loop_over_the_sampler_gets_one_crop_at_a_time(folder):
    held, _ = predictor(folder)
    stock, core = texts(held), held._predictor
    pf.patch(held)
    core.apply = lambda input, **options: (
        {"result": text}
        for batch in core.batch_sampler(input)
        for text in core.process(batch, **options)["result"]
    )
    assert texts(held) == stock


def remembering_the_query(core):
    preprocess, postprocess, queries = core.processor.preprocess, core.processor.postprocess, []
    core.processor.preprocess = lambda data, **k: queries.append(data[0]["query"]) or preprocess(data, **k)
    core.processor.postprocess = lambda x, **k: [f"{len(queries)} {x[1].item():.2f}" + postprocess(x, **k)[0]]


def with_more_fields(core):
    fields = core._format_result_dict
    core._format_result_dict = lambda *arguments: fields(*arguments) | {"model": "v1", "count": 3}


@pytest.mark.parametrize("change", [remembering_the_query, with_more_fields])
def test_your_own_steps_round_the_model_run_in_their_order(folder, change):
    def results(held):
        change(held._predictor)
        return [{k: v for k, v in x.items() if k != "image"} for x in held.predict(CROPS, **OPTIONS)]

    assert results(tiny.patched(predictor(folder)[0])) == results(predictor(folder)[0])


@pytest.mark.parametrize("name", ["process", "apply", "predict"])
def test_your_code_in_a_pipeline_gets_only_paddlexs_options(folder, name):
    def options_seen(held):
        core, seen = held._pipeline.vl_rec_model, []
        method = getattr(core, name)
        setattr(core, name, lambda data, **options: seen.append(sorted(options)) or method(data, **options))
        read_with(held)
        return seen

    assert options_seen(tiny.patched(pipeline(folder)[0])) == options_seen(pipeline(folder)[0]) != []


@pytest.fixture
def slow_queue(monkeypatch):
    """PaddleX gathers pages for 0.5 s. With a clock that runs backwards it waits for them, however slow."""
    clock = SimpleNamespace(time=itertools.count(0, -10).__next__)
    monkeypatch.setattr("paddlex.inference.pipelines.paddleocr_vl.pipeline.time", clock)


def with_layout(held, pages_at_once):
    layout = held.paddlex_pipeline._pipeline.layout_det_model = Layout(3)
    layout.batch_sampler = SimpleNamespace(batch_size=pages_at_once)
    return [layout.page, layout.page[::-1].copy(), 255 - layout.page]


@pytest.mark.parametrize("pages_at_once", [1, 8])
def test_the_pages_that_paddlex_groups_share_the_engine(folder, slow_queue, pages_at_once):
    """Other groups would give other results: a table drops the figure in its place from all their pages."""
    held, _ = paddleocr(folder)
    pages, inner, groups = with_layout(held, pages_at_once), held.paddlex_pipeline._pipeline, []
    parse = inner.get_layout_parsing_results
    inner.get_layout_parsing_results = lambda images, **k: groups.append(len(images)) or parse(images, **k)

    def read():
        groups.clear()
        results = held.predict(pages, use_layout_detection=True, merge_layout_blocks=False, **OPTIONS)
        return [[(x.bbox, x.content) for x in page["parsing_res_list"]] for page in results], list(groups)

    stock = read()
    pf.patch(held)
    with tiny.engine_steps() as steps:
        assert read() == stock
    assert groups == {1: [1, 1, 1], 8: [3]}[pages_at_once]
    assert 0 < len(steps) <= len(groups) * OPTIONS["max_new_tokens"] and len(stock[0][2]) == 3


def test_the_pages_before_a_broken_file_are_not_lost(folder, slow_queue, tmp_path):
    from PIL import Image

    Image.fromarray(PAGE).save(good := tmp_path / "good.png")
    (broken := tmp_path / "broken.png").write_bytes(b"cut short")
    held, found = tiny.patched(pipeline(folder)[0]), []
    with pytest.raises(RuntimeError, match="worker"):
        found.extend(held.predict([str(good)] * 3 + [str(broken)], **OPTIONS))
    assert len(found) == 3


def test_a_pipeline_on_several_devices_has_an_engine_on_each(folder):
    from paddlex.inference.pipelines._parallel import MultiDeviceSimpleInferenceExecutor

    (held, _), (second, _) = pipeline(folder), pipeline(folder)
    held._pipelines, held._multi_device_inference = [held._pipeline, second._pipeline], True
    for inner in held._pipelines:
        inner.batch_sampler.batch_size = 3
    held._executor = MultiDeviceSimpleInferenceExecutor(held._pipelines, held._create_batch_sampler(3))

    def read():
        pages = held.predict([x["image"] for x in CROPS[:6]], **OPTIONS)
        return [page["parsing_res_list"][0].content for page in pages]

    stock = read()
    assert sum("on the engine" in text for text in pf.patch(held).replaced.values()) == 2
    with tiny.engine_steps() as steps:
        assert read() == stock
    assert max(steps) == 3 and len(steps) <= 2 * OPTIONS["max_new_tokens"]


def as_when_stock(folder, job):
    stock, ours = (job(prepare(predictor(folder)[0])) for prepare in (lambda x: x, tiny.patched))
    assert ours == stock
    return ours


def test_a_replaced_get_logits_processor_is_called_once_for_each_crop(folder):
    def job(held):
        build, tokens = held.infer.get_logits_processor, iter(range(400, 500))

        def forcing_the_next_token(*args, **kwargs):
            processors, token = build(*args, **kwargs), paddle.to_tensor([next(tokens)])
            processors.append(lambda _, x: x + 100 * paddle.nn.functional.one_hot(token, x.shape[1]))
            return processors

        held.infer.get_logits_processor = forcing_the_next_token
        return texts(held, CROPS[:3], max_new_tokens=1), next(tokens)

    assert as_when_stock(folder, job)[1] == 403


def test_crops_that_are_appended_between_results_are_read(folder):
    def job(held):
        queue, found = CROPS[:2], []
        for result in held.predict(queue, **OPTIONS | {"max_new_tokens": 2}):
            found.append(result["result"])
            queue += CROPS[len(queue) : 4][:1]
        return found

    assert len(as_when_stock(folder, job)) == 4


@pytest.mark.parametrize(
    "edit",
    [list.pop, lambda x: x.pop(2), lambda x: x.insert(1, CROPS[5]), lambda x: x[2].update(query="Table:")],
    ids=["last removed", "removed", "inserted", "query"],
)
def test_a_list_that_is_edited_between_results(folder, edit):
    def job(held):
        queue, found = [dict(crop) for crop in CROPS[:4]], []
        for result in held.predict(queue, **OPTIONS | {"max_new_tokens": 4}):
            found.append((result["query"], result["result"]))
            if len(found) == 1:
                edit(queue)
        return found

    assert len(as_when_stock(folder, job)) >= 3


@pytest.mark.parametrize("holder", ["array", "PIL", "file", "file URL"])
def test_an_image_that_is_refilled_between_results(folder, tmp_path, holder):
    from PIL import Image

    frames = [Image.new("RGB", (56, 56), colour) for colour in ("black", "white", "red")]
    array, image, path = np.array(frames[0]), frames[0].copy(), tmp_path / "frame.png"
    source = {"array": array, "PIL": image, "file": str(path), "file URL": f"file://{path}"}[holder]

    def fill(frame):
        array[:] = frame
        image.paste(frame)
        frame.save(path)

    def job(held):
        results, found = held.predict([{"image": source, "query": "OCR:"}] * 3, **OPTIONS), []
        for frame in frames:
            fill(frame)
            found.append(next(results)["result"])
        return found

    assert len(set(as_when_stock(folder, job))) > 1


@pytest.mark.parametrize("after_patching", [False, True])
def test_your_own_sampler_reads_its_input_once(folder, after_patching):
    held, _ = predictor(folder)
    stock = texts(held)
    if after_patching:
        pf.patch(held)
    held.batch_sampler.sample = lambda inputs: ([item] for item in inputs)
    if not after_patching:
        assert any("sample is not PaddleX's own" in text for text in pf.patch(held).replaced.values())
    assert texts(held, iter(CROPS)) == stock


def test_an_input_that_has_a_result_is_still_read(folder):
    found = as_when_stock(folder, lambda held: texts(held, [CROPS[0] | {"result": "old"}], max_new_tokens=2))
    assert found[-1] != "old"


def hook_the_head(model):
    model.lm_head.register_forward_post_hook(lambda _, inputs, y: -y)


def replace_a_weight(model):
    linear = model.model.layers[0].mlp.down_proj
    linear.weight = type(linear.weight).from_tensor(-30 * linear.weight.detach())


@paddle.no_grad()
def scale_a_weight(model):
    model.model.layers[0].mlp.down_proj.weight.scale_(-30)


@pytest.mark.parametrize("change", [hook_the_head, replace_a_weight, scale_a_weight])
def test_a_decoder_that_is_changed_between_results(folder, change):
    def read(patch, change):
        held = predictor(folder)[0]
        if patch:
            pf.patch(held, verbose=False)
        results = held.predict(CROPS[:3], **OPTIONS)
        first = next(results)
        change(held.infer)
        return [x["result"] for x in (first, *results)]

    assert read(False, lambda _: None) != read(False, change) == read(True, change)


def test_crops_stay_together_on_packed_weights(folder):
    held = predictor(folder)[0]
    pf.patch(held, "bfloat16", verbose=False)
    with tiny.engine_steps() as steps:
        texts(held)
    assert 0 < len(steps) < 2 * OPTIONS["max_new_tokens"]


def hook_a_block_of_the_tower(held, _):
    block = held.infer.visual.vision_model.encoder.layers[0]
    block.register_forward_post_hook(lambda _, inputs, y: (-y[0], *y[1:]))


def replace_the_model(held, folder):
    held._predictor.infer = predictor(folder)[0].infer
    hook_the_head(held.infer)


@pytest.mark.parametrize("change", [hook_a_block_of_the_tower, replace_the_model])
def test_a_change_between_results_reaches_the_crops_that_are_not_read_yet(folder, change, monkeypatch):
    def last(patch, change):
        held = predictor(folder)[0]
        if patch:
            pf.patch(held, verbose=False)
        results = held.predict([CROPS[0]] * 24, **OPTIONS | {"max_new_tokens": 3, "batch_size": 1 + patch})
        next(results)
        change(held, folder)
        return list(results)[-1]["result"]

    monkeypatch.setattr("paddle_fusion.integrations.paddlex.crops.patches_in_a_pack", lambda: 64)
    assert last(False, lambda *_: None) != last(False, change) == last(True, change)
