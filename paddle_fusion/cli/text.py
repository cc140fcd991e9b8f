"""Plain-text tables and progress messages for `info`, `check` and `bench`."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator, Sequence

from paddle_fusion.testing.cases import Case


def table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def with_progress(verb: str, cases: Iterable[Case], operators: Sequence[str]) -> Iterator[Case]:
    """The cases of these operators, announced on stderr as their turn comes."""
    chosen = sorted((c for c in cases if c.operator in operators), key=lambda c: operators.index(c.operator))
    for done, case in enumerate(chosen):
        if done == 0 or case.operator != chosen[done - 1].operator:
            print(f"[{done}/{len(chosen)}] {verb} {case.operator}", file=sys.stderr, flush=True)
        yield case
