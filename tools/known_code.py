"""Records the libraries' code that `patch` knows: `python -m tools.known_code`.

It patches each model of tests/integrations/tiny.py, and writes the fingerprint of every function that the
walk reaches. To record code is to vouch for it, so first read what the diff names. A layer's forward must
treat every length, batch and value alike, change no state, and branch only on settings and on the kind of
its arguments.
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
