import numpy as np
import paddle
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import paddle_fusion as pf
from paddle_fusion.rotary import RotaryPositionEmbedding, apply_fused_qkv_rotary_pos_emb, apply_rotary_pos_emb
from tests.rotary.oracle import TOLERANCE, angles, assert_close, ids, randn, rotate, tensor, wide, zigzag

FORMATS = ["sbhd", "bshd", "thd"]
FREQS = RotaryPositionEmbedding(8)(16)
ANGLE_ERROR = 1e-4  # of float32 angles near position 900


def problem(tensor_format, starts, cp_size, cp_rank):
    """Each token's position, in the shape of the token axes, and the call's options."""
    lengths = [12, 0, 6] if tensor_format == "thd" else [12] * 3
    rows = [zigzag(n, cp_size, cp_rank) + start for n, start in zip(lengths, starts or [0] * 3, strict=True)]
    options = {"tensor_format": tensor_format, "cp_size": cp_size, "cp_rank": cp_rank}
    options["start_positions"] = ids(starts, "int32") if starts else None
    if tensor_format == "thd":
        return np.concatenate(rows), options | {"cu_seqlens": ids([0, 12, 12, 18], "int32")}
    return np.stack(rows, axis=tensor_format.index("b")), options


PLACEMENTS = pytest.mark.parametrize(
    "placement",
    [(None, 1, 0), ([3, 0, 9], 1, 0), ([900, 0, 5], 1, 0), (None, 3, 0), ([3, 0, 9], 3, 1)],
    ids=["plain", "offsets", "far-offsets", "shard", "shard-with-offsets"],
)


@pytest.mark.parametrize("interleaved", [False, True])
def test_angles(interleaved):
    freqs = RotaryPositionEmbedding(16, 0.5, rotary_base=500, interleaved=interleaved)(5, offset=3)
    pairs = angles(np.arange(3, 8), 8, 500)[:, None, None]
    assert_close(freqs, pairs.repeat(2, -1) if interleaved else np.tile(pairs, 2), 1e-6)


@pytest.mark.parametrize(
    ("factor", "trained", "length", "divisor"),
    [(2, 8, 4, 2), (2, 8, 16, 2), (2, 8, 24, 3), (2, None, 24, 1), (None, 8, 24, 1)],
)
def test_interpolation(factor, trained, length, divisor):
    assert_close(
        RotaryPositionEmbedding(2, 1.0, factor, trained)(length)[:, 0, 0, 0], np.arange(length) / divisor
    )


@pytest.mark.filterwarnings("ignore:amp_guard")
def test_angles_stay_float32_in_a_bfloat16_model():
    paddle.set_default_dtype("bfloat16")
    try:
        embedding = RotaryPositionEmbedding(4).to(dtype="bfloat16")
        with paddle.amp.auto_cast(level="O2", dtype="bfloat16"):
            freqs = embedding(2050)
    finally:
        paddle.set_default_dtype("float32")
    assert_close(freqs[2049, 0, 0], [2049, 20.49] * 2, 1e-6)


@PLACEMENTS
@pytest.mark.parametrize("tensor_format", FORMATS)
@pytest.mark.parametrize(("interleaved", "width"), [(False, 12), (True, 12), (False, 6), (True, 6)])
@pytest.mark.parametrize("fused", [False, True])
def test_forward_and_backward(tensor_format, placement, interleaved, width, fused):
    positions, options = problem(tensor_format, *placement)
    t, upstream = randn(*positions.shape, 2, 12, trainable=True), randn(*positions.shape, 2, 12, seed=1)
    freqs = RotaryPositionEmbedding(width, interleaved=interleaved)(1000)
    rotated = apply_rotary_pos_emb(t, freqs, interleaved=interleaved, fused=fused, **options)
    rotated.backward(upstream)
    assert_close(rotated, rotate(t, angles(positions, width), interleaved), ANGLE_ERROR)
    assert_close(t.grad, rotate(upstream, -angles(positions, width), interleaved), ANGLE_ERROR)


@PLACEMENTS
@pytest.mark.parametrize("tensor_format", FORMATS)
@pytest.mark.parametrize(("interleaved", "queries", "key_width"), [(False, 3, None), (True, 1, 4)])
def test_packed_qkv(backend, tensor_format, placement, interleaved, queries, key_width):
    positions, options = problem(tensor_format, *placement)
    qkv = randn(*positions.shape, 2, (queries + 2) * 8, trainable=True)
    q_freqs = k_freqs = RotaryPositionEmbedding(8, interleaved=interleaved)(1000)
    q_angles = k_angles = angles(positions, 8)
    if key_width:
        k_freqs = RotaryPositionEmbedding(key_width, rotary_base=50, interleaved=interleaved)(950)
        k_angles = angles(positions, key_width, 50)
    outputs = apply_fused_qkv_rotary_pos_emb(
        qkv, q_freqs, k_freqs, [queries * 8, 8, 8], interleaved=interleaved, **options
    )
    upstream = [randn(*x.shape, seed=seed) for seed, x in enumerate(outputs, 1)]
    paddle.autograd.backward(list(outputs), upstream)

    parts, gradients = np.split(wide(qkv), [queries * 8, queries * 8 + 8], axis=-1), []
    for output, part, dy, turn in zip(
        outputs, parts, upstream, (q_angles, k_angles, 0 * k_angles), strict=True
    ):
        assert_close(output, rotate(part.reshape(*positions.shape, -1, 8), turn, interleaved), ANGLE_ERROR)
        gradients.append(rotate(dy, -turn, interleaved).reshape(part.shape))
    assert_close(qkv.grad, np.concatenate(gradients, axis=-1), ANGLE_ERROR)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float64"])
