"""What `patch` did."""

from __future__ import annotations

import re
from collections import defaultdict
from dataclasses import dataclass, field


@dataclass(repr=False)
class Report:
    """`replaced` and `left` map a layer's path to what it runs on now, or to why it was left.

    `notes` point out settings that cost speed or accuracy. A report is true if anything was replaced.
    """

    model: str
    replaced: dict[str, str] = field(default_factory=dict)
    left: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def __bool__(self) -> bool:
        return bool(self.replaced)

    def __repr__(self) -> str:
        sections = {
            "Replaced": _grouped(self.replaced),
            "Left alone": _grouped(self.left),
            "Notes": self.notes,
        }
        lines = [f"{self.model}: {'patched' if self else 'nothing to patch'}"]
        for title, entries in sections.items():
            if entries:
                lines += [f"{title}:", *(f"  {entry}" for entry in entries)]
        return "\n".join(lines)


def _grouped(entries: dict[str, str]) -> list[str]:
    """One line for the layers that differ only in their place in a list."""
    groups = defaultdict(list)
    for path, text in entries.items():
        groups[re.sub(r"(?<![^.])\d+(?![^.])", "*", path), text].append(path)
    return [
        f"{paths[0] or '(model)'}: {text}" if len(paths) == 1 else f"{pattern} ({len(paths)}): {text}"
        for (pattern, text), paths in groups.items()
    ]
