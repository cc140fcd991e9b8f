"""Finds a job's input files, counts their pages, and assigns each a unique output path."""

from __future__ import annotations

import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import BinaryIO

from paddle_fusion.documents.files import STDIN, Document, open_file, selected

# In a folder, a file is taken by its name or its start. Many a text starts like some rare image format.
_NAME = re.compile(
    r".*\.(pdf|png|jpe?g|jp2|tiff?|bmp|gif|webp|hei[cf]|avif|p[bgpn]m)", re.IGNORECASE | re.DOTALL
)
_START = re.compile(
    rb"%PDF-|\x89PNG|\xff\xd8\xff|II[*+]\0|MM\0[*+]|GIF8[79]a|RIFF.{4}WEBP|.{4}ftyp(hei|avif|mif1)", re.DOTALL
)


@dataclass(slots=True)
class Input:
    name: str
    relative: str  # its output's place in the output folder, with its own suffix
    pages: int = 0
    error: str | None = None
    piped: BinaryIO | None = None  # a pipe's content, which can be read only once
    output: Path | None = None

    def open(self) -> AbstractContextManager[BinaryIO]:
        return nullcontext(self.piped) if self.piped else open_file(self.name)


def find_inputs(
    paths: Sequence[str], ranges: list[range] | None, password: str | None, stack: ExitStack
) -> list[Input]:
    """Each file once, in order. `stack` closes the pipes' copies."""
    inputs, seen = [], set()
    for path in paths:
        is_folder, has_any = path != STDIN and os.path.isdir(path), False
        for found in (
            _in_folder(path) if is_folder else [Input(path, "stdin" if path == STDIN else Path(path).name)]
        ):
            if (key := os.path.abspath(found.name)) in seen:
                has_any = True
                continue
            try:
                if not (is_folder or os.path.isfile(found.name)) or found.name == STDIN:
                    found.piped = stack.enter_context(open_file(found.name))
                if not found.error:
                    with found.open() as file:
                        found.pages = len(selected(ranges, len(Document(file, password))))
            except ValueError as error:
                found.error = str(error)
            seen.add(key)
            inputs.append(found)
            has_any = True
        if not has_any:
            inputs.append(Input(path, "", error="the folder holds no PDF and no image"))
    return inputs


def _in_folder(folder: str) -> Iterator[Input]:
    """Hidden files, and links to folders, are left out."""
    errors: list[OSError] = []
    for parent, folders, files in os.walk(folder, onerror=errors.append):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        for path in (os.path.join(parent, name) for name in sorted(files) if not name.startswith(".")):
            is_pipe = os.path.exists(path) and not os.path.isfile(path)  # which might never end
            if not is_pipe and (_NAME.fullmatch(path) or _starts_as_a_document(path)):
                yield Input(path, os.path.relpath(path, folder))
    yield from (Input(error.filename, "", error=error.strerror) for error in errors)


def _starts_as_a_document(path: str) -> bool:
    try:
        with open(path, "rb") as file:
            return bool(_START.match(file.read(16)))
    except OSError:
        return True  # so that it is reported


def assign_outputs(inputs: list[Input], folder: Path, suffix: str) -> None:
    """b.pdf gives b.md. If others would too, it gives b.pdf.md, and then b.pdf-2.md and so on.

    Case does not tell names apart, since some file systems ignore it.
    """

    def key(path: str | Path) -> str:
        return os.path.abspath(path).casefold()

    def usual(x: Input) -> Path:
        return (folder / x.relative).with_suffix(suffix)

    named = [x for x in inputs if Path(x.relative).name not in ("", "..")]
    claims = Counter(key(path) for x in named for path in (usual(x), x.name))
    taken, numbers = set(claims), Counter[str]()
    for x in named:
        x.output = usual(x)
        if claims[key(x.output)] > 1:
            stem = key(folder / x.relative)
            for numbers[stem] in count(numbers[stem] + 1):  # noqa: B020
                x.output = folder / f"{x.relative}{f'-{numbers[stem]}' * (numbers[stem] > 1)}{suffix}"
                if key(x.output) not in taken:
                    break
            taken.add(key(x.output))
