"""Saves each converted page in a small file, so that a killed job can resume."""

from __future__ import annotations

import hashlib
import json
import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import TextIO

from platformdirs import user_cache_path

from paddle_fusion.documents.page import Reading


@contextmanager
def written_whole(path: Path, scratch: Path) -> Iterator[TextIO]:
    """The file is written in `scratch`, on the same file system, and takes its name only when it is whole."""
    scratch.mkdir(0o700, parents=True, exist_ok=True)
    partial = scratch / f"{os.urandom(8).hex()}.part"
    try:
        with partial.open("w", encoding="utf-8", newline="") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


class Journal:
    """It lies beside the output files or, with none, in the user's cache. Only its owner may read it."""

    def __init__(self, paths: Sequence[str], output: Path | None, options: object) -> None:
        name = f".paddle-fusion-{_hashed((sorted(map(os.path.abspath, paths)), options))}"  # each job its own
        self.folder = (output or user_cache_path("paddle_fusion") / "convert") / name

    def load(self, key: object) -> Reading | None:
        try:
            return Reading(**json.loads((self.folder / _hashed(key)).read_bytes()))
        except (OSError, TypeError, ValueError):
            return None

    def save(self, key: object, reading: Reading) -> None:
        with written_whole(self.folder / _hashed(key), self.folder) as file:
            json.dump(asdict(reading), file)

    def delete(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)


def _hashed(key: object) -> str:
    return hashlib.sha256(ascii(key).encode()).hexdigest()[:32]
