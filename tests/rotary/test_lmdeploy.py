import paddle
import pytest

from paddle_fusion.rotary import (
    Llama3Parameters,
    LongRoPEScalingParameters,
    RopeType,
    YarnParameters,
    build_rotary_embedding,
)
from tests.rotary.oracle import assert_close, ids
from tests.rotary.test_config import MODELS, assert_matches

X = paddle.zeros([1])
PHI = MODELS["longrope"]["published"]["rope_scaling"]
PHI_LISTS = LongRoPEScalingParameters(PHI["short_factor"], PHI["long_factor"], 4096)
DEEPSEEK = YarnParameters(mscale=1, mscale_all_dim=0.707)


@pytest.mark.parametrize(
    ("name", "arguments", "emb_type", "parameters"),
    [
        ("default", (64,), RopeType.Default, {}),
        ("linear", (64, 4096, 10000, 4.0), RopeType.LinearScaling, {}),
        ("dynamic", (64, 4096, 1e6, 2.0), RopeType.DynamicNTKScaling, {}),
        ("llama3", (64, 131072, 5e5, 32.0), RopeType.Llama3, {"llama3_params": Llama3Parameters()}),
        ("yarn", (64, 32768, 1e6, 4.0), RopeType.Yarn, {"yarn_params": YarnParameters()}),
        ("yarn-deepseek", (64, 4096, 10000, 40), RopeType.Yarn, {"yarn_params": DEEPSEEK}),
        ("longrope", (96, 131072), RopeType.LongRoPEScaling, {"longrope_params": PHI_LISTS}),
    ],
)
def test_every_type_matches_transformers(name, arguments, emb_type, parameters):
    embedding = build_rotary_embedding(*arguments, **parameters, emb_type=emb_type)
    assert_matches(name, lambda positions: embedding(X, positions))


def test_longrope_magnitudes_go_with_their_lists():
    lists = LongRoPEScalingParameters([1], [2], 16, long_mscale=1.5, short_mscale=1.25)
    embedding = build_rotary_embedding(2, 64, longrope_params=lists, emb_type=RopeType.LongRoPEScaling)
    assert [embedding(X, ids([[0, top]]))[0][0, 0, 0].item() for top in (15, 16)] == [1.25, 1.5]


def test_yarn_takes_mscale_without_mscale_all_dim():
    embedding = build_rotary_embedding(2, 64, 10000, 4, YarnParameters(mscale=2), emb_type=RopeType.Yarn)
    assert_close(embedding(X, ids([0]))[0], [[[1.277259] * 2]])  # 1 + 0.2 ln 4


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"emb_type": "yarn"}, "emb_type is 'yarn'"),
        ({"emb_type": RopeType.Llama3}, "llama3_params is None"),
        ({"llama3_params": Llama3Parameters()}, "llama3_params is given"),
        ({"scaling_factor": 0}, "scaling_factor is 0"),
    ],
)
def test_bad_input_is_named(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        build_rotary_embedding(8, **options)
