"""`from_config`, against tables that `python -m tools.rotary_reference` took from Transformers."""

import copy
import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import paddle
import pytest

from paddle_fusion.rotary import RotaryEmbedding, grid_positions
from tests.rotary.oracle import angles, assert_close, ids, wide

FOLDER = Path(__file__).parent / "reference"
MODELS = json.loads((FOLDER / "configs.json").read_text())
with np.load(FOLDER / "tables.npz") as archive:
    ARRAYS = dict(archive)
SMALL = {"hidden_size": 32, "num_attention_heads": 4, "max_position_embeddings": 64}
LINEAR = {"rope_type": "linear", "factor": 2}

pytestmark = pytest.mark.filterwarnings("error:rotary tables")


def as_object(config):
    nested = {key: as_object(value) for key, value in config.items() if key == "text_config"}
    return SimpleNamespace(**config | nested)


def assert_matches(name, tables_of):
    # The long call comes first, and must leave no trace in the short one.
    for call in [0] if MODELS[name]["grid"] else [1, 0]:
        positions, expected = ARRAYS[f"{name}/{call}/positions"], ARRAYS[f"{name}/{call}/tables"]
        actual = np.stack([wide(x) for x in tables_of(ids(positions))])
        assert actual.shape == expected.shape
        farthest = positions.max(-1 if MODELS[name]["grid"] else 0)
        # Transformers' angles are float32, so its error grows with the position.
        assert (abs(actual - expected) <= 1e-6 + 3e-7 * farthest[..., None]).all()


@pytest.mark.parametrize("form", ["published", "resaved"])
@pytest.mark.parametrize("name", MODELS)
def test_tables_match_transformers(name, form):
    config = copy.deepcopy(MODELS[name][form])
    for given in (config, as_object(config)):
        embedding = RotaryEmbedding.from_config(given, **MODELS[name]["options"])
        assert_matches(name, lambda positions: embedding(paddle.zeros([1]), positions))  # noqa: B023
    assert config == MODELS[name][form]


@pytest.mark.parametrize("name", ["dynamic", "longrope", "yarn", "mrope-qwen3-vl", "vision-qwen2-vl"])
def test_a_static_graph_matches_transformers(name):
    embedding = RotaryEmbedding.from_config(MODELS[name]["published"])
    static = paddle.jit.to_static(embedding, full_graph=True, backend=None)
    assert_matches(name, lambda positions: static(paddle.zeros([1]), positions))


@pytest.mark.parametrize("name", [name for name, model in MODELS.items() if model["grid"]])
def test_grid_positions_match_transformers(name):
    assert grid_positions(**MODELS[name]["grid"]).tolist() == ARRAYS[f"{name}/0/positions"].tolist()


@pytest.mark.parametrize(
    ("fields", "dim", "base", "factor"),
    [
        ({"head_dim": None, "rope_theta": None, "rope_scaling": None, "text_config": None}, 8, 1e4, 1),
        ({"rope_scaling": {}, "rope_parameters": None, "partial_rotary_factor": None}, 8, 1e4, 1),
        ({"rope_scaling": {"type": "Linear", "rope_type": None, "factor": 2}}, 8, 1e4, 2),
        ({"rope_theta": 50, "rope_parameters": LINEAR | {"rope_theta": 100}}, 8, 100, 2),
        ({"rope_parameters": {"rope_type": "default", "rope_theta": 100}, "rope_scaling": LINEAR}, 8, 100, 2),
        ({"head_dim": 16, "rope_parameters": {"partial_rotary_factor": 0.25}}, 4, 1e4, 1),
        ({"rope_theta": 50, "text_config": SMALL | {"head_dim": 6, "rope_theta": 100}}, 6, 100, 1),
        ({"rope_theta": 50, "rope_scaling": LINEAR, "text_config": SMALL}, 8, 50, 2),
        ({"llm_config": SMALL | {"rope_theta": 100}}, 8, 100, 1),
        ({"rope_scaling_type": "linear", "rope_scaling_factor": 2.0}, 8, 1e4, 2),
        ({"rope_scaling_type": None, "rope_scaling_factor": 1.0}, 8, 1e4, 1),
    ],
)
def test_spellings(fields, dim, base, factor):
    _, sin = RotaryEmbedding.from_config(SMALL | fields)(paddle.zeros([1]), ids([[7]]))
    assert_close(sin, np.tile(np.sin(angles([[7 / factor]], dim, base)), 2))


