import pytest

from paddle_fusion.distributed import (
    context_parallel_attention,
    gather_sequence,
    shard_positions,
    shard_sequence,
)
from tests.rotary.oracle import assert_close, attend, causal, ids, randn


def test_one_process_holds_the_whole_sequence():
    x = randn(1, 7, 2, 8)
    shard = shard_sequence(x)
    output = gather_sequence(context_parallel_attention(shard, shard, shard, causal=True))
    assert shard_positions(7).tolist() == list(range(7))
    assert_close(output, attend(x, x, x, causal(7, 7))[0])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"axis": 2}, "axis is 2"),
        ({"group": 2}, "group is 2"),
        ({"cu_seqlens": ids([0, 6, 4])}, "falls from 6 to 4"),
        ({"cu_seqlens": ids([0, 12])}, "ends at 12"),
    ],
)
@pytest.mark.parametrize("function", [shard_sequence, gather_sequence])
def test_bad_input_is_named(function, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        function(randn(1, 8), **options)


@pytest.mark.parametrize("causal", [True, False])
def test_padding_and_packing_on_one_rank(causal):
    from tests.distributed.worker import masked

    masked(causal, offsets=[0, 24, 24, 72], padded=True)
