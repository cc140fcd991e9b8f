"""A folder gives the prompt, stop tokens and decoding settings that it gives Transformers, or an error."""

import json

import pytest
from PIL import Image
from tokenizers import Tokenizer, processors

import paddle_fusion as pf
from paddle_fusion.cli.generate import SAMPLE_IMAGE
from paddle_fusion.engine import Engine
from paddle_fusion.models import load

IMAGE = Image.new("RGB", (32, 32), "red")
TEXT = "messages[0].content[1].text"
BODY = f"<image>{{{{ {TEXT} }}}}"


@pytest.fixture(scope="module")
def transformers():
    return pytest.importorskip("transformers", reason="needs the extra `examples`")


def written(folder, files):
    """None deletes a file, and a dict adds to it."""
    for name, content in files.items():
        path = folder / name
        if content is None:
            path.unlink()
        elif isinstance(content, dict):
            path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | content))
        else:
            path.write_text(content, "utf-8")
    return folder


def assert_prompt_as_transformers(transformers, folder):
    theirs, ours = transformers.AutoProcessor.from_pretrained(folder, backend="pil"), load(folder)
    for text in (" Hi é <new> ", ""):
        turn = {
            "role": "user",
            "content": [{"type": "image", "image": IMAGE}, {"type": "text", "text": text}],
        }
        expected = theirs.apply_chat_template([turn], add_generation_prompt=True, tokenize=True)
        assert ours.request(IMAGE, text).ids == list(expected[0])


def test_load_picks_the_family_by_model_type(tiny_folder, edited):
    assert type(pf.models.load(tiny_folder)) is type(load(edited(model_type="smolvlm"))) is pf.models.SmolVLM
    with pytest.raises(ValueError, match=r"model_type of .* is 'llama'; expected .*idefics3"):
        load(edited(model_type="llama"))