def test_interleaved_sections_are_implied_by_the_model_type():
    config = copy.deepcopy(MODELS["mrope-qwen3-vl"]["published"])
    del config["text_config"]["rope_scaling"]["mrope_interleaved"]
    embedding = RotaryEmbedding.from_config(config)
    assert_matches("mrope-qwen3-vl", lambda positions: embedding(paddle.zeros([1]), positions))


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"rope_scaling": {"rope_type": "lama3", "factor": 8}}, "rope_type is 'lama3'"),
        ({"rope_scaling": {"type": "yran", "factor": 8}}, "type is 'yran'"),
        ({"rope_scaling": {"factor": 8}}, "rope_type is missing"),
        ({"rope_scaling": LINEAR | {"type": "dynamic"}}, "but type is 'dynamic'"),
        ({"rope_scaling": {"type": "linear", "factor": None}}, "factor is missing"),
        ({"rope_scaling": {"type": "linear", "factor": "2"}}, "factor is '2'"),
        ({"rope_scaling": {"type": "llama3", "factor": 8}}, "low_freq_factor is missing"),
        ({"rope_scaling": {"type": "su", "short_factor": [1] * 4}}, "long_factor is missing"),
        ({"rope_scaling": {"type": "su", "short_factor": [1] * 3}}, r"short_factor has shape \[3\]"),
        ({"rope_scaling": {"type": "mrope"}}, "mrope_section is missing"),
        ({"rope_scaling": {"type": "mrope", "mrope_section": [2, 2, 2]}}, "expected a sum of 4"),
        ({"rope_scaling": "linear"}, "rope_scaling is 'linear'"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}, "max_position_embeddings": None}, "max_position"),
        ({"rope_parameters": {"full_attention": LINEAR}}, "layer_type is None"),
        ({"num_attention_heads": None}, "num_attention_heads"),
        ({"partial_rotary_factor": 1.5}, "partial_rotary_factor is 1.5"),
        ({"rope_theta": 0}, "rope_theta is 0"),
        ({"model_type": "hunyuan_vl_text"}, "hunyuan_vl_text"),
        ({"model_type": "pixtral", "rope_parameters": {"rope_type": "axial"}}, "pixtral"),
    ],
)
def test_a_bad_config_is_named(fields, named):
    with pytest.raises((ValueError, TypeError), match=named):
        RotaryEmbedding.from_config(SMALL | fields)


def test_a_path_is_not_a_config():
    with pytest.raises(TypeError, match="expected a loaded config"):
        RotaryEmbedding.from_config("config.json")


def test_an_unknown_field_is_not_dropped_in_silence():
    with pytest.warns(UserWarning, match="mscael"):
        RotaryEmbedding.from_config(SMALL | {"rope_scaling": LINEAR | {"mscael": 2}})


def frequencies(config, **options):
    return RotaryEmbedding.from_config(config, **options).inv_freq.tolist()


def test_a_family_implies_what_its_config_omits():
    yarn = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 8192}
    olmo = SMALL | {"model_type": "olmo3", "rope_theta": 5e5, "rope_scaling": yarn}
    for layer_type, first in (("sliding_attention", 1), ("full_attention", 1.2079)):
        cos, _ = RotaryEmbedding.from_config(olmo, layer_type=layer_type)(paddle.zeros([1]), seq_len=1)
        assert cos.flatten()[0].item() == pytest.approx(first, rel=1e-4)
    with pytest.raises(ValueError, match="layer_type"):
        frequencies(olmo)
    assert frequencies({"model_type": "GLM", "head_dim": 8}, interleaved=True) == pytest.approx([1, 0.01])
    chatglm = {"model_type": "chatglm", "kv_channels": 8, "rope_ratio": 50}
    assert frequencies(chatglm, interleaved=True) == pytest.approx([1, 5e5**-0.5])
    omni = {"thinker_config": {"text_config": {"head_dim": 8, "rope_theta": 1e6}}}
    assert frequencies(omni) == pytest.approx(1e6 ** -(np.arange(4) / 4))


@pytest.mark.parametrize(
    ("fields", "name"),
    [
        ({"layer_rope_theta": [1e4, 1e6]}, "layer_rope_theta"),
        ({"use_dynamic_ntk": True}, "use_dynamic_ntk"),
        ({"rope_scaling": LINEAR | {"xdrope_section": [1, 1, 1, 1]}}, "xdrope_section"),
    ],
)
def test_a_field_that_is_not_obeyed_is_refused_by_name(fields, name):
    with pytest.raises(ValueError, match=name):
        frequencies(SMALL | fields)


@pytest.mark.parametrize(
    "family", ["glm4", "glm4v", "chatglm", "cohere", "ernie4_5", "llama4", "deepseek_v3"]
)
def test_a_family_that_pairs_adjacent_channels_needs_interleaved(family):
    config = SMALL | {"model_type": family}
    with pytest.raises(ValueError, match=f"{family} rotates pairs of adjacent channels"):
        frequencies(config)
    for interleaved in (True, False):
        assert RotaryEmbedding.from_config(config, interleaved=interleaved).interleaved is interleaved


def test_a_config_may_turn_its_familys_adjacent_pairs_off():
    config = SMALL | {"model_type": "deepseek_v3", "rope_interleave": False}
    assert not RotaryEmbedding.from_config(config).interleaved


@pytest.mark.slow
def test_every_decoder_family_of_transformers():
    pytest.importorskip("torch")
    from tools.rotary_families import outcomes

    found = list(outcomes())
    assert [entry for entry in found if entry[2] == "differs"] == []
    assert len({name for name, _, outcome in found if outcome == "same"}) > 150


def test_a_tower_named_as_its_decoder_has_none_of_the_decoders_defaults():
    tower = {"model_type": "qwen2_vl", "embed_dim": 32, "num_heads": 2, "spatial_merge_size": 2}
    sin = RotaryEmbedding.from_config(tower)(paddle.zeros([1]), paddle.to_tensor([[3, 5]]))[1]
    np.testing.assert_allclose(sin.numpy()[0, :4], np.sin(3 * 10000.0 ** -np.arange(0, 1, 0.25)), rtol=1e-6)
