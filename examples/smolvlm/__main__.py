"""Answers a question about an image. The answer goes to stdout, and everything else to stderr."""

from __future__ import annotations

import argparse
import math
import sys
import time
import warnings
from functools import partial
from pathlib import Path
from typing import NoReturn

from examples.smolvlm import DEFAULT_IMAGE, DEFAULT_MODEL, DEFAULT_QUESTION

INSTALL = '".[cpu,examples]"'


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {message}\n")


def parse_arguments() -> argparse.Namespace:
    parser = Parser(prog="python -m examples.smolvlm", description=__doc__)
    add = parser.add_argument
    add("image", nargs="?", type=Path, default=DEFAULT_IMAGE, help="default: a photo of a cat")
    add("prompt", nargs="?", default=DEFAULT_QUESTION, help="default: %(default)s")
    add("--max-new-tokens", type=int, default=128, metavar="N", help="default: %(default)s")
    add("--model", default=DEFAULT_MODEL, metavar="NAME_OR_FOLDER", help="default: %(default)s")
    add("--split-image", action="store_true", help="also encode the image in tiles: finer, and slower")
    add(
        "--weights",
        type=str.lower,
        choices=("float32", "bfloat16", "int8"),
        help="how the linear layers keep their weights; int8 is lossy (default: as --compute, or bfloat16)",
    )
    add(
        "--compute",
        type=str.lower,
        choices=("float32", "bfloat16", "int8"),
        default="float32",
        help="what products may round their operands to, on the CPU's matrix unit (default: %(default)s)",
    )
    add("--repetition-penalty", type=float, default=1.0, metavar="P", help="above 1 discourages repeats")
    arguments = parser.parse_intermixed_args()
    narrow = None if arguments.compute == "float32" else arguments.compute
    arguments.weights = arguments.weights or narrow or "bfloat16"
    if narrow not in (None, arguments.weights):
        parser.error(
            f"--compute is {narrow} and --weights is {arguments.weights}; expected the same for both"
        )
    if arguments.max_new_tokens < 1:
        parser.error(f"--max-new-tokens is {arguments.max_new_tokens}; expected at least 1")
    if not 0 < arguments.repetition_penalty < math.inf:
        parser.error(f"--repetition-penalty is {arguments.repetition_penalty}; expected a number above 0")
    return arguments


def note(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def answer(arguments: argparse.Namespace) -> int:
    import paddle_fusion as pf
    from paddle_fusion.cli.generate.answers import cut_notice
    from paddle_fusion.cli.generate.command import BLANK_NOTICE
    from paddle_fusion.cli.generate.pages import pages_of
    from paddle_fusion.cli.generate.text_stream import TextStream
    from paddle_fusion.engine import Engine
    from paddle_fusion.models import SmolVLM
    from paddle_fusion.models.images import is_blank

    try:
        with pages_of(str(arguments.image)) as pages:
            image = next(iter(pages.values()))()
    except ValueError as error:
        raise ValueError(f"cannot read the image {arguments.image}: {error}") from error
    if len(pages) > 1:
        note(
            f"warning: only the first of {len(pages)} pages is read; `paddle-fusion generate` reads them all"
        )
    if is_blank(image):
        note(f"warning: {BLANK_NOTICE}")

    note(f"Loading {arguments.model} with {arguments.weights} weights")
    model = SmolVLM(arguments.model, weight_dtype=arguments.weights, compute_dtype=arguments.compute)
    engine = Engine(model.spec, model.weights, batch_size=1)
    grid = model.processor.tiler.grid(image.size, arguments.split_image)
    tiles, tokens = math.prod(grid) + 1, len(model.processor.ids(arguments.prompt, grid))
    note(f"Reading {tiles} image tile(s) and {tokens} tokens on {pf.get_num_threads()} thread(s)")

    text, times, start = TextStream(model.processor.chat, keep_markup=False), [], time.perf_counter()
    with pf.record_backends() as served:
        request = model.request(
            image,
            arguments.prompt,
            split=arguments.split_image,
            max_new_tokens=arguments.max_new_tokens,
            repetition_penalty=arguments.repetition_penalty,
        )
        for _, generation in engine.stream([request]):
            times.append(time.perf_counter())
            print(text.read(generation), end="\n" if generation.finish else "", flush=True)
    if generation.finish == "error":
        raise ValueError(generation.error)
    if generation.finish == "length":
        note(f"warning: {cut_notice(len(generation.tokens), arguments.max_new_tokens)}")
    rate = f", then {(len(times) - 1) / (times[-1] - times[0]):.1f} tokens/s" if len(times) > 1 else ""
    note(f"First token after {times[0] - start:.2f} s{rate}")
    for backend in sorted({backend for _, backend in served}):
        note(f"Backend {backend} served " + ", ".join(sorted(name for name, by in served if by == backend)))
    return 0


def main() -> int:
    arguments = parse_arguments()  # before Paddle, which takes seconds to import
    warnings.filterwarnings("ignore", "No ccache found")
    try:
        from paddle_fusion.cli.generate import process
    except ImportError as error:
        sys.exit(f"error: {error}; in the repository, run: pip install {INSTALL}")
    return process.run(partial(answer, arguments), INSTALL)


if __name__ == "__main__":
    sys.exit(main())
