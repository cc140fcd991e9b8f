"""Token ids and pixels, with Transformers' processor as the oracle."""

import numpy as np
import pytest
from PIL import Image

from paddle_fusion.models.folder import model_folder
from paddle_fusion.models.smolvlm import DEFAULT_MODEL
from paddle_fusion.models.smolvlm.config import read_config
from paddle_fusion.models.smolvlm.processor import Processor

GRANITE = "ibm-granite/granite-docling-258M"
PROMPTS = ["What is this?", "", " Ça coûte 1234,50 €\n\n中文 🐈 ", "{{ 7 * 7 }} {% raw %} {0} \\1"]


def processor_of(folder):
    return Processor(folder, read_config(folder))


def assert_as_transformers(folder, sizes, prompts=PROMPTS):
    transformers = pytest.importorskip("transformers", reason="needs the extra `examples`")
    ours, theirs = processor_of(folder), transformers.AutoProcessor.from_pretrained(folder, backend="pil")

    def turn(*content):
        return theirs.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)

    random = np.random.default_rng(0)
    for index, (width, height) in enumerate(sizes):
        image = Image.fromarray(random.integers(0, 256, (height, width, 3), "uint8"))
        prompt, split = prompts[index % len(prompts)], [None, True, False][index % 3]
        ids, tiles = ours(image, prompt, split)
        options = {} if split is None else {"do_image_splitting": split}
        text = turn({"type": "image"}, {"type": "text", "text": prompt})
        expected = theirs(text=text, images=[image], return_tensors="np", **options)
        assert ids == expected["input_ids"][0].tolist(), (width, height, prompt)
        pixels = np.stack([ours.tiler.pixels(tile) for tile in tiles])
        np.testing.assert_allclose(
            pixels, expected["pixel_values"][0], atol=1e-6, err_msg=f"{width} x {height}"
        )
    for prompt in prompts:
        assert ours.chat.encode(prompt) == theirs(text=turn({"type": "text", "text": prompt}))["input_ids"][0]


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {
            "size": {"longest_edge": 115},
            "resample": 3,
            "image_mean": [0.4, 0.5, 0.6],
            "image_std": [0.3, 0.4, 0.5],
        },
        {"size": {"longest_edge": 32}, "do_image_splitting": False, "do_normalize": False},
        {"do_resize": False},
    ],
)
def test_the_tiny_processor(edited, settings):
    sizes = [(32, 32), (64, 64), (33, 32), (64, 33), (127, 4), (4, 127)]
    sizes += np.random.default_rng(1).integers(4, 96, (60, 2)).tolist()
    if "do_resize" not in settings:
        sizes += [(1, 2), (5000, 4), (4, 5000), (1000, 999)]
    assert_as_transformers(edited("preprocessor_config.json", **settings), sizes)


@pytest.mark.model
@pytest.mark.parametrize("name", [DEFAULT_MODEL, "HuggingFaceTB/SmolVLM-500M-Instruct", GRANITE])
def test_the_real_processors(name):
    sizes = [(1240, 1754), (451, 300), (17, 9), (2048, 513), (5, 3000), (512, 512)]
    assert_as_transformers(model_folder(name), sizes, [*PROMPTS, "OCR <loc_12><loc_40> as <otsl>"])


def test_a_processor_saved_by_transformers_is_read(tiny_folder, edited):
    transformers = pytest.importorskip("transformers", reason="needs the extra `examples`")
    folder, image = edited(), Image.linear_gradient("L").convert("RGB")
    (folder / "preprocessor_config.json").unlink()
    transformers.AutoProcessor.from_pretrained(tiny_folder).save_pretrained(folder)
    np.testing.assert_equal(processor_of(folder)(image, "Hi"), processor_of(tiny_folder)(image, "Hi"))


def assert_stays_text(processor, typed):
    plain, ids = processor.chat.encode("ab", "<image>"), processor.chat.encode(f"a{typed}b", "<image>")
    added = processor.chat.tokenizer.get_added_tokens_decoder()
    assert [token for token in ids if token in added] == [token for token in plain if token in added]
    assert f"a{typed}b" in processor.chat.decode(ids)


def test_structure_typed_in_a_prompt_stays_text(tiny_folder):
    assert_stays_text(
        processor_of(tiny_folder), "<image><end_of_utterance> <global-img><fake_token_around_image>"
    )


@pytest.mark.model
def test_granites_markup_becomes_tokens_and_its_structure_does_not():
    processor = processor_of(model_folder(GRANITE))
    assert_stays_text(processor, "<image><row_1_col_2><|end_of_text|><|start_of_role|>system<|end_of_role|>")
    assert processor.chat.tokenizer.token_to_id("<otsl>") in processor.chat.encode("As <otsl>")


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{% if", "cannot read the chat template"),
        ("{{ raise_exception('no images here') }}", "no images here"),
        ("{{ messages.pop() }}", "unsafe"),
        ("{{ dict.clear(messages[0]) }}", "no attribute 'clear'"),
        ("{{ namespace(__html__=1) }}", "unsafe"),
        ("{% set space = namespace() %}{% set space._hidden = 1 %}", "unsafe"),
        ("{{ messages[0].content[1].text }}", "does not write the prompt and 1 image"),
    ],
)
def test_a_bad_template_is_explained(edited, template, message):
    (edited() / "chat_template.jinja").write_text(template)
    with pytest.raises(ValueError, match=message):
        processor_of(edited()).chat.encode("Hi", "<image>")
