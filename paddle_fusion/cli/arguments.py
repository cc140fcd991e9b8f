"""Command-line options shared by `convert`, `generate` and `serve`."""

from __future__ import annotations

import argparse
from typing import NoReturn

_DTYPES = ("float32", "bfloat16", "int8")


class ModelParser(argparse.ArgumentParser):
    def __init__(
        self, command: str, description: str | None, default_model: str | None, batch_size: int = 8
    ) -> None:
        super().__init__(prog=f"paddle-fusion {command}", description=description)
        add = self.add_argument_group("the model").add_argument
        add(
            "--model",
            default=default_model,
            required=default_model is None,
            metavar="NAME_OR_FOLDER",
            help=default_model and "default: %(default)s",
        )
        add(
            "--weights",
            type=str.lower,
            choices=_DTYPES,
            help="int8 is lossy (default: as --compute, or the checkpoint's dtype)",
        )
        add(
            "--compute",
            type=str.lower,
            choices=_DTYPES,
            default="float32",
            help="what products may round their operands to; int8 is the quickest (default: %(default)s)",
        )
        add(
            "--batch-size",
            type=int,
            default=batch_size,
            metavar="N",
            help="answers decoded at once (default: %(default)s)",
        )

    def add_length_limit(self) -> None:
        self.add_argument(
            "--max-new-tokens",
            type=int,
            metavar="N",
            help="the longest answer (default: the model's own limit)",
        )

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {message}\n")

    def parse(self, argv: list[str]) -> argparse.Namespace:
        """Files and options come in any order."""
        options = self.parse_intermixed_args(argv)
        for name in ("batch_size", "max_new_tokens"):
            if (value := getattr(options, name, None)) is not None and value < 1:
                self.error(f"--{name.replace('_', '-')} is {value}; expected at least 1")
        rounded = None if options.compute == "float32" else options.compute
        options.weights = options.weights or rounded
        if rounded not in (None, options.weights):
            self.error(
                f"--compute is {rounded} and --weights is {options.weights}; expected the same for both"
            )
        return options
