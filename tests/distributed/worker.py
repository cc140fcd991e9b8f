"""One rank of a real job. It runs every check, and writes each outcome to FOLDER/RANK.json."""

import json
import socket
import sys
import traceback
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from paddle.distributed import fleet

import paddle_fusion as pf
from paddle_fusion.distributed import (
    context_parallel_attention,
    gather_sequence,
    shard_positions,
    shard_sequence,
)
from paddle_fusion.rotary import RotaryEmbedding, RotaryPositionEmbedding, apply_rotary_pos_emb
from tests.rotary import oracle
from tests.rotary.oracle import TOLERANCE, angles, assert_close, ids, randn, rotate, tensor, wide, zigzag

LENGTH = 24


def own_rows(group=None):
    return zigzag(LENGTH, dist.get_world_size(group), dist.get_rank(group))


def sharding():
    assert shard_positions(LENGTH).tolist() == own_rows().tolist()
    for dtype in (*TOLERANCE, "int64", "bool"):
        full = tensor(np.arange(2 * LENGTH).reshape(2, LENGTH) % 7, dtype)
        shard = shard_sequence(full, -1)
        whole = gather_sequence(shard, -1)
        assert shard.dtype == whole.dtype == full.dtype
        assert_close(shard, wide(full)[:, own_rows()], 0)
        assert_close(whole, full, 0)


def gradient_of_gathering():
    for dtype in ("float32", "bfloat16"):
        shard = randn(1, len(own_rows()), 3, dtype=dtype, trainable=True)
        upstream = randn(1, LENGTH, 3, dtype=dtype)
        gather_sequence(shard).backward(upstream)
        assert_close(shard.grad, wide(upstream)[:, own_rows()], 0)


def packed_rope():
    full, offsets = randn(96, 2, 8), ids([0, 24, 24, 72])
    ranks = {"cp_size": dist.get_world_size(), "cp_rank": dist.get_rank()}
    shard = shard_sequence(full, 0, cu_seqlens=offsets)
    rotated = apply_rotary_pos_emb(shard, RotaryPositionEmbedding(8)(48), "thd", cu_seqlens=offsets, **ranks)
    expected = rotate(full, angles([*range(24), *range(48), *[0] * 24], 8))
    assert_close(gather_sequence(rotated, 0, cu_seqlens=offsets), expected)


def attention(causal, dtype="float32", kv_heads=2, scale=None, trainable="qkv", group=None):
    sizes, rows = {"q": 4, "k": kv_heads, "v": kv_heads}, own_rows(group)
    full = [randn(2, LENGTH, heads, 8, seed=seed, dtype=dtype) for seed, heads in enumerate(sizes.values())]
    shards = [tensor(wide(x)[:, rows], dtype, name in trainable) for name, x in zip(sizes, full, strict=True)]
    upstream, visible = randn(2, LENGTH, 4, 8, seed=9, dtype=dtype), np.tri(LENGTH) if causal else True
    output = context_parallel_attention(*shards, causal=causal, scale=scale, group=group)
    assert output.dtype == full[0].dtype
    assert_close(output, oracle.attend(*full, visible, scale=scale)[0][:, rows], TOLERANCE[dtype])
    output.backward(shard_sequence(upstream, group=group))
    for x, expected in zip(shards, oracle.attention_gradients(*full, upstream, visible, scale), strict=True):
        if not x.stop_gradient:
            assert x.grad.dtype == x.dtype
            assert_close(x.grad, expected[:, rows], TOLERANCE[dtype] * (scale or 1) ** 2)


def masked(causal, offsets=None, padded=False):
    """Rows hide their first keys and their last, so that some queries see none."""
    length, rows = 4 * LENGTH, np.arange(4 * LENGTH)
    packing = {"cu_seqlens": offsets and ids(offsets)}
    kept = np.stack([rows >= 30, rows < 41]) | (not padded)
    sequence = np.searchsorted(offsets or [0, length], rows, "right")
    visible = (sequence[:, None] == sequence) & (sequence < len(offsets or [0, 0])) & kept[:, None, None]
    visible = visible & (np.tri(length, dtype=bool) | (not causal))
    full = [randn(2, length, heads, 8, seed=seed, trainable=True) for seed, heads in enumerate((4, 2, 2))]
    shards = [tensor(wide(shard_sequence(x, **packing)), trainable=True) for x in full]
    mask = shard_sequence(tensor(kept, "int64"), **packing) if padded else None
    output, upstream = (
        context_parallel_attention(*shards, causal=causal, padding_mask=mask, **packing),
        randn(2, length, 4, 8),
    )
    output.backward(shard_sequence(upstream, **packing))
    expected = [oracle.attend(*full, visible)[0], *oracle.attention_gradients(*full, upstream, visible, None)]
    for found, wanted in zip([output, *(x.grad for x in shards)], expected, strict=True):
        assert_close(gather_sequence(found, **packing), wanted)


def last_two_ranks():
    """Paddle's Gloo groups all meet under the same keys, a race, so this one gets a store of its own."""
    rank, size = dist.get_rank(), dist.get_world_size()
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = ids([probe.getsockname()[1]])
    dist.broadcast(port, 0)
    store = paddle.base.core.TCPStore("127.0.0.1", port.item(), rank == 0, size)
    with mock.patch.object(dist.collective, "_default_store", store):
        group = dist.new_group([size - 2, size - 1])
    dist.barrier()
    return group


