"""`python -m paddle_fusion convert | generate | serve | info | check | bench`."""

from __future__ import annotations

import argparse
import json
import sys
from collections.abc import Sequence
from functools import partial

import paddle_fusion as pf
from paddle_fusion.cli import bench, check, convert, generate, info, process, serve
from paddle_fusion.cli.generate.options import parse as parse_generate
from paddle_fusion.testing.cases import BENCHMARKS, CASES, DTYPES, Case

_COMMANDS = {"info": info, "check": check, "bench": bench}


def _operators(cases: list[Case]) -> list[str]:
    return list(dict.fromkeys(case.operator for case in cases))


def _add_selection(parser: argparse.ArgumentParser, operators: list[str], dtypes: Sequence[str]) -> None:
    for flag, choices, default in (("operator", operators, operators), ("dtype", DTYPES, dtypes)):
        parser.add_argument(
            f"--{flag}",
            nargs="+",
            type=str.lower,
            choices=choices,
            default=default,
            metavar="NAME",
            help=f"any of {', '.join(choices)} (default: {'all' if default == choices else default[0]})",
        )


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="paddle-fusion", description=pf.__doc__)
    parser.add_argument("--version", action="version", version=pf.__version__)
    subparsers = parser.add_subparsers(dest="command", required=True)
    commands = {name: subparsers.add_parser(name, help=module.__doc__) for name, module in _COMMANDS.items()}
    for command in commands.values():
        command.add_argument("--json", action="store_true", help="print the report as JSON")
    _add_selection(commands["check"], [*_operators(CASES), check.GENERATION], DTYPES)
    _add_selection(commands["bench"], _operators(BENCHMARKS), ["float32"])
    for name, module in (("convert", convert), ("generate", generate), ("serve", serve)):
        subparsers.add_parser(name, help=module.__doc__)  # for the list: each has a parser of its own
    return parser


def _generate(options: argparse.Namespace) -> int:
    from paddle_fusion.cli.generate.command import answer_all  # in here, a missing package is explained

    return answer_all(options)


_WITH_A_MODEL = {
    "convert": (convert.parse, convert.run),
    "generate": (parse_generate, _generate),
    "serve": (serve.parse, serve.run),
}


def main(argv: Sequence[str] | None = None) -> int:
    """Prints results on stdout and progress on stderr. Returns 1 if something failed, or if no check ran."""
    argv = sys.argv[1:] if argv is None else argv
    if argv and argv[0] in _WITH_A_MODEL:  # a subparser cannot take files and options in any order
        parse, run = _WITH_A_MODEL[argv[0]]
        return process.run(partial(run, parse(list(argv[1:]))))
    options = _parser().parse_args(argv)
    command = _COMMANDS[options.command]
    report = command.report(options)
    print(json.dumps(report, indent=2, allow_nan=False) if options.json else command.render(report))
    return 1 if report.get("failed") or report.get("passed") == 0 else 0
