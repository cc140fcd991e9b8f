import tracemalloc

import numpy as np
import paddle
import pytest

import paddle_fusion as pf
from paddle_fusion.rotary import RotaryEmbedding
from tests.rotary.oracle import TOLERANCE, angles, assert_close, ids, randn, rotate, tensor


class ModelRotary:
    """As PaddleX's models have it: asked for n rows, it gives [1, n, 1, D]."""

    def __init__(self):
        self.asked = []

    def __call__(self, x, seq_len=None):
        self.asked.append(seq_len)
        turn = np.tile(angles(np.arange(seq_len), x.shape[3]), 2)[None, :, None]
        return tensor(np.cos(turn)), tensor(np.sin(turn))


def rope(q, k, rotary, positions=None, cached=None, degree=-1):
    cache = None if cached is None else (paddle.zeros([q.shape[0], cached, *k.shape[2:]]),) * 2
    return pf.fusion_rope(q, k, k, None, None if positions is None else ids(positions), cache, rotary, degree)


@pytest.mark.parametrize(
    ("given", "positions", "rows"),
    [
        ({}, [[0, 1, 2]], 3),
        ({"cached": 0}, [[0, 1, 2]], 3),
        ({"cached": 5}, [[5, 6, 7]], 8),
        ({"cached": 5, "positions": [[2, 3, 4], [5, 6, 7]]}, None, 8),
        ({"positions": [[40, 0, 3], [1, 1, 2]]}, None, 41),
        ({"positions": [3, 4, 5], "degree": 4}, None, 12),
        ({"degree": 2}, [[0, 1, 2]], 6),
    ],
)
def test_fusion_rope(given, positions, rows):
    turn, theirs = angles(positions or given["positions"], 8), ModelRotary()
    for rotary in (theirs, RotaryEmbedding(8)):
        inputs = randn(2, 3, 4, 8, trainable=True), randn(2, 3, 2, 8, seed=1, trainable=True)
        before = [x.detach().clone() for x in inputs]
        outputs = rope(*inputs, rotary, **given)
        paddle.autograd.backward(list(outputs), before)
        for x, kept, rotated in zip(inputs, before, outputs, strict=True):
            assert_close(x, kept, 0)
            assert_close(rotated, rotate(x, turn))
            assert_close(x.grad, rotate(x, -turn))
    assert theirs.asked == [rows]


@pytest.mark.parametrize("dtype", TOLERANCE)
def test_one_token_in_any_dtype(dtype):
    x = tensor([[[[1, 0]]]], dtype)
    q, k = rope(x, x, RotaryEmbedding(2), cached=3)
    assert q.dtype == k.dtype == x.dtype
    assert_close(k, [[[[np.cos(3), np.sin(3)]]]], TOLERANCE[dtype])


def test_dynamic_ntk_sees_the_cache_and_the_degree():
    q = randn(1, 2, 1, 8)
    rotary = RotaryEmbedding(8, scaling={"type": "dynamic", "factor": 2}, max_position_embeddings=16)
    assert_close(rope(q, q, rotary, cached=30)[0], rotate(q, angles([[30, 31]], 8, 43267.49)))
    assert_close(rope(q, q, rotary, [[4, 5]], degree=16)[0], rotate(q, angles([[4, 5]], 8, 43267.49)))


def test_mrope_positions():
    q, rotary = randn(1, 1, 1, 8), RotaryEmbedding(8, scaling={"mrope_section": [2, 1, 1]})
    assert_close(rope(q, q, rotary, [[[3]], [[50]], [[700]]])[0], rotate(q, angles(1, 8) * [3, 3, 50, 700]))


def test_a_far_position_builds_no_long_table(cpu_only):
    q = randn(1, 1, 1, 8)
    tracemalloc.start()
    rotated, _ = rope(q, q, RotaryEmbedding(8), [[3_000_000]])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**22
    assert_close(rotated, rotate(q, angles([[3_000_000]], 8)))


def test_a_fused_table_is_used_on_gcu_only():
    class Fused(ModelRotary):
        def get_fused_cos_sin(self, x, seq_len=None):
            turn = angles(np.arange(32), 8)  # the whole table, whatever was asked for
            return tensor(np.concatenate([np.cos(turn), np.sin(turn)], axis=1))

    q, rotary = randn(1, 2, 2, 8), Fused()
    assert_close(rope(q, q, rotary, cached=4)[0], rotate(q, angles([[4, 5]], 8)))
    assert rotary.asked == ([] if pf.get_env_device() == "gcu" else [6])


