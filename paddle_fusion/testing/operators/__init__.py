"""One module for each family of operators, with its `OPERATORS`, `CASES` and `BENCHMARKS`."""

from importlib import import_module

from ..spec import Operator

_MODULES = (
    "norm",
    "activation",
    "rope",
    "attention",
    "linear_attention",
    "softmax",
    "penalty",
    "sample",
    "cross_entropy",
    "linear",
    "moe",
    "cache",
    "paged",
    "decoder",
)
FAMILIES = [import_module(f".{name}", __name__) for name in _MODULES]
OPERATORS: dict[str, Operator] = {entry.name: entry for family in FAMILIES for entry in family.OPERATORS}
