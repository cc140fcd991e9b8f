"""One module for each family of operators, with its `OPERATORS`, `CASES` and `BENCHMARKS`."""

from ..spec import Operator
from . import activation, attention, cache, cross_entropy, linear, norm, penalty, rope, softmax

FAMILIES = (norm, activation, rope, attention, softmax, penalty, cross_entropy, linear, cache)
OPERATORS: dict[str, Operator] = {entry.name: entry for family in FAMILIES for entry in family.OPERATORS}
