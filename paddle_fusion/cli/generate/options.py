"""Parses the arguments of `generate`, and validates all that can be checked before the model loads."""

from __future__ import annotations

import argparse
import math

from paddle_fusion.cli import generate
from paddle_fusion.cli.arguments import ModelParser
from paddle_fusion.models import DEFAULT_MODEL
from paddle_fusion.models.chat import check_prompt


def _parser() -> ModelParser:
    parser = ModelParser("generate", generate.__doc__, DEFAULT_MODEL)
    parser.add_length_limit()
    add = parser.add_argument
    add("files", nargs="*", metavar="FILE", help="default: a photograph of a cat")
    add(
        "--prompt",
        metavar="TEXT",
        help="default: convert the page, or describe the image, as suits the model",
    )
    add(
        "--split-image",
        action=argparse.BooleanOptionalAction,
        help="also encode each image in tiles: finer, and slower (default: the model's own setting)",
    )
    add("--seed", type=int, metavar="N", help="the seed of every request")
    add("--json", action="store_true", help="print one line of JSON for each answer")
    add = parser.add_argument_group("decoding", "Each defaults to the model's own setting.").add_argument
    add("--temperature", type=float, metavar="T", help="0 is greedy")
    add("--top-k", type=int, metavar="K", help="sample from the K likeliest tokens; 0 is all")
    add("--top-p", type=float, metavar="P", help="sample from the likeliest tokens that add up to P")
    add("--repetition-penalty", type=float, metavar="P", help="above 1 discourages repeats")
    return parser


def parse(argv: list[str]) -> argparse.Namespace:
    parser = _parser()
    options = parser.parse(argv)
    for name, is_valid, expected in (
        ("temperature", lambda t: 0 <= t < math.inf, "a number from 0 up"),
        ("top_k", lambda k: k >= 0, "at least 0"),
        ("top_p", lambda p: 0 < p <= 1, "a number above 0, and at most 1"),
        ("seed", lambda n: 0 <= n < 2**63, "a number from 0 to 2^63 - 1"),
        ("repetition_penalty", lambda p: 0 < p < math.inf, "a number above 0"),
    ):
        if (value := getattr(options, name)) is not None and not is_valid(value):
            parser.error(f"--{name.replace('_', '-')} is {value}; expected {expected}")
    try:
        check_prompt(options.prompt or "")
    except ValueError as error:
        parser.error(str(error))
    if not options.files:
        options.files, options.split_image = [str(generate.SAMPLE_IMAGE)], bool(options.split_image)
        options.prompt = generate.SAMPLE_QUESTION if options.prompt is None else options.prompt
    return options
