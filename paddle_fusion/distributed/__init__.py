"""Context parallelism: splitting one long sequence across several ranks."""

from paddle_fusion.distributed.context_parallel import (
    context_parallel_attention,
    gather_sequence,
    shard_positions,
    shard_sequence,
)

__all__ = ["context_parallel_attention", "gather_sequence", "shard_positions", "shard_sequence"]