def test_other_dtypes_rotate_by_unrounded_angles(dtype):
    t, freqs = randn(2, 1, 2, 24, dtype=dtype, trainable=True), RotaryPositionEmbedding(8)(3000)
    options = {"start_positions": ids([2049])}
    turn, tolerance = wide(freqs)[2049:2051, 0, :, :4], TOLERANCE[dtype]
    rotated = apply_rotary_pos_emb(t, freqs, fused=True, **options)
    rotated.backward(t.detach())
    q, _, _ = apply_fused_qkv_rotary_pos_emb(t, freqs, freqs, [8, 8, 8], **options)
    assert rotated.dtype == t.grad.dtype == q.dtype == t.dtype
    assert_close(rotated, rotate(t, turn), tolerance)
    assert_close(t.grad, rotate(t, -turn), tolerance)
    assert_close(q, rotate(wide(t)[..., :8], turn), tolerance)


@settings(derandomize=True, deadline=None, max_examples=60, database=None)
@given(st.lists(st.integers(0, 4), max_size=5), st.integers(1, 3), st.integers(0, 2), st.integers(0, 3))
def test_any_packing_equals_its_sequences_one_by_one(units, cp_size, cp_rank, padding):
    lengths, cp_rank = np.array(units, int) * (2 * cp_size if cp_size > 1 else 1), cp_rank % cp_size
    positions = np.concatenate([*(zigzag(n, cp_size, cp_rank) for n in lengths), np.zeros(padding)])
    t, freqs = randn(len(positions), 2, 8), RotaryPositionEmbedding(8)(24)
    rotated = apply_rotary_pos_emb(
        t, freqs, "thd", None, False, True, ids([0, *lengths.cumsum()]), cp_size, cp_rank
    )
    assert_close(rotated, rotate(t, angles(positions, 8)))


@pytest.mark.parametrize("shape", [(0, 2), (3, 0)])
@pytest.mark.parametrize("with_starts", [False, True])
def test_empty_input(shape, with_starts):
    x, starts = randn(*shape, 2, 24), ids([1] * shape[1]) if with_starts else None
    outputs = apply_fused_qkv_rotary_pos_emb(x, FREQS, FREQS.clone(), [8, 8, 8], start_positions=starts)
    assert [y.shape for y in outputs] == [[*shape, 2, 8]] * 3
    assert apply_rotary_pos_emb(x, FREQS, start_positions=starts, fused=True).shape == x.shape


def test_padding_passes_through_angles_that_start_late():
    t, freqs = randn(5, 1, 8), RotaryPositionEmbedding(8)(3, offset=7)
    rotated = apply_rotary_pos_emb(t, freqs, "thd", cu_seqlens=ids([0, 3]))
    assert_close(rotated, rotate(t, angles([7, 8, 9, 0, 0], 8)))


def test_two_ranks_share_a_packed_sequence_or_refuse_it():
    t, freqs = tensor([[[1, 0]]] * 4), RotaryPositionEmbedding(2)(8)
    for rank, positions in enumerate([[0, 1, 6, 7], [2, 3, 4, 5]]):
        rotated = apply_rotary_pos_emb(t, freqs, "thd", cu_seqlens=ids([0, 8]), cp_size=2, cp_rank=rank)
        assert_close(rotated[:, 0, 1], np.sin(positions))
    with pytest.raises(ValueError, match="sequence of 7 tokens; expected a multiple of 4"):
        apply_rotary_pos_emb(t, freqs, "thd", cu_seqlens=ids([0, 7]).cpu(), cp_size=2)


def test_packed_input_is_one_kernel_call(native):
    x, offsets = randn(512, 2, 24), ids(np.arange(0, 513, 2))
    with pf.record_backends() as served:
        apply_rotary_pos_emb(x, FREQS, "thd", fused=True, cu_seqlens=offsets)
        apply_rotary_pos_emb(x, FREQS, "thd", fused=False, cu_seqlens=offsets)
        apply_fused_qkv_rotary_pos_emb(x, FREQS, FREQS, [8, 8, 8], "thd", cu_seqlens=offsets)
    assert served == {("rope", "cpu"): 1, ("rope", "paddle"): 1, ("rope_qkv", "cpu"): 1}


