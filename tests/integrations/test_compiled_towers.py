"""A patched vision tower compiles and exports wherever the unpatched one does."""

import paddle
import pytest
from paddle import nn

import paddle_fusion as pf
from tests.integrations import tiny
from tests.integrations.handwritten.layers import normal
from tests.integrations.tiny import assert_close, build, patched

pytestmark = pytest.mark.integration


class ChartTower(nn.Layer):
    shape = (2, 3, 128, 128)

    def __init__(self):
        super().__init__()
        self.tower = build(tiny.chart2table).model.vision_tower

    def forward(self, x):
        return self.tower(x)


class DocBeeTower(nn.Layer):
    shape = (24, 1176)

    def __init__(self):
        super().__init__()
        self.tower = build(tiny.docbee).visual

    def forward(self, x):
        return self.tower(x, grid_thw=paddle.to_tensor([[1, 4, 6]]))


class OcrTower(nn.Layer):
    shape = (1, 24, 3, 14, 14)

    def __init__(self):
        super().__init__()
        model = build(tiny.ocr_vl)
        self.tower, self.projector = model.visual, model.mlp_AR

    def forward(self, x):
        features = self.tower(
            pixel_values=x,
            image_grid_thw=[(1, 4, 6)],
            position_ids=paddle.arange(24),
            interpolate_pos_encoding=True,
            return_pooler_output=False,
            use_rope=True,
            window_size=-1,
            vision_return_embed_list=True,
            cu_seqlens=paddle.to_tensor([0, 24], "int32"),
            sample_indices=paddle.zeros([24], "int64"),
        )
        return self.projector([features.last_hidden_state[0].reshape([24, 32])], [(1, 4, 6)])[0]


@pytest.mark.parametrize("cls", [ChartTower, DocBeeTower])
@paddle.no_grad()
def test_to_static_with_its_defaults(cls):
    model, x = cls(), normal(*cls.shape)
    expected = model(x).numpy()
    assert_close(paddle.jit.to_static(patched(model))(x).numpy(), expected)


@pytest.mark.parametrize(("cls", "batch"), [(ChartTower, 2), (ChartTower, None), (OcrTower, 1)])
def test_an_export(cls, batch, tmp_path):
    model, x = cls(), normal(*cls.shape)
    model.eval()
    expected, spec = model(x).numpy(), paddle.static.InputSpec([batch, *cls.shape[1:]])
    paddle.jit.save(patched(model), str(tmp_path / "tower"), input_spec=[spec])
    assert_close(paddle.jit.load(str(tmp_path / "tower"))(x).numpy(), expected)


class WithRowIndices(nn.Layer):
    def __init__(self):
        super().__init__()
        self.attention = build(tiny.formers_qwen3_vl).model.visual.blocks[0].attn

    def forward(self, x, cos, sin, indices):
        offsets = paddle.to_tensor([0, 3, 8], "int32")
        return self.attention(
            x, cu_seqlens=offsets, position_embeddings=(cos, sin), attn_mask_startend_row_indices=indices
        )


@pytest.mark.parametrize("length", [8, None])
@pytest.mark.parametrize("bounds", [([3], [8]), ([3, 8, 0, 0], [8, 8, 0, 3])], ids=["one", "four"])
@paddle.no_grad()
def test_row_indices_in_a_static_graph(bounds, length):
    model, angles = WithRowIndices(), normal(8, 8).tile([1, 2])
    indices = paddle.to_tensor([[[bounds[0]] * 3 + [bounds[1]] * 5]], "int32")
    inputs = normal(8, 32), angles.cos(), angles.sin(), indices
    expected = model(*inputs).numpy()
    spec = [paddle.static.InputSpec([length if n == 8 else n for n in x.shape], x.dtype) for x in inputs]
    assert "attention" in pf.patch(model, verbose=False).replaced
    assert_close(paddle.jit.to_static(model, spec, full_graph=True)(*inputs).numpy(), expected)
