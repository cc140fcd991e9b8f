"""Answers a question about an image. The answer goes to stdout, and everything else to stderr."""

from __future__ import annotations

import argparse
import logging
import math
import os
import sys
import time
import warnings
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any, NoReturn

from examples.smolvlm import DEFAULT_IMAGE, DEFAULT_MODEL, DEFAULT_QUESTION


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


def stream(tokens: Iterator[int], tokenizer: Any) -> list[float]:
    """Prints the text as it comes. Returns the time at which each token came."""
    ids, times, shown = [], [], 0
    for token in tokens:
        times.append(time.perf_counter())
        ids.append(token)
        # A character may span several tokens; until its last, it decodes as U+FFFD.
        text = tokenizer.decode(ids, skip_special_tokens=True).lstrip().rstrip("\ufffd")
        print(text[shown:], end="", flush=True)
        shown = max(shown, len(text))
    print(flush=True)
    return times


def answer(arguments: argparse.Namespace) -> None:
    # The libraries take seconds to import, so each waits until what precedes it is known to be good.
    from examples.smolvlm import prompt

    image, folder = prompt.read_image(arguments.image), prompt.model_folder(arguments.model)
    if not (folder / "config.json").is_file():
        raise ValueError(f"{folder} has no config.json; expected a SmolVLM in Hugging Face's format")

    from transformers import AutoConfig, AutoProcessor, GenerationConfig

    config = AutoConfig.from_pretrained(folder, trust_remote_code=False).to_dict()
    if config["model_type"] not in ("idefics3", "smolvlm"):
        raise ValueError(f"{arguments.model} is a {config['model_type']} model; expected a SmolVLM")
    processor = AutoProcessor.from_pretrained(folder, trust_remote_code=False)
    ids, tiles = prompt.encode(processor, image, arguments.prompt, arguments.split_image)
    stop = GenerationConfig.from_pretrained(folder).eos_token_id

    import paddle_fusion as pf
    from examples.smolvlm.checkpoint import Checkpoint
    from examples.smolvlm.model import SmolVLM

    if not os.environ.get("PADDLE_FUSION_NUM_THREADS"):
        pf.set_num_threads(len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1)
    note(f"Loading {arguments.model} with {arguments.weights} weights")
    model = SmolVLM(Checkpoint(folder, arguments.weights, arguments.compute), config)

    note(f"Reading {len(tiles)} image tile(s) and {len(ids)} tokens on {pf.get_num_threads()} thread(s)")
    tokens = model.generate(
        ids, tiles, stop if isinstance(stop, list) else [stop], arguments.repetition_penalty
    )
    start = time.perf_counter()
    with pf.record_backends() as served:
        times = stream(islice(tokens, arguments.max_new_tokens), processor.tokenizer)
    rate = f", then {(len(times) - 1) / (times[-1] - times[0]):.1f} tokens/s" if len(times) > 1 else ""
    note(f"First token after {times[0] - start:.2f} s{rate}")
    for backend in sorted({backend for _, backend in served}):
        note(f"Backend {backend} served " + ", ".join(sorted(name for name, by in served if by == backend)))


def main() -> None:
    arguments = parse_arguments()
    # Paddle asks for ccache and turns on every library's log; Transformers misses PyTorch.
    warnings.filterwarnings("ignore", "No ccache found")
    logging.disable(logging.INFO)
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    try:
        answer(arguments)
    except ModuleNotFoundError as error:
        sys.exit(f'error: {error}; in the repository, run: pip install ".[cpu,examples]"')
    except (OSError, ValueError) as error:
        sys.exit(f"error: {' '.join(str(error).split())}")


if __name__ == "__main__":
    main()
