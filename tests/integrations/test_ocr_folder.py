"""The folder of tiny PaddleOCR-VL weights has the published tensors and prompt."""

import pytest

from tests.docs.ocr_models import write_reader
from tests.integrations.predictors import PAGE
from tools.paddleocr_vl_folder import V1_6

pytestmark = pytest.mark.integration


def published_tensor_names(text_layers, vision_layers):
    tower = "visual.vision_model"
    text = ["input_layernorm", "post_attention_layernorm", *(f"self_attn.{x}_proj" for x in "qkvo")]
    text += [f"mlp.{x}_proj" for x in ("gate", "up", "down")]
    vision = ["layer_norm1", "layer_norm2", "mlp.fc1", "mlp.fc2"]
    vision += [f"self_attn.{x}_proj" for x in ("q", "k", "v", "out")]
    plain = ["model.embed_tokens", "model.norm", "lm_head"]
    plain += [f"{tower}.embeddings.{x}position_embedding" for x in ("", "packing_")]
    plain += [f"model.layers.{i}.{x}" for i in range(text_layers) for x in text]
    biased = [f"mlp_AR.{x}" for x in ("pre_norm", "linear_1", "linear_2")]
    biased += [f"{tower}.embeddings.patch_embedding", f"{tower}.post_layernorm"]
    biased += [f"{tower}.encoder.layers.{i}.{x}" for i in range(vision_layers) for x in vision]
    biased += [f"{tower}.head.{x}" for x in ("attention.out_proj", "layernorm", "mlp.fc1", "mlp.fc2")]
    pooling = {f"{tower}.head.{x}" for x in ("probe", "attention.in_proj_weight", "attention.in_proj_bias")}
    return {f"{x}.weight" for x in plain + biased} | {f"{x}.bias" for x in biased} | pooling


def test_the_folder_has_the_published_tensors(folder):
    from safetensors import safe_open

    assert len(published_tensor_names(18, 27)) == 620
    with safe_open(f"{folder}/model.safetensors", "numpy") as file:
        assert set(file.keys()) == published_tensor_names(2, 2)
        assert {file.get_slice(name).get_dtype() for name in file.offset_keys()} == {"BF16"}
        assert file.get_slice("model.layers.0.self_attn.q_proj.weight").get_shape() == [4 * 24, 64]


def test_the_folder_gives_the_published_prompt(tmp_path):
    from paddlex import create_model
    from tokenizers import Tokenizer

    processor = create_model(V1_6.name, model_dir=str(write_reader(tmp_path, V1_6)), device="cpu").processor
    ids = processor.preprocess([{"image": PAGE, "query": "OCR:"}], 28, 10**4)["input_ids"][0].tolist()
    image = ["<|IMAGE_START|>", *["<|IMAGE_PLACEHOLDER|>"] * 6, "<|IMAGE_END|>"]
    task = ["O", "CR", ":", "<0x0A>", "Assistant", ":", "<0x0A>"]
    fast = Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    assert list(map(fast.id_to_token, ids)) == ["<|begin_of_sentence|>", "User", ":", "▁", *image, *task]
    assert fast.encode(fast.decode(ids, skip_special_tokens=False)).ids == ids
    answer = fast.encode("<fcel>a é<nl><|IMAGE_END|></s>").ids
    assert processor.postprocess([[answer]]) == [fast.decode(answer)] == ["<fcel>a é<nl>"]
