"""One module for each family of operators, with its `OPERATORS`, `CASES` and `BENCHMARKS`."""

from ..spec import Operator
from . import (
    activation,
    attention,
    cache,
    cross_entropy,
    decoder,
    linear,
    moe,
    norm,
    paged,
    penalty,
    rope,
    sample,
    softmax,
)

FAMILIES = (
    norm,
    activation,
    rope,
    attention,
    softmax,
    penalty,
    sample,
    cross_entropy,
    linear,
    moe,
    cache,
    paged,
    decoder,
)
OPERATORS: dict[str, Operator] = {entry.name: entry for family in FAMILIES for entry in family.OPERATORS}
