"""Vision towers and projectors, after a user has changed their layers."""

from types import SimpleNamespace

import numpy as np
import paddle
import pytest
from paddle import nn

from tests.integrations import tiny
from tests.integrations.handwritten.layers import normal
from tests.integrations.predictors import OPTIONS, predictor
from tests.integrations.tiny import assert_close, build, patched

pytestmark = pytest.mark.integration


def repeat_a_block(model):
    blocks = model.visual.vision_model.encoder.layers
    blocks.append(blocks[0])


def add_attention(model):
    tower = model.visual.vision_model
    width = len(tower.post_layernorm.weight)
    tower.post_layernorm = nn.Sequential(nn.TransformerEncoderLayer(width, 2, width), tower.post_layernorm)


def end_in_a_convolution(model):
    width = len(model.visual.vision_model.post_layernorm.weight)
    model.visual.vision_model.post_layernorm = nn.Conv1D(width, width, 31, padding=15, data_format="NLC")


def list_the_blocks(model):
    encoder = model.visual.vision_model.encoder
    encoder.registered = encoder._sub_layers.pop("layers")
    encoder.layers = list(encoder.registered)


def project_with_a_function(model):
    model.registered = projector = model._sub_layers.pop("mlp_AR")
    model.mlp_AR = lambda *args: [2 * x for x in projector(*args)]


def drop_the_projectors_norm(model):
    model.mlp_AR.pre_norm = nn.Identity()


CHANGES = [repeat_a_block, add_attention, end_in_a_convolution, list_the_blocks]
CHANGES += [project_with_a_function, drop_the_projectors_norm]


@pytest.mark.parametrize("change", CHANGES)
def test_each_crop_is_read_as_it_is_alone(folder, change, seeded):
    colours = np.random.default_rng(0).integers(0, 256, [4, 1, 1, 3], "uint8")
    crops = [{"image": np.tile(x, [56, 84, 1]), "query": "OCR:"} for x in colours]
    held, _ = predictor(folder)
    change(held.infer)
    held.infer.eval()
    expected = [x["result"] for x in held.predict(crops, **OPTIONS)]
    assert [x["result"] for x in patched(held).predict(crops, **OPTIONS)] == expected


@pytest.mark.parametrize("merge", [(2, 2), (1, 4), (4, 1)])
def test_the_projector_merges_as_in_stock(merge):
    projector = build(tiny.ocr_vl).mlp_AR
    projector.merge_kernel_size = merge
    arguments = [normal(32, 32), normal(96, 32, seed=1)], paddle.to_tensor([[1, 4, 8], [3, 8, 4]])
    expected = paddle.concat(projector(*arguments)).numpy()
    assert "forward" in vars(patched(projector))
    assert_close(paddle.concat(projector(*arguments)).numpy(), expected, 3e-5)


@pytest.mark.parametrize("size", [(2, 44), (30, 4), (8, 8), (1, 1)])
def test_the_position_table_is_resized_as_in_stock(size):
    embeddings = build(tiny.ocr_vl).visual.vision_model.embeddings
    expected = embeddings.interpolate_pos_encoding(normal(1, 32), *size, True).numpy()
    assert "interpolate_pos_encoding" in vars(patched(embeddings))
    assert_close(embeddings.interpolate_pos_encoding(normal(1, 32), *size, True).numpy(), expected, 3e-5)


def test_patch_runs_no_sublayer_of_the_projector():
    seen = SimpleNamespace(calls=0)

    class Observer(nn.Layer):
        def forward(self, x):
            seen.calls += 1
            return x

    projector = build(tiny.ocr_vl).mlp_AR
    projector.act = Observer()
    assert "forward" in vars(patched(projector)) and not seen.calls


@pytest.mark.parametrize("is_buffer", [False, True])
def test_a_norm_of_chart2tables_neck_without_a_weight_parameter(is_buffer):
    neck, x = build(tiny.chart2table).model.vision_tower.neck, normal(2, 8, 8, 32)
    weight = neck.layer_norm1._parameters.pop("weight")
    neck.layer_norm1.register_buffer("weight", weight.detach() if is_buffer else None)
    expected = neck(x).numpy()
    assert_close(patched(neck)(x).numpy(), expected)
