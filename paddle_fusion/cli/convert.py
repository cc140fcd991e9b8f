"""Converts PDFs and images to Markdown, HTML, text, docling's JSON or DocTags."""

from __future__ import annotations

import argparse
from contextlib import closing

from paddle_fusion.cli.arguments import ModelParser
from paddle_fusion.documents.conversion import DEFAULT_MODEL, SUFFIXES, convert
from paddle_fusion.documents.files import page_ranges


def parse(argv: list[str]) -> argparse.Namespace:
    parser = ModelParser("convert", __doc__, DEFAULT_MODEL)
    parser.add_length_limit()
    add = parser.add_argument
    add("paths", nargs="+", metavar="PATH", help="a file, a folder, or - for the standard input")
    add("--to", type=str.lower, choices=SUFFIXES, default="markdown", help="default: %(default)s")
    add(
        "--output",
        metavar="FOLDER",
        help="write a file for each document there (default: the standard output)",
    )
    add("--pages", metavar="1-3,7", help="of each document (default: all)")
    add("--password", metavar="TEXT", help="for locked PDFs")
    add("--ray", metavar="ADDRESS", help="spread the pages over this Ray cluster")
    options = parser.parse(argv)
    try:
        page_ranges(options.pages)
    except ValueError as error:
        parser.error(f"--{error}")
    return options


def run(options: argparse.Namespace) -> int:
    """Returns 1 if some file or page is not whole."""
    from paddle_fusion.cli.console import Console

    with closing(Console(0)) as console:

        def start(pages: int) -> None:
            console.pages = pages
            console.start()

        given = ("to", "output", "pages", "password", "model", "batch_size", "max_new_tokens", "ray")
        settings = {name: getattr(options, name) for name in given}
        dtypes = {"weight_dtype": options.weights, "compute_dtype": options.compute}
        for result in convert(options.paths, **settings, **dtypes, on_start=start):
            console.pages_done += 1
            if options.output is None:
                console.write(result.text)
            place = result.input if result.page is None else f"{result.input}, page {result.page}"
            for warning in result.warnings:
                console.note(f"warning: {place}: {warning}")
            if result.error:
                console.error(f"{place}: {result.error}")
            console.refresh()
    return int(console.failed)
