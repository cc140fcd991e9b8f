"""Against PaddleX's own models, layers and config objects."""

from importlib import import_module

import paddle
import pytest

from paddle_fusion import fusion_ops
from paddle_fusion.rotary import RotaryEmbedding
from tests.integrations import tiny
from tests.rotary.oracle import assert_close, ids, randn

pytestmark = pytest.mark.integration


@pytest.fixture(autouse=True)
def qwen2(monkeypatch):
    for name in ("PADDLE_PDX_DISABLE_MODEL_SOURCE_CHECK", "DISABLE_MODEL_SOURCE_CHECK"):
        monkeypatch.setenv(name, "True")  # PaddleX otherwise probes its model hosts
    return import_module("paddlex.inference.models.doc_vlm.modeling.qwen2")


def test_changing_the_import_is_enough(qwen2, monkeypatch):
    inputs = {"input_ids": ids([[10, 40, 23, 99, 7]])}
    expected = tiny.logits(tiny.build(tiny.qwen2), inputs)
    monkeypatch.setattr(qwen2, "fusion_ops", fusion_ops)
    assert_close(tiny.logits(tiny.build(tiny.qwen2, use_fused_rms_norm=True), inputs), expected, 1e-4)


def test_fusion_rope_takes_the_models_own_rotary_layer(qwen2):
    q, k, positions = randn(2, 3, 4, 16), randn(2, 3, 2, 16, seed=1), ids([[0, 1, 2], [20, 21, 22]])
    rotary = qwen2.Qwen2RotaryEmbedding(16, max_position_embeddings=8)
    actual = fusion_ops.fusion_rope(q, k, k, None, positions, None, rotary)
    expected = qwen2.apply_rotary_pos_emb(q, k, *rotary(k, seq_len=23), positions)
    for pair in zip(actual, expected, strict=True):
        assert_close(*pair)


@pytest.mark.parametrize(
    ("family", "sections"), [(tiny.ocr_vl, [2, 5, 5]), (tiny.docbee, [2, 3, 3]), (tiny.docbee2, [2, 3, 3])]
)
def test_from_config_reads_the_models_configs(family, sections):
    config, x = family(rope_theta=500.0).config, paddle.zeros([1])
    positions = ids([[[3]], [[50]], [[700]]])
    expected = RotaryEmbedding(2 * sum(sections), 500, scaling={"mrope_section": sections})(x, positions)
    assert_close(RotaryEmbedding.from_config(config)(x, positions)[1], expected[1], 0)
    expected = RotaryEmbedding.for_vision(16)(x, ids([[3, 5]]))
    assert_close(RotaryEmbedding.from_config(config.vision_config)(x, ids([[3, 5]]))[1], expected[1], 0)
