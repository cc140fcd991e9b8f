import copy
import tracemalloc

import numpy as np
import paddle
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import paddle_fusion as pf
from paddle_fusion.rotary import RotaryEmbedding, grid_positions
from tests.rotary.oracle import TOLERANCE, angles, assert_close, ids, randn, rotate, tensor, wide

X = paddle.zeros([1])
DYNAMIC = {"rope_type": "dynamic", "factor": 2}
LONGROPE = {
    "rope_type": "longrope",
    "short_factor": [1, 1],
    "long_factor": [2, 4],
    "original_max_position_embeddings": 16,
}


def frequencies(embedding, top):
    """Those that serve a call whose largest position is `top`."""
    cos, sin = (wide(x)[0, 0, : embedding.dim // 2] for x in embedding(X, ids([[1, top]])))
    return np.arctan2(sin, cos)


def assert_tables(tables, pair_angles, tolerance=1e-6):
    assert_close(tables[0], np.tile(np.cos(pair_angles), 2), tolerance)
    assert_close(tables[1], np.tile(np.sin(pair_angles), 2), tolerance)


@pytest.mark.parametrize("dtype", TOLERANCE)
def test_tables_take_the_dtype_of_x(dtype):
    embedding, x = RotaryEmbedding(8), tensor([0], dtype)
    for tables, positions in (
        (embedding(x, ids([[5, 0, 900]])), [[5, 0, 900]]),
        (embedding(x, seq_len=3), [[[0], [1], [2]]]),
        (embedding(x, 2), [[[0], [1]]]),
    ):
        assert tables[0].dtype == tables[1].dtype == x.dtype
        assert_tables(tables, angles(positions, 8), TOLERANCE[dtype])


@pytest.mark.filterwarnings("ignore:amp_guard")
def test_positions_keep_their_precision_in_a_bfloat16_model():
    embedding = RotaryEmbedding(2)
    embedding.to(dtype="bfloat16")
    x, positions = tensor([0], "bfloat16"), [256, 257, 2048, 2049]
    with paddle.amp.auto_cast(level="O2", dtype="bfloat16"):
        looked_up, counted = embedding(x, ids([positions]))[0], embedding(x, seq_len=2050)[0]
    for cos in (wide(looked_up)[0, :, 0], wide(counted)[0, positions, 0, 0]):
        assert_close(cos, [-0.0398, 0.8193, 0.9497, 0.7766], 2**-8)


def test_dynamic_ntk_follows_the_present_length_only():
    embedding = RotaryEmbedding(8, scaling=DYNAMIC, max_position_embeddings=16)
    for length, base in ((8, 10000), (32, 43267.49), (8, 10000), (16, 10000), (32, 43267.49)):
        expected = angles(np.arange(length), 8, base)[None]
        assert_tables(embedding(X, seq_len=length), expected[:, :, None])
        assert_tables(embedding(X, ids(np.arange(length)[None])), expected)


def test_dynamic_ntk_never_gives_nan():
    with pytest.raises(ValueError, match="max_position_embeddings is 0"):
        RotaryEmbedding(8, scaling=DYNAMIC, max_position_embeddings=0)
    with pytest.raises(ValueError, match="factor is 0"):
        RotaryEmbedding(8, scaling=DYNAMIC | {"factor": 0})
    assert_close(frequencies(RotaryEmbedding(2, scaling=DYNAMIC, max_position_embeddings=4), 99), [1])


def test_static_ntk_raises_the_base():
    embedding = RotaryEmbedding(8, scaling={"rope_type": "ntk", "factor": 3})
    assert_close(frequencies(embedding, 1), angles(1, 8, 10000 * 3 ** (8 / 6)), 1e-7)


@pytest.mark.parametrize(
    ("fields", "magnitude"),
    [
        ({"factor": 4}, 1.138629),
        ({"factor": 64, "attention_factor": 1}, 1),
        ({"factor": 16, "mscale": 1, "mscale_all_dim": 1}, 1),
    ],
)
@pytest.mark.parametrize("length", [128, 4096])
def test_yarn_honours_explicit_fields(fields, magnitude, length):
    scaling = {"rope_type": "yarn", "original_max_position_embeddings": 128} | fields
    cos, _ = RotaryEmbedding(8, scaling=scaling, max_position_embeddings=length)(X, ids([0]))
    assert_close(cos, np.full((1, 1, 8), magnitude), 1e-6)


def test_longrope_switches_lists_past_the_trained_length():
    embedding = RotaryEmbedding(4, scaling=LONGROPE)
    for top, expected in ((15, [1, 0.01]), (16, [0.5, 0.0025]), (15, [1, 0.01])):
        assert_close(frequencies(embedding, top), expected, 1e-7)


@pytest.mark.parametrize("scaling", [LONGROPE, DYNAMIC])
def test_with_the_length_pinned_steps_equal_one_pass(scaling):
    options = {"scaling": scaling, "max_position_embeddings": 16}
    pinned, free = RotaryEmbedding(4, **options, pinned_length=24), RotaryEmbedding(4, **options)
    steps = np.concatenate([wide(pinned(X, ids([[i]]))[1]) for i in range(24)], axis=1)
    assert_close(free(X, ids([range(24)]))[1], steps, 1e-7)


def test_llama3():
    scaling = {"rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4}
    embedding = RotaryEmbedding(8, scaling=scaling | {"original_max_position_embeddings": 1024})
    np.testing.assert_allclose(wide(embedding.inv_freq), [1, 0.1, 0.00308676, 0.000125], rtol=1e-5)


@pytest.mark.parametrize(("interleaved", "expected"), [(False, [-3, -4, 1, 2]), (True, [-2, 1, -4, 3])])
def test_mrope_keeps_the_pairing(interleaved, expected):
    embedding = RotaryEmbedding(4, scaling={"mrope_section": [1, 1, 0]}, interleaved=interleaved)
    quarter_turns = tensor([[[np.pi / 2]], [[50 * np.pi]], [[0]]])
    q = tensor([[[[1, 2, 3, 4]]]])
    assert_close(pf.rope(q, None, *embedding(q, quarter_turns), interleaved=interleaved)[0], [[[expected]]])


@pytest.mark.parametrize(("take_turns", "axes"), [(False, "TTTTHHWW"), (True, "THWTHWTT")])
@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("length", [1, 40])  # computed, and looked up
def test_mrope_sections(take_turns, axes, interleaved, length):
    scaling = {"mrope_section": [4, 2, 2], "mrope_interleaved": take_turns}
    embedding = RotaryEmbedding(16, 100, scaling=scaling, interleaved=interleaved)
    positions, q = np.random.default_rng(0).integers(0, 60, (3, 2, length)), randn(2, length, 3, 20)
    by_pair = np.stack([positions["THW".index(axis)] for axis in axes], axis=-1)
    rotated, _ = pf.rope(q, None, *embedding(q, ids(positions)), interleaved=interleaved)
    assert_close(rotated, rotate(q, by_pair * angles(1, 16, 100), interleaved))
    assert_close(embedding(q, ids(positions[0]))[0], embedding(q, ids(positions[[0, 0, 0]]))[0], 0)


def test_vision_rope_follows_rows_then_columns():
    positions = grid_positions(ids([[1, 3, 4]]))
    rows, columns = np.divmod(np.arange(12), 4)
    expected = np.concatenate([angles(rows, 6), angles(columns, 6)], axis=1)
    assert_tables(RotaryEmbedding.for_vision(12)(X, positions), expected)


@settings(derandomize=True, deadline=None, max_examples=40, database=None)
@given(st.lists(st.tuples(st.integers(-3, 50), st.integers(0, 40), st.booleans()), min_size=1, max_size=6))
def test_no_call_depends_on_an_earlier_one(calls):
    def build():
        return RotaryEmbedding(8, scaling=DYNAMIC, max_position_embeddings=30)

    used = build()
    for first, count, by_length in calls:
        arguments = {"seq_len": count} if by_length else {"position_ids": ids(np.arange(count) + first)}
        for actual, fresh in zip(used(X, **arguments), build()(X, **arguments), strict=True):
            assert_close(actual, fresh, 0)


@pytest.mark.parametrize("arguments", [{"seq_len": 20}, {"position_ids": ids(np.arange(20))}])
@pytest.mark.parametrize(
    "write",
    [
        lambda table: table.scale_(2.0),
        lambda table: table.__setitem__((0, 3), 7.0),
        lambda table: table.set_value(np.full(table.shape, 7, "float32")),
        lambda table: table.detach().copy_(paddle.ones_like(table), True),
    ],
    ids=["scale_", "setitem", "set_value", "copy_"],
)
def test_writing_to_a_table_reaches_no_other(arguments, write):
    embedding = RotaryEmbedding(4)
    earlier = embedding(X, **arguments)
    for table in embedding(X, **arguments):
        write(table)
    for tables in (earlier, embedding(X, **arguments)):
        assert_tables([table.reshape([1, 20, 4]) for table in tables], angles([np.arange(20)], 4))


def test_far_positions_are_exact_and_build_no_long_table(cpu_only):
    embedding, positions = RotaryEmbedding(8), np.arange(100)[None] + 5_000_000
    tracemalloc.start()
    tables = embedding(X, ids(positions))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**20
    assert_tables(tables, angles(positions, 8))


def test_a_used_embedding_copies_and_adds_nothing_to_a_checkpoint():
    embedding = RotaryEmbedding(8)
    cos, _ = embedding(X, seq_len=4)
    assert not embedding.state_dict()
    assert_close(copy.deepcopy(embedding)(X, seq_len=4)[0], cos, 0)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: RotaryEmbedding(7), "dim is 7"),
        (lambda: RotaryEmbedding(8, -1), "base is -1"),
        (lambda: RotaryEmbedding(8, scaling={"rope_theta": 5}), "rope_theta=5"),
        (lambda: RotaryEmbedding(8, scaling={"partial_rotary_factor": 0.5}), "partial_rotary_factor=0.5"),
        (lambda: RotaryEmbedding(8)(X), "position_ids is None"),
        (lambda: RotaryEmbedding(8)(X, seq_len=-1), "seq_len is -1"),
        (lambda: RotaryEmbedding(8)(X, [0, 1]), "position_ids is of type list"),
        (lambda: RotaryEmbedding(8)(X, ids(np.zeros((3, 1, 2)))), "no mrope_section"),
        (
            lambda: RotaryEmbedding(8, scaling={"mrope_section": [2, 1, 1]})(X, ids([[[0]]] * 2)),
            r"\[3, B, S\]",
        ),
        (lambda: RotaryEmbedding.for_vision(6), "multiple of 4"),
        (lambda: RotaryEmbedding.for_vision(8)(X, ids([0, 1, 2])), "rows then columns"),
        (lambda: grid_positions([[1, 3, 4]], 2), "multiples of merge_size"),
        (lambda: grid_positions([[3, 4]]), "frames, rows, columns"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