def within_a_group():
    group = last_two_ranks()
    if not group.is_member():
        with pytest.raises(ValueError, match="group holds ranks"):
            shard_positions(LENGTH, group)
        return
    attention(True, group=group)
    topology = mock.create_autospec(fleet.HybridCommunicateGroup, instance=True)
    topology.get_sep_parallel_world_size.return_value = 2
    topology.get_sep_parallel_group.return_value = group
    full = randn(1, LENGTH, 2, 8)
    x, rotated = shard_sequence(full, group=group), rotate(full, angles([range(LENGTH)], 8))
    with mock.patch.object(fleet.fleet, "_hcg", topology, create=True):
        q, k = pf.fusion_rope(x, x, x, None, None, None, RotaryEmbedding(8), 2)
        output = pf.fusion_flash_attention(q, {"context_parallel_degree": 2}, k, x, None, False)
    expected = oracle.attend(rotated, rotated, full, np.tri(LENGTH))[0].reshape(1, LENGTH, 16)
    assert_close(gather_sequence(output, group=group), expected)


def a_rank_holds_only_blocks():
    q = randn(1, len(own_rows()), 2, 8, trainable=True)
    with (
        mock.patch("paddle_fusion.distributed.context_parallel.attention", wraps=pf.attention) as attend,
        mock.patch.object(dist, "recv", wraps=dist.recv) as receive,
        mock.patch.object(dist, "broadcast", wraps=dist.broadcast) as broadcast,
        mock.patch.object(dist, "all_gather", wraps=dist.all_gather) as gather,
    ):
        context_parallel_attention(q, q * 2, q * 3).sum().backward()
    assert {call.args[1].shape[1] for call in attend.call_args_list} == {q.shape[1]}
    assert {call.args[0].size for call in receive.call_args_list + broadcast.call_args_list} == {2 * q.size}
    assert all(call.args[1].dtype == paddle.int64 for call in gather.call_args_list)  # shapes, not data


def a_layer_on_fusion_ops():
    def run(x, degree):
        weight = tensor(np.random.default_rng(1).standard_normal((16, 32)) / 4, trainable=True)
        q, k, v = (x @ weight).reshape([1, -1, 4, 8]).split([2, 1, 1], axis=2)
        q, k = pf.fusion_rope(q, k, v, x, None, None, RotaryEmbedding(8), degree)
        output = pf.fusion_flash_attention(q, {"context_parallel_degree": degree}, k, v, None, False)
        output.square().sum().backward()
        return output, weight.grad

    x = randn(1, LENGTH, 16)
    (expected, expected_gradient), (output, gradient) = (
        run(x, -1),
        run(shard_sequence(x), dist.get_world_size()),
    )
    dist.all_reduce(gradient)
    assert_close(gather_sequence(output), expected)
    assert_close(gradient, expected_gradient, 1e-4)


def errors_reach_every_rank():
    with pytest.raises(ValueError, match=f"25 tokens; expected a multiple of {2 * dist.get_world_size()}"):
        shard_sequence(randn(1, 25))
    with pytest.raises(ValueError, match="cu_seqlens has a sequence of 7 tokens"):
        shard_sequence(randn(1, LENGTH), cu_seqlens=ids([0, 7]))
    odd, uneven = randn(1, 3, 2, 8), randn(1, 2 + 2 * dist.get_rank(), 2, 8)
    with pytest.raises(ValueError, match="expected a multiple of"):
        context_parallel_attention(odd, odd, odd, causal=True)
    with pytest.raises(ValueError, match="expected an even number"):
        pf.fusion_rope(odd, odd, odd, None, None, None, RotaryEmbedding(8), dist.get_world_size())
    for call in (partial(context_parallel_attention, uneven, uneven), gather_sequence):
        with pytest.raises(ValueError, match=r"on rank 0 but .* on rank 1"):
            call(uneven)


CHECKS = {
    "sharding": sharding,
    "gradient-of-gathering": gradient_of_gathering,
    "packed-rope": packed_rope,
    "errors-reach-every-rank": errors_reach_every_rank,
    **{f"causal-{dtype}": partial(attention, True, dtype) for dtype in TOLERANCE},
    "not-causal": partial(attention, False),
    "not-causal-equal-heads": partial(attention, False, kv_heads=4),
    "large-scores": partial(attention, True, "float64", kv_heads=1, scale=20.0),
    "frozen-keys": partial(attention, True, trainable="qv"),
    **{
        f"{name}-{'causal' if causal else 'whole'}": partial(masked, causal, **options)
        for causal in (True, False)
        for name, options in {
            "padded": {"padded": True},
            "packed": {"offsets": [0, 24, 24, 72]},
            "packed-and-padded": {"offsets": [0, 48, 96], "padded": True},
        }.items()
    },
    "a-rank-holds-only-blocks": a_rank_holds_only_blocks,
    "a-layer-on-fusion-ops": a_layer_on_fusion_ops,
    "within-a-group": within_a_group,
}


def main(folder):
    dist.init_parallel_env()
    outcomes = {}
    for name, check in CHECKS.items():
        try:
            check()
            outcomes[name] = "passed"
        except (Exception, pytest.fail.Exception):
            outcomes[name] = traceback.format_exc()
        Path(folder, f"{dist.get_rank()}.json").write_text(json.dumps(outcomes))
    dist.barrier()


if __name__ == "__main__":
    main(sys.argv[1])
