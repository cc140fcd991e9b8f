"""Regenerates known.json, the fingerprints of the library code that `patch` trusts.

    python -m tools.known_code

It patches each model of tests/integrations/tiny.py, and records every function that the layers' code can
reach. Recorded code is fused without tracing, so first review each function that the diff adds. A layer's
forward must not special-case any length, batch size or value, must change no state, and may branch only on
settings and on the types of its arguments.
"""

from __future__ import annotations

import argparse
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from unittest import mock

import paddle_fusion as pf
from paddle_fusion.integrations.forms.form import Declined
from paddle_fusion.integrations.verify import known
from paddle_fusion.integrations.verify.source import LIBRARIES


@contextmanager
def _recording(found: dict[str, str]) -> Iterator[None]:
    def record(name: str, fingerprint: str) -> None:
        if name.partition(".")[0] not in LIBRARIES:
            raise Declined(f"{name} is not a library's")
        found[name] = fingerprint

    with mock.patch.object(known, "require", record):
        yield


def fingerprints() -> dict[str, str]:
    os.environ["PADDLE_PDX_DISABLE_MODEL_SOURCE_CHECK"] = "True"
    from tests.integrations import tiny

    found: dict[str, str] = {}
    with _recording(found):
        for model in tiny.known_models():
            pf.patch(model, "float32", verbose=False)
    return dict(sorted(found.items()))


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    known.RECORD.write_text(json.dumps(fingerprints(), indent=0) + "\n", "utf-8")
