"""PaddleOCR-VL, against Transformers' and PaddleX's classes, on folders with the published names."""

import json
import shutil

import numpy as np
import paddle
import pytest
from PIL import Image

import paddle_fusion as pf
from paddle_fusion import documents
from paddle_fusion.engine import Engine
from paddle_fusion.models.vlm import ImageOptions, Message
from tools import paddleocr_vl_folder as folders

LEAST, MOST = 28 * 28 * 4, 28 * 28 * 130
LIMITS = {"min_pixels": LEAST, "max_pixels": MOST}
# Width and height: grown, kept, with sides at a tie, with a thin side, and shrunk.
SIZES = [(30, 40), (200, 90), (70, 98), (300, 11), (9, 120), (700, 420)]
each_release = pytest.mark.parametrize("release", [folders.V1, folders.V1_6], ids=["1.0", "1.6"])


def noise(width, height):
    return Image.fromarray(np.random.default_rng(width).integers(0, 256, [height, width, 3], "uint8"))


def ours(model, messages, **limits):
    """Pixels as patches, ids, positions and logits."""
    request, tiles = model.prepare(messages, ImageOptions(**limits))
    logits = Engine(model.spec, model.weights).logits(model.with_embeddings(request, tiles))
    patches = [
        x.reshape(3, -1, 14, x.shape[2] // 14, 14).transpose(1, 3, 0, 2, 4).reshape(-1, 3, 14, 14)
        for x in map(model.processor.pixels, tiles)
    ]
    return np.concatenate(patches), request.ids, request.position_ids, logits


def assert_same(found, pixels, ids, positions, logits):
    np.testing.assert_allclose(found[0], np.reshape(pixels, found[0].shape), atol=1e-6)
    assert found[1] == ids[0].tolist() and found[2].tolist() == positions[:, 0].tolist()
    assert np.abs(found[3] - logits[0]).max() <= 1e-4 * np.abs(logits).max()


def typed(part):
    return {"type": "text", "text": part} if isinstance(part, str) else {"type": "image"}


@each_release
def test_it_computes_what_transformers_does(tmp_path, release):
    torch = pytest.importorskip("torch")
    transformers = pytest.importorskip("transformers", minversion="5.20")
    folder = folders.write(tmp_path, release=release)
    model, theirs = pf.models.load(folder), transformers.PaddleOCRVLForConditionalGeneration
    theirs = theirs.from_pretrained(folder, dtype=torch.float32)
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(
        folder, extra_special_tokens={"image_token": "<|IMAGE_PLACEHOLDER|>"}
    )
    images = transformers.PaddleOCRVLImageProcessorPil.from_pretrained(folder)
    template = (folder / "chat_template.jinja").read_text()
    processor = transformers.PaddleOCRVLProcessor(images, tokenizer, chat_template=template)
    conversation = [
        Message("system", ["Be brief"]),
        Message("user", [noise(60, 120), noise(150, 60), "OCR:"]),
        Message("assistant", ["a b"]),
        Message("user", [noise(90, 90), "Table Recognition:"]),
    ]
    cases = [([Message("user", [noise(*size), "OCR:"])], LIMITS) for size in SIZES]
    for messages, limits in [*cases, (conversation, LIMITS), (cases[1][0], {})]:
        turns = [{"role": role, "content": list(map(typed, parts))} for role, parts in messages]
        inputs = processor(
            text=processor.apply_chat_template(turns, add_generation_prompt=True),
            images=[x for _, parts in messages for x in parts if not isinstance(x, str)],
            return_tensors="pt",
            **{"size": {"shortest_edge": LEAST, "longest_edge": MOST}} if limits else {},
        )
        with torch.no_grad():
            logits = theirs(**inputs).logits.numpy()
        given = {name: inputs[name] for name in ("input_ids", "mm_token_type_ids", "image_grid_thw")}
        positions, _ = theirs.model.get_rope_index(**given)
        found = ours(model, messages, **limits)
        assert_same(found, inputs["pixel_values"].numpy(), inputs["input_ids"], positions, logits)

    saved = shutil.copytree(folder, tmp_path / "saved")
    theirs.save_pretrained(saved, save_original_format=False)  # with its own names, and a text_config
    images.save_pretrained(saved)
    np.testing.assert_equal(ours(pf.models.load(saved), messages), found)


@pytest.mark.integration
@each_release
def test_it_computes_what_paddlex_does(tmp_path, release):
    create_model = pytest.importorskip("paddlex").create_model
    folder = folders.write(tmp_path, release=release)
    model, predictor = pf.models.load(folder), create_model(release.name, model_dir=str(folder), device="cpu")
    for size, limits in [*((size, LIMITS) for size in SIZES), (SIZES[1], {})]:
        inputs = predictor.processor.preprocess([{"image": noise(*size), "query": "OCR:"}], **limits)
        ids, grid, pixels = inputs["input_ids"], inputs["image_grid_thw"], inputs["pixel_values"]
        positions, _ = predictor.infer.get_rope_index(ids, grid)
        with paddle.no_grad():
            logits = predictor.infer(**inputs | {"position_ids": positions}, return_dict=True).logits
        found = ours(model, [Message("user", [noise(*size), "OCR:"])], **limits)
        assert_same(found, pixels.numpy(), ids, positions, logits.numpy())


def test_an_image_is_laid_out_as_published(ocr_folder):
    request = pf.models.load(ocr_folder).request(noise(84, 56), "OCR:", min_pixels=1)
    assert request.ids[4:12] == [7, *[5] * 6, 3] and len(request.ids) == 19
    assert request.position_ids[:, 4:12].T.tolist() == [
        [4, 4, 4],
        *([5, 5 + row, 5 + column] for row in range(2) for column in range(3)),
        [8, 8, 8],
    ]


def test_paddlexs_download_of_1_0_holds_the_model_in_a_folder(ocr_folder, tmp_path):
    shutil.copytree(ocr_folder, tmp_path / "PaddleOCR-VL-0.9B")
    assert pf.models.load(tmp_path).default_prompt == "OCR:"


@pytest.mark.parametrize(
    ("size", "options", "message"),
    [
        ((6000, 29), {}, "at most 200 times"),
        ((50, 50), {"split": True}, "split is True"),
        ((50, 50), {"min_pixels": 10**9}, "min_pixels is 1,000,000,000"),
    ],
)
def test_what_it_cannot_read_is_refused(ocr_folder, size, options, message):
    with pytest.raises(ValueError, match=message):
        pf.models.load(ocr_folder).request(noise(*size), "OCR:", **options)


def test_a_processor_that_disagrees_with_the_tower_is_refused(ocr_folder, tmp_path):
    path = shutil.copytree(ocr_folder, tmp_path / "model") / "preprocessor_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"merge_size": 3}))
    with pytest.raises(ValueError, match="merge_size is 3; expected 2"):
        pf.models.load(path.parent)


def test_convert_says_that_pages_need_a_layout_step(ocr_folder, tmp_path):
    pytest.importorskip("docling_core", reason="needs the extra `documents`")
    noise(50, 50).save(tmp_path / "a.png")
    with pytest.raises(ValueError, match=r"layout step.*paddleocr doc_parser"):
        list(documents.convert(tmp_path / "a.png", model=ocr_folder))
