"""From the files to the answers: each page is read and encoded only when the engine has room for it."""

from __future__ import annotations

import argparse
import time
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing

from paddle_fusion.cli.generate.answers import Answers
from paddle_fusion.cli.generate.console import Console
from paddle_fusion.cli.generate.pages import Content, Page, pages_of
from paddle_fusion.core.threads import get_num_threads
from paddle_fusion.engine import Engine, Request
from paddle_fusion.models import VLM, load
from paddle_fusion.models.images import is_blank

_SAMPLING = ("max_new_tokens", "temperature", "top_k", "top_p", "seed", "repetition_penalty")


def answer_all(options: argparse.Namespace) -> int:
    """Returns 1 if some file or page got no answer."""
    with closing(Console(len(options.files))) as console, closing(_readable(options.files, console)) as pages:
        if upcoming := next(pages, None):  # or else there is nothing to load the model for
            model, engine = _load(options, console)
            prompt = model.default_prompt if options.prompt is None else options.prompt
            sampling = {name: value for name in _SAMPLING if (value := getattr(options, name)) is not None}
            model.check(prompt, **sampling)  # once, rather than an error for each page
            answers = Answers(model.chat.tokenizer, console, options.json)

            def requests() -> Iterator[Request]:
                nonlocal upcoming
                while upcoming:
                    (page, (image, text)), upcoming, tiles_before = upcoming, None, console.tiles
                    try:
                        request = model.request(
                            image,
                            prompt,
                            split=options.split_image,
                            on_tile=console.on_tile,
                            draft=model.draft(text),
                            **sampling,
                        )
                    except ValueError as error:
                        _give_up(console, f"cannot answer {page}: {error}")
                    else:
                        answers.expect(page, request, console.tiles - tiles_before)
                        del image  # so that decoding holds no pixels
                        yield request
                    upcoming = next(pages, None)

            console.start()
            for index, generation in engine.stream(requests()):
                answers.add(index, generation)
    return int(console.failed)


def _load(options: argparse.Namespace, console: Console) -> tuple[VLM, Engine]:
    start = time.perf_counter()
    model = load(options.model, weight_dtype=options.weights, compute_dtype=options.compute)
    engine = Engine(model.spec, model.weights, batch_size=options.batch_size)
    console.note(
        f"{options.model} is ready after {time.perf_counter() - start:.2f} s, "
        f"with {options.weights} weights, on {get_num_threads()} thread(s)"
    )
    return model, engine


def _readable(files: Sequence[str], console: Console) -> Generator[tuple[Page, Content], None, None]:
    """The pages that can be read. The others are named on stderr."""
    for name in files:
        try:
            with pages_of(name) as pages:
                console.pages += len(pages) - 1
                for page in list(pages):
                    try:  # nothing here keeps the pixels
                        yield page, _noticing_blank(page, pages.pop(page)(), console)
                    except ValueError as error:
                        _give_up(console, f"cannot read {page}: {error}")
        except ValueError as error:
            _give_up(console, f"cannot read {name}: {error}")


def _noticing_blank(page: Page, content: Content, console: Console) -> Content:
    if is_blank(content.image):
        console.note(f"warning: {page}: the image is blank, so the answer is probably invented")
    return content


def _give_up(console: Console, message: str) -> None:
    console.pages_done += 1
    console.error(message)