@pytest.mark.parametrize("positions", [[[0, 4]], [[0, -1]]])
def test_a_position_outside_a_fixed_table_is_named(cpu_only, positions):
    q = randn(1, 2, 1, 8)
    with pytest.raises(
        ValueError, match=rf"position_ids holds {positions[0][1]}; expected values in \[0, 4\)"
    ):
        rope(q, q, lambda x, seq_len: ModelRotary()(x, 4), positions)


@pytest.mark.parametrize("with_ids", [False, True])
def test_fusion_rope_in_a_graph_of_unknown_length(with_ids):
    rotary = RotaryEmbedding(8)

    def run(q, cache, positions):
        return pf.fusion_rope(q, q, q, None, positions if with_ids else None, (cache, cache), rotary)[0]

    heads = paddle.static.InputSpec([None, None, 2, 8])
    spec = [heads, heads, paddle.static.InputSpec([None, None], "int64")]
    static = paddle.jit.to_static(run, input_spec=spec, full_graph=True, backend=None)
    for length in (3, 17):
        q, positions = randn(1, length, 2, 8), np.arange(length)[None] + (50 if with_ids else length)
        assert_close(static(q, q, ids(positions)), rotate(q, angles(positions, 8)))


@pytest.mark.parametrize("neox", [False, True])
@pytest.mark.parametrize("time_major", [False, True])
@pytest.mark.parametrize("table_shape", [None, (9, 8), (1, 9, 1, 8)])
@pytest.mark.parametrize("positions", [None, [[8, 0, 2], [4, 4, 1]]])
def test_paddles_signature(neox, time_major, table_shape, positions):
    tables, pairs = (None, None), angles(np.arange(9), 8, 500)
    if table_shape:
        full = (pairs.repeat(2, -1) if neox else np.tile(pairs, 2)).reshape(table_shape)
        tables = tensor(np.sin(full)), tensor(np.cos(full))
    turn = pairs[np.array(positions or [[0, 1, 2]])]
    turn = turn.swapaxes(0, 1) if time_major else turn
    inputs = [randn(*((3, 2) if time_major else (2, 3)), heads, 8, seed=heads) for heads in (4, 2, 1)]
    outputs = pf.fused_rotary_position_embedding(
        *inputs, *tables, positions and ids(positions), neox, time_major, 500.0
    )
    for x, rotated in zip(inputs, outputs, strict=True):
        assert_close(rotated, rotate(x, turn, interleaved=neox))


def test_paddles_defaults_pair_neighbours_and_leave_k_and_v_out():
    q = randn(1, 300, 1, 8, dtype="bfloat16")
    rotated, k, v = pf.fused_rotary_position_embedding(q)
    assert k is v is None
    assert_close(rotated, rotate(q, angles([range(300)], 8), interleaved=True), 2**-8)


def test_sin_without_cos_is_named():
    with pytest.raises(TypeError, match="cos is of type NoneType"):
        pf.fused_rotary_position_embedding(randn(1, 2, 1, 8), sin=randn(2, 8))


@pytest.mark.parametrize("batched", [False, True])
def test_vision_tables_turn_by_row_and_column(batched):
    grid, q = np.array([[0, 0], [0, 1], [1, 0], [7, 3], [2, 9]]), randn(2, 5, 3, 8)
    turn = np.concatenate([angles([grid[:, 0]], 4), angles([grid[:, 1]], 4)], -1)
    rotated, _ = rope(q, q, RotaryEmbedding.for_vision(8), grid.T[:, None] if batched else grid)
    assert_close(rotated, rotate(q, turn))


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({}, "position_ids is None; expected rows and columns"),
        ({"cached": 2}, "position_ids is None; expected rows and columns"),
        ({"positions": [[0, 1, 2]]}, r"position_ids has shape \[1, 3\]; expected \[S, 2\]"),
        ({"positions": [[0, 1]] * 4}, r"position_ids has shape \[4, 2\]; expected positions of 3 tokens"),
    ],
)
def test_vision_tables_name_the_positions_that_they_need(given, message):
    with pytest.raises(ValueError, match=message):
        rope(randn(1, 3, 2, 8), randn(1, 3, 2, 8), RotaryEmbedding.for_vision(8), **given)
