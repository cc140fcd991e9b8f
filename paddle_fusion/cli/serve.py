"""Runs an OpenAI-compatible server for a vision-language model, for PaddleOCR, docling and others."""

from __future__ import annotations

import argparse
import ipaddress
import os
import signal
import sys

from paddle_fusion import models
from paddle_fusion.cli.arguments import ModelParser


def parse(argv: list[str]) -> argparse.Namespace:
    parser = ModelParser("serve", __doc__, None, batch_size=32)
    add = parser.add_argument
    add("--host", default="127.0.0.1", help="default: %(default)s, which only this machine reaches")
    add("--port", type=int, default=8080, metavar="N", help="0 takes a free one (default: %(default)s)")
    add(
        "--api-key",
        default=os.environ.get("PADDLE_FUSION_API_KEY"),
        metavar="KEY",
        help="which requests must bear (default: $PADDLE_FUSION_API_KEY, or none)",
    )
    options = parser.parse(argv)
    if not 0 <= options.port < 2**16:
        parser.error(f"--port is {options.port}; expected a number from 0 to 65535")
    if options.api_key is not None and options.api_key.split() != [options.api_key]:
        parser.error("the API key is empty or holds white space; expected one word")
    return options


def run(options: argparse.Namespace) -> int:
    from paddle_fusion.server.process import listen, serve  # in here, a missing package is explained

    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # while the model loads; Paddle's handler reports a crash
    with listen(options.host, options.port) as listener:  # first, so that a port in use fails at once
        model = models.load(options.model, weight_dtype=options.weights, compute_dtype=options.compute)
        host, port = listener.getsockname()[:2]
        if options.api_key is None and not ipaddress.ip_address(host).is_loopback:
            print("warning: with no --api-key, whoever reaches this address can use it", file=sys.stderr)
        address = f"[{host}]" if ":" in host else host
        print(f"{options.model} is served at http://{address}:{port}/v1", file=sys.stderr, flush=True)
        serve(model, options.model, listener, options.api_key, options.batch_size)
    return 0
