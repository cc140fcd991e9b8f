"""Which backends serve a case, also where its operator is composed of others."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import paddle_fusion as pf


def served_by(operator: str, run: Callable[[], object]) -> dict[str, Any]:
    """Runs it once. `composed_of` is empty if one kernel served the whole operator."""
    with pf.record_backends() as served:
        run()
    return {
        "backend": "+".join(sorted({backend for _, backend in served})),
        "composed_of": {name: backend for name, backend in served if name != operator},
    }