def test_changed_angles_are_never_served_from_old_tables():
    t, freqs = randn(6, 1, 2, 8), RotaryPositionEmbedding(8)(6)
    for length, scale in ((3, 1), (6, 1), (2, 1), (6, 2), (4, 0.5)):
        freqs.set_value(wide(RotaryPositionEmbedding(8)(6)).astype("float32") * scale)
        rotated = apply_rotary_pos_emb(t[:length], freqs, fused=True)
        assert_close(rotated, rotate(t[:length], angles(np.arange(length)[:, None] * scale, 8)))


def test_learned_angles_get_a_gradient():
    t, freqs = tensor([[[1, 0]]] * 3), tensor(np.full((2, 1, 1, 2), 0.5), trainable=True)
    apply_rotary_pos_emb(t, freqs, "thd", fused=True, cu_seqlens=ids([0, 2, 3])).sum().backward()
    assert_close(freqs.grad[:, 0, 0], np.outer([2, 1], [-np.sin(0.5), np.cos(0.5)]))


@pytest.mark.parametrize("tensor_format", FORMATS)
def test_a_static_graph_finds_positions_without_reading_them(tensor_format):
    positions, options = problem(tensor_format, [3, 0, 9], 3, 1)
    positions = np.append(positions, [0, 0]) if tensor_format == "thd" else positions
    t, embedding = randn(*positions.shape, 2, 8), RotaryPositionEmbedding(8)

    def run(t, starts, offsets):
        return apply_rotary_pos_emb(t, embedding(32), tensor_format, starts, False, True, offsets, 3, 1)

    static = paddle.jit.to_static(run, full_graph=True, backend=None)
    assert_close(
        static(t, options["start_positions"], options.get("cu_seqlens")), rotate(t, angles(positions, 8))
    )
    assert np.isnan(wide(static(t, ids([30, 30, 30], "int32"), options.get("cu_seqlens")))).any()
    for offsets in ([0, 12, 6, 18], [0, 12, 12, 30], [0, 11, 12, 18]) if tensor_format == "thd" else ():
        assert np.isnan(wide(static(t, options["start_positions"], ids(offsets, "int32")))).all()


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ((17, 1), {}, "has 16 rows; expected at least 17, for position 16"),
        ((4, 2), {"start_positions": ids([0, 13])}, "for position 16"),
        ((10, 1), {"cp_size": 2}, "for position 19"),
        ((4, 2), {"start_positions": ids([0, -1])}, "start_positions holds -1"),
        ((4, 2), {"start_positions": ids([0, 2**63 - 1])}, "start_positions holds 9223372036854775807"),
        ((4, 2), {"start_positions": ids([0])}, "one entry per sequence"),
        ((5, 1), {"cp_size": 2}, "5 tokens; expected an even number"),
        ((4, 1), {"cp_size": 2, "cp_rank": 2}, "cp_rank is 2"),
        ((4, 1), {"tensor_format": "bhsd"}, "tensor_format is 'bhsd'"),
        ((4, 1), {"cu_seqlens": ids([0, 4])}, "with 'thd' only"),
        ((8,), {}, "cu_seqlens is None"),
        ((8,), {"cu_seqlens": ids([0, 5, 3, 8])}, "falls from 5 to 3"),
        ((8,), {"cu_seqlens": ids([0, 5, 9])}, "ends at 9; expected at most 8"),
        ((8,), {"cu_seqlens": ids([0, 20]), "cp_size": 2}, "ends at 20; expected at most 16"),
        ((8,), {"cu_seqlens": ids([3, 8])}, "start at 0"),
        ((8,), {"cu_seqlens": ids([])}, "cu_seqlens is empty"),
        ((8,), {"cu_seqlens": tensor([0, 8])}, "cu_seqlens has dtype float32"),
        ((20,), {"cu_seqlens": ids([0, 3, 20])}, "for position 16"),
    ],
)
def test_bad_positions_are_named(cpu_only, shape, options, message):
    x, options = randn(*shape, 1, 24), {"tensor_format": "thd" if len(shape) == 1 else "sbhd"} | options
    with pytest.raises((ValueError, TypeError), match=message):
        apply_rotary_pos_emb(x, FREQS, fused=True, **options)
    with pytest.raises((ValueError, TypeError), match=message):
        apply_fused_qkv_rotary_pos_emb(x, FREQS, FREQS, [8, 8, 8], **options)


@pytest.mark.parametrize("widths", [[8, 8], [8, 8, 4], [12, 8, 4], [16, 8, 8], [24, 0, 0], 8])
def test_a_bad_split_is_named(widths):
    with pytest.raises(ValueError, match="qkv_split_arg_list"):
        apply_fused_qkv_rotary_pos_emb(randn(2, 1, 1, 24), FREQS, FREQS, widths)


def test_angles_wider_than_a_head_are_named():
    with pytest.raises(ValueError, match="freqs has 8 channels"):
        apply_rotary_pos_emb(randn(2, 1, 1, 6), FREQS)