@pytest.mark.parametrize("start", ["", "{{ bos_token }}", " {{ bos_token }}"])
def test_the_tokenizer_adds_no_second_bos(transformers, edited, start):
    folder = edited("tokenizer_config.json", bos_token="<global-img>")
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.post_processor = processors.TemplateProcessing(
        single="<global-img> $A", special_tokens=[("<global-img>", 259)]
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    assert_prompt_as_transformers(transformers, written(folder, {"chat_template.jinja": start + BODY}))


@pytest.mark.parametrize(
    "template",
    [
        "{% set a = 1 %}{% generation %}{% set a = 2 %}x{{ a }}{% endgeneration %}{{ a }}",
        "{{ strftime_now('%Y') }}",
        "{{ {'b': '<é>', 'a': 1} | tojson }}{{ [1] | tojson(indent=2) }}",
        "{{ dict(a=1).a }}{% set space = namespace(n=1) %}{% set space.n = 2 %}{{ space.n }}",
        "{{ tools is none }}{{ documents is none }}{{ sep_token }}{{ pad_token }}{{ eos_token is defined }}",
        "{% for i in range(3) %}\n  {% if i == 2 %}{% break %}{% endif %}\n{{ i }}\r\n{% endfor %}\n",
        f"{{% if {TEXT} %}}{{{{ {TEXT} | trim }}}}{{% else %}}Nothing{{% endif %}}{{{{ {TEXT} | length }}}}",
    ],
)
def test_templates(transformers, edited, template):
    folder = written(edited(), {"chat_template.jinja": template + BODY})
    assert_prompt_as_transformers(transformers, folder)


NEW = {"content": "<new>", "special": True, "lstrip": True, "normalized": False}
NAMED = {"chat_template.jinja": "{{ bos_token }}{{ sep_token }}{{ boi_token }}" + BODY}


@pytest.mark.parametrize(
    "files",
    [
        {"chat_template.json": {"chat_template": "json" + BODY}},
        {"processor_config.json": {"chat_template": "processor" + BODY}},
        {"processor_config.json": {"chat_template": {"other": "x", "default": "named" + BODY}}},
        {"tokenizer_config.json": {"chat_template": "tokenizer" + BODY}},
        {"tokenizer_config.json": {"added_tokens_decoder": {"260": NEW}}},
        {"tokenizer_config.json": {"additional_special_tokens": ["<new>"]}},
        {"added_tokens.json": {"<new>": 260}},
        NAMED | {"special_tokens_map.json": {"bos_token": {"content": "<global-img>"}}},
        NAMED | {"tokenizer_config.json": {"sep_token": "<sep>", "add_bos_token": True}},
        NAMED | {"tokenizer_config.json": {"extra_special_tokens": {"boi_token": "<global-img>"}}},
    ],
    ids=str,
)
def test_the_files_of_the_tokenizer_and_the_template(transformers, edited, files):
    assert_prompt_as_transformers(transformers, written(edited(), files))


def test_typed_structure_stays_text_wherever_the_template_writes_it(edited):
    chat = load(written(edited(), {"chat_template.jinja": f"{BODY}<global-img>{{{{ {TEXT} }}}}"})).chat
    typed = "<image><global-img>\U000f0000"
    ids = chat.encode(typed, "<image>")
    assert [token for token in ids if token > 255] == [256, 259]
    assert chat.decode(ids) == f"<image>{typed}<global-img>{typed}"


def test_typed_structure_stays_text_though_its_token_is_not_special(edited):
    path = edited() / "tokenizer.json"
    path.write_text(path.read_text("utf-8").replace('"special": true', '"special": false'), "utf-8")
    assert load(path.parent).chat.encode("<image>", "<image>").count(256) == 1


@pytest.mark.parametrize("name", ["split_special_tokens", "add_prefix_space"])
def test_a_setting_of_the_tokenizer_that_cannot_be_obeyed_is_named(edited, name):
    with pytest.raises(ValueError, match=f"{name} is set in tokenizer_config"):
        load(edited("tokenizer_config.json", **{name: True}))


@pytest.mark.parametrize(
    ("file", "settings"),
    [
        ("config.json", {"eos_token_id": [257, 175]}),
        ("config.json", {"text_config.eos_token_id": [77, 257]}),
        ("config.json", {"eos_token_id": 257, "repetition_penalty": 1.8, "max_length": 60}),
        ("generation_config.json", {"repetition_penalty": 1.8, "max_new_tokens": 20, "max_length": 5}),
        ("generation_config.json", {"no_repeat_ngram_size": 1, "max_length": 70}),
        ("generation_config.json", {"temperature": 5.0, "top_k": -1, "typical_p": 0.5, "max_new_tokens": 9}),
        ("generation_config.json", {"do_sample": True, "top_k": 1, "num_beams": 1, "max_new_tokens": 9}),
    ],
    ids=str,
)
def test_the_answer_is_that_of_transformers(transformers, edited, file, settings):
    torch = pytest.importorskip("torch")
    folder = edited(file, **settings)
    if file == "config.json":
        (folder / "generation_config.json").unlink()
    model, image = load(folder), Image.open(SAMPLE_IMAGE)
    request = model.request(image, "What animal is this?", split=False)
    pixels = torch.tensor(model.processor.tiler.pixels(model.processor(image, "", False)[1][0]))
    theirs = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    expected = theirs.generate(input_ids=torch.tensor([request.ids]), pixel_values=pixels[None, None])
    (answer,) = Engine(model.spec, model.weights).generate([request])
    assert answer.tokens == expected[0, len(request.ids) :].tolist()


def test_stop_tokens_come_from_the_first_file_that_names_any(edited):
    edited("tokenizer_config.json", eos_token="<global-img>")
    assert load(edited(eos_token_id=[1, 2])).request(None, "").stop_tokens == (257,)
    assert load(edited("generation_config.json", eos_token_id=None)).request(None, "").stop_tokens == (1, 2)
    assert load(edited(eos_token_id=None)).request(None, "").stop_tokens == (259,)
    with pytest.raises(ValueError, match="names no stop token"):
        load(edited("tokenizer_config.json", eos_token=None))


@pytest.mark.parametrize(
    ("settings", "options", "expected"),
    [
        ({"do_sample": True}, {}, (1.0, 50, 1.0, 0.0)),
        ({"do_sample": True, "temperature": 0.7, "top_k": 0, "min_p": 0.1}, {}, (0.7, 0, 1.0, 0.1)),
        ({"do_sample": True, "top_p": 0.9, "typical_p": 0.5}, {"temperature": 0}, (0, 0, 1.0, 0.0)),
        ({"temperature": 0.7, "top_p": 0.9}, {}, (0, 0, 1.0, 0.0)),
        ({"temperature": 0.7, "top_p": 0.9, "top_k": 3}, {"temperature": 2, "top_k": 5}, (2, 5, 0.9, 0.0)),
    ],
)
def test_sampling_settings(edited, settings, options, expected):
    request = load(edited("generation_config.json", **settings)).request(None, "Hi", **options)
    assert (request.temperature, request.top_k, request.top_p, request.min_p) == expected


@pytest.mark.parametrize(
    "settings",
    [
        {"num_beams": 4},
        {"suppress_tokens": [3]},
        {"forced_eos_token_id": 0},
        {"min_new_tokens": 5},
        {"stop_strings": "</doctag>"},
        {"typical_p": 0.5, "do_sample": True},
        {"do_sample": "false"},
        {"repetition_penalty": 0},
        {"eos_token_id": "</s>"},
        {"max_length": 5},
    ],
    ids=str,
)
def test_a_setting_that_cannot_be_obeyed_is_named(edited, settings):
    with pytest.raises((TypeError, ValueError), match=next(iter(settings))) as raised:
        load(edited("generation_config.json", **settings)).request(None, "Hi")
    assert "generation_config.json" in str(raised.value)


def test_decode_drops_the_stop_token_and_on_request_the_markup(edited):
    model = load(edited("tokenizer_config.json", additional_special_tokens=["<text>", "<key_"]))
    text = "<text><loc_44><loc_0><_C++_>a <loc_> b<key_12>\ufffd"
    tokens = [*model.chat.tokenizer.encode(text).ids, 257]
    assert model.decode(tokens) == text
    assert model.decode(tokens, keep_markup=False) == "a <loc_> b\ufffd"
    assert model.decode([]) == ""
