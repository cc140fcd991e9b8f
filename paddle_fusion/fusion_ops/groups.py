"""Finds the process group for context parallelism when a model's config gives only the degree."""

from __future__ import annotations

import paddle.distributed as dist
from paddle.distributed import fleet
from paddle.distributed.communication.group import Group


def sequence_group(degree: int) -> Group | None:
    """Fleet's "sep" group, as in PaddleNLP; or None, the whole job, if that has `degree` ranks."""
    if dist.get_world_size() == degree:
        return None
    try:
        topology = fleet.get_hybrid_communicate_group()
    except AttributeError:  # `fleet.init` has not run
        topology = None
    if topology is None or topology.get_sep_parallel_world_size() != degree:
        raise ValueError(
            f"context_parallel_degree is {degree}; expected the number of ranks, {dist.get_world_size()}, "
            "or fleet's sep_degree"
        )
    return topology.get_sep_parallel_group()
