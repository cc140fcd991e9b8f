"""Reads a predictor's input ahead of its results, and notices when the caller changes it in between.

PaddleX reads a list as it goes. So a caller may edit the list between results, as a retry queue does, or
refill an image's buffer or file, as a camera loop does.
"""

from __future__ import annotations

import hashlib
import os
import pickle
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import paddle

Item = dict[str, object]  # an image and a query


class ReadAhead:
    """The items to process. Iterating over it records the state of each item at the time that it is read."""

    def __init__(self, items: list[Item]) -> None:
        self.items = items
        self._read: list[tuple[Item, bytes | None]] = []

    def __iter__(self) -> Iterator[Item]:
        for item in self.items:
            self._read.append((dict(item), _image_digest(item)))
            yield item

    def until_changed(self, inputs: object, start: int) -> Iterator[Item]:
        """The items, up to the first that is not what the caller's `inputs[start:]` now holds."""
        for index, item in enumerate(self.items):
            is_listed = (
                isinstance(inputs, list) and start + index < len(inputs) and inputs[start + index] is item
            )
            if index and (not is_listed or self._has_changed(index)):
                return
            yield item

    def _has_changed(self, index: int) -> bool:
        if index >= len(self._read):
            return False
        item, (copy, digest) = self.items[index], self._read[index]
        is_same = item.keys() == copy.keys() and all(item[key] is x for key, x in copy.items())
        return not is_same or _image_digest(item) != digest


def _image_digest(item: Item) -> bytes | None:
    """Of the pixels or the file. None for a bad image, for which PaddleX has its own error."""
    with suppress(Exception):
        digest = hashlib.sha256(pickle.dumps(item["image"]))
        for x in paddle.utils.flatten(item["image"]):
            if isinstance(x, str) and os.path.isfile(path := x.removeprefix("file://")):
                digest.update(Path(path).read_bytes())
        return digest.digest()
    return None
