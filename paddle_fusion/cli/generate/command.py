"""The main loop of `generate`. Each page is loaded and encoded only when the batch has room for it."""

from __future__ import annotations

import argparse
import time
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from itertools import islice

from paddle_fusion.cli.console import Console
from paddle_fusion.cli.generate.answers import Answers, Place
from paddle_fusion.core.threads import get_num_threads
from paddle_fusion.documents import Page
from paddle_fusion.documents.files import BLANK, Document, open_file
from paddle_fusion.engine import Engine, Request
from paddle_fusion.models import VLM, load

_SAMPLING = ("max_new_tokens", "temperature", "top_k", "top_p", "seed", "repetition_penalty")
_SHRUNK_TO, _TOO_LONG = 2048, 4  # pixels of the longer side, and its ratio to the shorter


def answer_all(options: argparse.Namespace) -> int:
    """Returns 1 if some file or page got no answer, or an incomplete one."""
    with closing(Console(len(options.files))) as console, closing(_readable(options.files, console)) as pages:
        if upcoming := next(pages, None):  # or else there is nothing to load the model for
            model, engine = _load(options, console)
            prompt = model.default_prompt if options.prompt is None else options.prompt
            sampling = {name: value for name in _SAMPLING if (value := getattr(options, name)) is not None}
            model.check(prompt, **sampling)  # once, rather than an error for each page
            answers = Answers(model, prompt, console, options.json)

            def requests() -> Iterator[Request]:
                nonlocal upcoming
                while upcoming:
                    (place, page), upcoming, tiles_before = upcoming, None, console.tiles
                    own = {"split": options.split_image, "draft": model.draft(page.text), **sampling}
                    try:
                        request = model.request(page.image, prompt, on_tile=console.on_tile, **own)
                    except ValueError as error:
                        _give_up(console, f"cannot answer {place}: {error}")
                    else:
                        answers.expect(place, request, console.tiles - tiles_before, page.text)
                        del page  # so that decoding holds no pixels
                        yield request
                    upcoming = next(pages, None)

            console.start()
            pending = requests()
            # The first page goes alone, so that it does not wait for a whole batch to be encoded.
            for first, group in enumerate((islice(pending, 1), pending)):
                for index, generation in engine.stream(group):
                    if answers.add(first + index, generation):
                        engine.cancel(generation)
    return int(console.failed)


def _load(options: argparse.Namespace, console: Console) -> tuple[VLM, Engine]:
    start = time.perf_counter()
    model = load(options.model, weight_dtype=options.weights, compute_dtype=options.compute)
    engine = Engine(model.spec, model.weights, batch_size=options.batch_size)
    console.note(
        f"{options.model} is ready after {time.perf_counter() - start:.2f} s, "
        f"with {options.weights or 'unrounded'} weights, on {get_num_threads()} thread(s)"
    )
    return model, engine


def _readable(files: Sequence[str], console: Console) -> Generator[tuple[Place, Page], None, None]:
    """The pages that can be read. The others are named on stderr."""
    for name in files:
        try:
            with open_file(name) as file:
                document = Document(file, legible=False)
                console.pages += len(document) - 1
                for number in range(1, len(document) + 1):
                    place = Place(name, None if document.is_one_image else number)
                    try:  # nothing here keeps the pixels
                        yield place, _with_its_warnings(place, document.page(number), console)
                    except ValueError as error:
                        _give_up(console, f"cannot read {place}: {error}")
        except ValueError as error:
            _give_up(console, f"cannot read {name}: {error}")


def _with_its_warnings(place: Place, page: Page, console: Console) -> Page:
    for warning in page.warnings:
        invented = "the image is blank, so the answer is probably invented"
        console.note(f"warning: {place}: {invented if warning == BLANK else warning}")
    if max(page.image.size) >= _SHRUNK_TO and max(page.image.size) > _TOO_LONG * min(page.image.size):
        console.note(
            f"warning: {place}: it is so long that its print may be too small; `convert` reads it in pieces"
        )
    return page


def _give_up(console: Console, message: str) -> None:
    console.pages_done += 1
    console.error(message)
